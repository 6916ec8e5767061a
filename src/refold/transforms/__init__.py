"""Transforms: the base classes, the operations that they plan, and one file per family."""
