"""Hydra configs, installed as `bitmtp.configs`."""
