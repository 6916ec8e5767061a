"""The steps that read a format, and so cannot lie among the others."""
