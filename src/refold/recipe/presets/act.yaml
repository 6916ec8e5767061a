# ACT: standardised images at their own size, and chunks of 100 absolute actions.
#
# It reproduces LeRobot's processor and its chunks. `action_mask` is the negation of LeRobot's `action_is_pad`.
# It leaves to the model's code: the order of the cameras. For temporal ensembling, use `ensemble` of a stream.

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras: ["*"]  # Every camera, under its own name.
      keys:
        observation.state: [observation.state, observation/state]
        action: [action]

  # LeRobot's statistics are of single frames, so this comes before the window.
  - normalize: {keys: [action, observation.state], method: mean_std, epsilon: 1e-8, invert_epsilon: false}
  - window: {keys: [action], future: 100}
  # ImageNet's statistics, which LeRobot uses by default.
  - to_float: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], channels_first: true}
