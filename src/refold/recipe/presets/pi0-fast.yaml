# pi0-FAST: 224x224 images, the state written into the prompt, and chunks of 50 relative actions as FAST tokens.
#
# It reproduces openpi's transforms. `task` is the prompt, which is all that the robot sends, and `action` the answer.
# `sequence` is the two joined, for training. `sequence_loss_mask` is both openpi's loss mask and its `ar_mask`.
# It leaves to the model's code: which camera goes into which of its three slots, and augmentation.
# It differs in that an answer which spells no whole chunk is an error, where openpi gives the middle of the range.
# LeRobot's port keeps the task's case, and by default has absolute actions, scaled by their mean and deviation.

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
  # `fit` trains a FAST tokenizer, unless this step names one. A checkpoint needs the one that it was trained with.
  - fast_tokens: {keys: [action]}

  - copy: {state: state_bins}
  - discretize: {keys: [state_bins], range: [-1, 1], bins: 256, below: token}
  - lowercase: {keys: [task]}
  - strip: {keys: [task]}
  - replace: {keys: [task], pairs: {_: " "}}
  - template: {keys: [task], text: "Task: {}, State: {state_bins};\n"}
  - drop: {keys: [state_bins]}
  - tokenize:
      keys: [task]
      # It is gated: accept its licence on Hugging Face and run `hf auth login`, or name a folder that holds it.
      tokenizer: google/paligemma-3b-pt-224
      max_length: 250
      padding: max_length
      padding_side: right
      pad_token: 0
  - answer_tokens:
      key: action
      prompt: task
      max_length: 250
      tokenizer: google/paligemma-3b-pt-224

  - cast: {keys: [state], dtype: float32}
  - pad_dims: {keys: [state], width: 32}
  - to_float: {range: [-1, 1]}
