"""Column codes and tokenizers, as plain functions of arrays."""
