"""The model that every other layer uses: fields, schemas, columns, episodes and datasets."""
