"""Image codecs and resampling, as plain functions of arrays."""
