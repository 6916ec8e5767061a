"""Recipes: parsing, planning, fitting, applying and inverting. Nothing here knows a storage format."""
