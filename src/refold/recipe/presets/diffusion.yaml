# Diffusion Policy: two frames of every camera and of the state, and 64 actions that start one frame back.
#
# It reproduces LeRobot's processor and its windows. `action_mask` is the negation of LeRobot's `action_is_pad`.
# The first action of a chunk belongs to the frame before, so the robot starts at index 1, and by default runs 32.
# It leaves to the model's code: any resize and crop, which LeRobot does inside the model.
# It differs in that an episode's last 7 frames start a chunk too, masked, where LeRobot's sampler skips them.

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras: ["*"]  # Every camera, under its own name.
      keys:
        observation.state: [observation.state, observation/state]
        action: [action]

  # LeRobot's statistics are of single frames, so this comes before the window.
  - normalize: {keys: [action, observation.state], method: min_max, epsilon: 1e-8, constant: epsilon}
  - window: {keys: ["!action"], history: 1}
  # The original predicts 16 actions, which is `future: 15`, and runs 8.
  - window: {keys: [action], history: 1, future: 63}
  # ImageNet's statistics, which LeRobot uses by default.
  - to_float: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], channels_first: true}
