# OpenVLA-OFT: OpenVLA's image and prompt, a wrist camera, the state, and chunks of 8 actions as numbers.
#
# It reproduces the pipeline of OFT's fine-tuning script for LIBERO, and what its evaluation does to match it.
# It leaves to the model's code: scaling the pixels for the two vision backbones, and the action's placeholder tokens.
# It differs in that chunks which pass the end of an episode are kept, masked; that the robot's image does not pass
# through JPEG; and that brightness is a factor, where TensorFlow adds an offset, and hue turns in YIQ and not in HSV.

prepare:
  # OpenVLA's gripper is the last dimension, with 1 for open and 0 for closed. Take the line that your data needs.
  # `invert` does not undo it, so after LIBERO's the robot must turn 1 into -1, and 0 into 1, itself.
  # - binarize: {keys: [action], dims: [-1], method: settled}           # Bridge: between 0 and 1 while it moves
  # - binarize: {keys: [action], dims: [-1], threshold: 0, flip: true}  # LIBERO: -1 for open, 1 for closed

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras:
        # The view that OpenVLA takes from each Open X dataset. Failing those, the only camera not on the wrist.
        image: [
          observation/highres_image, observation/image, observation/image_0, "*/rgb_static", "*/agentview*",
          "*/exterior_image_1_left", observation/front_rgb, observation/rgb, observation/image_1,
          observation/image_side_1, observation/image_left, observation/image_front, observation/static_image,
          observation.images.image, observation.images.image_0, "!*wrist*",
        ]
        wrist_image: ["*/hand_image", "*/rgb_gripper", "*eye_in_hand*", "*/wrist45_image", "*wrist*"]
      optional: [wrist_image]  # Without one it is black, and `wrist_image_mask` is false.
      keys:
        state: [observation/state, observation.state]
        action: [action]
        task: [language_instruction, task, observation/natural_language_instruction]

  # Without `precise`, resizing is faster, and a few pixels at saturated edges differ from TensorFlow's.
  - resize: {size: [224, 224], interpolation: lanczos3, precise: true, upscale: true}
  # YOUR ROBOT. The gripper, which is last, is not scaled. Bridge has `future: 5`. ALOHA has `method: min_max`,
  # no `skip`, `future: 25`, and a line under `cameras` for each wrist.
  - normalize:
      keys: [action]
      skip: [-1]
      <<: &bounds {method: quantile, epsilon: 1e-8, clip: true, constant: zero_unused}
  - normalize: {<<: *bounds, keys: [state]}
  # Episodes with no instruction are left out. They count towards the statistics, as in OpenVLA.
  - filter: {where: task, frames: any}
  - window: {keys: [action], future: 8}

  # On the robot this crop is the centre. Remove both steps for a checkpoint that was trained without augmentation.
  - random_resized_crop: {scale: 0.9, interpolation: bilinear}
  - color_jitter: {brightness: 0.2, contrast: 0.2, saturation: 0.2, hue: 0.05}

  - lowercase: {keys: [task]}
  - template: {keys: [task], text: "In: What action should the robot take to {}?\nOut:"}
  - tokenize:
      keys: [task]
      tokenizer: openvla/openvla-7b
      suffix: [29871]  # Llama's word boundary, which comes before the action in training.
      padding_side: right
