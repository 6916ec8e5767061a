"""Steps that concern a dataset as a whole, and leave each episode as it is."""
