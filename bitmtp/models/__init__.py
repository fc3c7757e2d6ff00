"""Reading, checking and exporting checkpoints; tokenizers and chat rendering."""
