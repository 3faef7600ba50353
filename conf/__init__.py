"""The Hydra config tree, installed as ``mada.conf``."""
