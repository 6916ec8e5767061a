# GR00T N1.7: images 256 on the short side, chunks of 16 actions, and vectors clipped to -1 and 1 and padded to 132.
#
# It reproduces the newer processor's scaling, its resize, crop and colour jitter, and its plain lower-case instruction.
# It leaves to the model's code: the chat template and the tokens, which its backbone makes from the text and the
# images together; padding the chunk to the model's 40 steps; the embodiment's id; and dropping the state at random.
# It differs in that each camera is augmented on its own, that hue turns in YIQ and not in HSV, and that chunks which
# pass the end of an episode are kept, masked.

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras: ["*"]  # Every camera, under its own name.
      keys:
        state: [observation.state, observation/state]
        action: [action]
        task: [task, language_instruction, observation/natural_language_instruction]

  - resize: {size: [256, 256], fit: outside, interpolation: overlap, upscale: true}

  # YOUR ROBOT. The actions are absolute. To make all but the gripper relative to the state, with bounds for each step
  # of the chunk, add `dims: [-1]` to the first step here, and take the two lines that are comments. That suits joints.
  # For poses, use the preset `gr00t-eef`.
  - normalize:
      keys: [action]
      <<: &bounds
        method: quantile  # N1.6 has min_max.
        constant: zero
        constant_within: [1e-8, 1e-5]
        clip: true
        clip_inverse: true
  - window: {keys: [action], future: 16}
  # - delta: {keys: [action], state: state, skip: [-1]}
  # - normalize: {<<: *bounds, keys: [action], skip: [-1], method: min_max, per_step: true, skip_padding: true}
  - normalize: {<<: *bounds, keys: [state]}
  - pad_dims: {keys: [action, state], width: 132, add_mask: true}

  # On the robot this crop is the centre, and the colours stay.
  - random_crop: {fraction: 0.95}
  - resize: {size: [256, 256], fit: outside, interpolation: overlap, upscale: true}
  - color_jitter: {brightness: 0.3, contrast: 0.4, saturation: 0.5, hue: 0.08}

  - lowercase: {keys: [task]}
  - remove_punctuation: {keys: [task]}
