# SmolVLA: 512x512 images padded at the left and top, chunks of 50 actions, and vectors padded to 32.
#
# It reproduces LeRobot's processor, and the resizing and padding that the policy does before its first layer, so
# its output goes to the inner model. `action_mask` is the negation of LeRobot's `action_is_pad`.
# It leaves to the model's code: the order of the cameras, and the empty ones that some checkpoints expect.
# It differs in that the resized image is rounded to bytes before it is scaled.

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras: ["*"]  # Every camera, under its own name.
      keys:
        observation.state: [observation.state, observation/state]
        action: [action]
        task: [task, language_instruction, observation/natural_language_instruction]

  - resize:
      size: [512, 512]
      fit: pad
      align: bottom_right
      size_rounding: down
      interpolation: bilinear
      antialias: false
      upscale: true
  # LeRobot's statistics are of single frames, so this comes before the window.
  - normalize: {keys: [action, observation.state], method: mean_std, epsilon: 1e-8, invert_epsilon: false}
  - window: {keys: [action], future: 50}
  - pad_dims: {keys: [action, observation.state], width: 32}
  - to_float: {range: [-1, 1], channels_first: true}

  # The task ends with one newline.
  - strip: {keys: [task], characters: "\n"}
  - template: {keys: [task], text: "{}\n"}
  - tokenize:
      keys: [task]
      tokenizer: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
      max_length: 48
      padding: max_length
      padding_side: right
