"""The ``mada`` command. It is the only package that imports Hydra or prints."""
