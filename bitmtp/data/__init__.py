"""Training data: reading records, tokenising them, and packing them into micro-batches."""
