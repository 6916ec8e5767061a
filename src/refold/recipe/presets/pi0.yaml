# pi0: 224x224 images with black bars, chunks of 50 actions relative to the state, and vectors padded to 32.
#
# It reproduces openpi's transforms: deltas, statistics fitted to the chunks, the resize, the prompt and the padding.
# It leaves to the model's code: which camera goes into which of its three slots, the masks of unused slots, and
# augmentation, which pi0 does inside the model.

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
  - normalize: {keys: [action, state], method: mean_std, epsilon: 1e-6}
  - pad_dims: {keys: [action, state], width: 32}
  - to_float: {range: [-1, 1]}

  - strip: {keys: [task]}
  - replace: {keys: [task], pairs: {_: " ", "\n": " "}}
  - tokenize:
      keys: [task]
      # It is gated: accept its licence on Hugging Face and run `hf auth login`, or name a folder that holds it.
      tokenizer: google/paligemma-3b-pt-224
      suffix: "\n"
      max_length: 48
      padding: max_length
      padding_side: right
      pad_token: 0
