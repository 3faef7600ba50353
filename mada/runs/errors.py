"""The exception type of run directories."""


class RunError(ValueError):
    """A run cannot start, resume or be read. The message names the fix."""
