"""Quantisation-aware training under Lightning. `train.py` sets a run up, and `module.py` is its step."""
