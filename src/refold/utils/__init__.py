"""Helpers that know nothing of datasets: threads, a cache, fingerprints, registries and size limits."""
