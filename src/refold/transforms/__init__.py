"""Transforms: the base classes, the operations that they yield, and one package for each family of steps."""
