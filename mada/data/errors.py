"""Exceptions for invalid input data, and message formatting."""

from collections.abc import Iterable, Mapping


class DataError(ValueError):
    """The input data is invalid. The message states the cause and the fix."""


class UnreadableImagesError(DataError):
    """One or more image files cannot be decoded.

    Parameters
    ----------
    errors : mapping
        The error message of each path.
    """

    def __init__(self, errors: Mapping[str, str]) -> None:
        super().__init__(errors)
        self.errors = errors

    def __str__(self) -> str:
        return "\n".join(["These images cannot be read. Repair or remove them:", *self.errors.values()])


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first ``limit`` items with commas, and append the number of omitted items."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix
