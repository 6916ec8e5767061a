# GR00T N1.7 with end-effector actions in the tool's frame, as a position and 6D rows. It needs declared poses.
#
# It reproduces what `gr00t` does, but that poses are relative to the state, with bounds for each step of the chunk.
# It leaves to the model's code: the chat template and the tokens, which its backbone makes from the text and the
# images together; padding the chunk to the model's 40 steps; the embodiment's id; and dropping the state at random.
# It differs in that each camera is augmented on its own, that hue turns in YIQ and not in HSV, and that chunks which
# pass the end of an episode are kept, masked.

# YOUR ROBOT. A rotation's form is never guessed, so this needs the poses declared, under your dataset's keys, and with
# the same names in the action and the state. For two arms, declare two. Both must be absolute.
# fields:
#   action: {parts: {tool: {span: [0, 6], pose: rotvec}}}
#   observation.state: {parts: {tool: {span: [0, 6], pose: rotvec}}}

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras: ["*"]  # Every camera, under its own name.
      keys:
        state: [observation.state, observation/state]
        action: [action]
        task: [task, language_instruction, observation/natural_language_instruction]

  - convert_rotation: {keys: [action, state], to: rot6d_rows}
  - resize: {size: [256, 256], fit: outside, interpolation: overlap, upscale: true}

  # All that is no pose, such as the gripper, stays absolute.
  - normalize:
      keys: [action]
      skip: [poses]
      <<: &bounds
        method: quantile  # N1.6 has min_max.
        constant: zero
        constant_within: [1e-8, 1e-5]
        clip: true
        clip_inverse: true
  - window: {keys: [action], future: 16}
  - delta: {keys: [action], state: state, frame: tool, dims: [poses]}
  - normalize: {<<: *bounds, keys: [action], dims: [poses], method: min_max, per_step: true, skip_padding: true}
  - normalize: {<<: *bounds, keys: [state]}
  - pad_dims: {keys: [action, state], width: 132, add_mask: true}

  # On the robot this crop is the centre, and the colours stay.
  - random_crop: {fraction: 0.95}
  - resize: {size: [256, 256], fit: outside, interpolation: overlap, upscale: true}
  - color_jitter: {brightness: 0.3, contrast: 0.4, saturation: 0.5, hue: 0.08}

  - lowercase: {keys: [task]}
  - remove_punctuation: {keys: [task]}
