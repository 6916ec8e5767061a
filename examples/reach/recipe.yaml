prepare:
  - filter: {where: episode/success}
transforms:
  - select: {keys: [observation/state, observation/goal, action]}
  - window: {keys: [observation/state], history: 1}  # The last two positions.
  - window: {keys: [action], future: 4}              # A chunk of four commands,
  - delta: {keys: [action]}                          # each relative to the present position.
  - normalize: {keys: [observation/state, observation/goal, action]}
