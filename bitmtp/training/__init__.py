"""Quantisation-aware training of Transformers models under Lightning."""
