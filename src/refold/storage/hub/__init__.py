"""Repositories on the Hugging Face Hub. A file is fetched when it is first read, into the Hub client's own cache."""
