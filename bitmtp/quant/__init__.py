"""Quantisers and packing: the one definition that training and the engine share."""
