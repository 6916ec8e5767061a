"""Links: folders that lerobot opens as datasets, whose frames come from another dataset through a recipe."""
