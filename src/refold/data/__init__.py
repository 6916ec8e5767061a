"""The words that every other layer speaks: fields, schemas, episodes, datasets, storage and errors."""
