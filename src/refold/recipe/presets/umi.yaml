# UMI: two 224x224 frames, and a history and 16 actions in the tool's frame, with 6D rotations. It needs declared poses.
#
# It reproduces UMI's `relative` poses, for the action and for the history, and its scaling.
# It leaves to the model's code: augmentation, which UMI does inside the model, and cutting the state into its keys.
# It differs in that the state has no rotation relative to the episode's start and no pose of one arm relative to the
# other, that latencies are not matched, and that chunks which pass the end of an episode are kept, masked.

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

  - convert_rotation: {keys: [action, state], to: rot6d_rows}
  - resize: {size: [224, 224], fit: cover, interpolation: overlap, upscale: true}
  # UMI records 60 frames a second, and takes every third. For such data, add `stride: 3` to both.
  - window: {keys: ["!action"], history: 1}
  - window: {keys: [action], future: 16}
  # All is relative to the present pose. The gripper stays absolute, and the rotation is not scaled.
  - delta: {keys: [action, state], state: state, frame: tool, dims: [poses]}
  - normalize: {keys: [action, state], skip: [rotations], method: min_max, skip_padding: true}
  - to_float: {channels_first: true}
