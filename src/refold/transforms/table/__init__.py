"""Steps on the columns of a table."""
