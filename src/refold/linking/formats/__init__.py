"""The formats that run a recipe, and so cannot lie among the others."""
