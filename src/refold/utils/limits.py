"""Sizes past which input is refused at once. All are well above what real datasets hold."""

RECORD_BYTES = 2 << 30
IMAGE_PIXELS = 100_000_000
EPISODE_FRAMES = 20_000_000
NESTING_DEPTH = 32
RECIPE_BYTES = 1 << 20
METADATA_BYTES = 256 << 20
