# Octo: two frames of a 256x256 and a 128x128 camera, a chunk of 4 actions for each frame, and 16 T5 tokens.
#
# It reproduces the windows, masks, scaling and crops of Octo's pre-training, conditioned on language.
# `image_primary_mask` is its `timestep_pad_mask`, and `action_mask` is that AND its `action_pad_mask`, for each step.
# Its `pad_mask_dict` is in the images' masks too. For the text it is `task_mask[1]`, as empty text is one token.
# It leaves to the model's code: scaling the pixels, and dropping or rephrasing the task at random.
# It differs in that brightness is a factor, where TensorFlow adds an offset, and hue turns in YIQ and not in HSV.

prepare:
  # Octo's gripper is the last dimension, with 1 for open and 0 for closed. Take the line that your data needs.
  # `invert` does not undo it, so after LIBERO's the robot must turn 1 into -1, and 0 into 1, itself.
  # - binarize: {keys: [action], dims: [-1], method: settled}           # Bridge: between 0 and 1 while it moves
  # - binarize: {keys: [action], dims: [-1], threshold: 0, flip: true}  # LIBERO: -1 for open, 1 for closed

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras:
        # The last candidate is the only camera that is not on the wrist.
        image_primary: [observation/image, observation/image_0, "*/rgb_static", "*/agentview*", "*/exterior_image_1_left", "!*wrist*"]
        image_wrist: ["*/hand_image", "*/rgb_gripper", "*eye_in_hand*", "*/wrist45_image", "*wrist*"]
      optional: [image_wrist]  # Without one it is black, and `image_wrist_mask` is false.
      keys:
        action: [action]
        task: [language_instruction, task, observation/natural_language_instruction]

  # Without `precise`, resizing is faster, and a few pixels at saturated edges differ from TensorFlow's.
  - resize: {keys: [image_primary], size: [256, 256], interpolation: lanczos3, precise: true, upscale: true}
  - resize: {keys: [image_wrist], size: [128, 128], interpolation: lanczos3, precise: true, upscale: true}
  # The gripper is not scaled. For a robot without one, remove `skip`.
  - normalize: {keys: [action], skip: [-1], method: mean_std, epsilon: 1e-8, invert_epsilon: false}

  # Octo counts one repeated action past the end as real.
  - window: {keys: [action], future: 4, real_after_end: 1}
  - window: {keys: [image_primary, image_wrist, action], history: 1}

  # On the robot this crop is the centre, at 0.9 of the area, as in Octo's own wrapper.
  - random_resized_crop: {keys: [image_primary], scale: [0.8, 1.0], ratio: [0.9, 1.1], interpolation: bilinear}
  - color_jitter: {brightness: 0.1, contrast: 0.1, saturation: 0.1, hue: 0.05}

  - tokenize:
      keys: [task]
      tokenizer: google-t5/t5-base
      max_length: 16
      padding: max_length
      pad_token: 0
