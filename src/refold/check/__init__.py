"""`refold check`: what is wrong with a dataset, or with what a recipe makes of it."""
