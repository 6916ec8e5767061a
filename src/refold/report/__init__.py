"""`refold check`: what is wrong with a dataset, what a recipe will do to it, and the page that shows both."""
