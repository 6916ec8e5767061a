"""Steps that choose, name and describe fields of any kind."""
