# pi0.5: as pi0, but scaled by quantiles, and with the state written into a prompt of 200 tokens.
#
# It reproduces openpi's transforms: deltas, statistics fitted to the chunks, the resize, the prompt and the padding.
# It leaves to the model's code: which camera goes into which of its three slots, the masks of unused slots, and
# augmentation, which pi0.5 does inside the model.
# It differs from LeRobot's port, whose actions are absolute by default, and which adds no epsilon to the range.

targets: [action, actions]  # What only training has.

transforms:
  # YOUR KEYS. Each name takes the first of its candidates that the dataset has, or else the field with that role.
  # All other fields are dropped.
  - choose:
      cameras: ["*"]  # Every camera, under its own name. Or: {base_0_rgb: KEY, left_wrist_0_rgb: KEY}
      keys:
        state: [observation/state, observation.state, state]
        action: [action, actions]
        task: [language_instruction, task, observation/natural_language_instruction]

  # YOUR UNITS. Conversions such as ALOHA's gripper go here, so that `apply` does them on the robot and `invert` undoes
  # them. Under `prepare` they would not run there, and the commands would come out in the wrong units.

  - resize: {size: [224, 224], fit: pad, size_rounding: down, interpolation: bilinear, upscale: true}
  - window: {keys: [action], future: 50}
  # YOUR ROBOT. `skip` lists the grippers, which stay absolute: [6, 13] for ALOHA, and [] for none.
  # Remove the step if the actions are relative already, as Bridge's are.
  - delta: {keys: [action], state: state, skip: [-1]}
  # In float64, as in openpi: rounding to float32 first would move a value on an edge into another bin.
  - normalize: {keys: [action, state], method: quantile, epsilon: 1e-6, dtype: float64}

  # For pi05_libero, whose prompt has no state, remove `copy`, `discretize`, `template` and `drop`, and give
  # `tokenize` the option `suffix: "\n"`.
  - copy: {state: state_bins}
  - discretize: {keys: [state_bins], range: [-1, 1], bins: 256, below: token}
  - strip: {keys: [task]}
  - replace: {keys: [task], pairs: {_: " ", "\n": " "}}
  - template: {keys: [task], text: "Task: {}, State: {state_bins};\nAction: "}
  - drop: {keys: [state_bins]}
  - tokenize:
      keys: [task]
      # It is gated: accept its licence on Hugging Face and run `hf auth login`, or name a folder that holds it.
      tokenizer: google/paligemma-3b-pt-224
      max_length: 200
      padding: max_length
      padding_side: right
      pad_token: 0

  - cast: {keys: [action, state], dtype: float32}
  - pad_dims: {keys: [action, state], width: 32}
  - to_float: {range: [-1, 1]}
