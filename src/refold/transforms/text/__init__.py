"""Steps on instructions and other text."""
