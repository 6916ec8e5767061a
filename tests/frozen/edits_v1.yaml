# Edits from `refold view`. This is an ordinary recipe: give it to `refold run` or `refold link` with --recipe.
version: 1
prepare:
  - edit_episodes:
      version: 1
      dataset: "33d836cb5aa6d62b18ecbeef"
      edits:
        - {split: train, episodes: [1], drop: true}
        - {split: train, episodes: [0], success: true}
        - {split: train, episodes: [0], first: 1, last: 2}
        - {split: train, episodes: [2], instruction: wave}
