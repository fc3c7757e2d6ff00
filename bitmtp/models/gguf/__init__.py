"""GGUF, llama.cpp's format of one file for a model."""
