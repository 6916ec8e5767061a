"""Storage formats. Each registers a `Format`, and none knows about recipes."""
