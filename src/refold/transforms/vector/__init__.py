"""Steps on vectors of numbers, such as actions and states."""
