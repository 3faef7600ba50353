"""Classification and formatting of the errors that a user can fix."""

import errno
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `mada --help` imports this module, and needs no pydantic
    from pydantic import ValidationError


class ConfigError(ValueError):
    """A setting is unknown or has an invalid value. The message names the fix."""


def format_user_error(error: BaseException) -> str | None:
    """Return the message of an expected error, or ``None`` for a bug, which needs its traceback.

    Each layer has its own error class. They are recognized by their module, because importing them would
    load torch.
    """
    if isinstance(error, OSError):
        if not error.filename and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"Cannot write ({error.strerror}). Free disk space or choose another output path."
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return str(error) if type(error).__module__.startswith("mada.") else None


def format_validation_error(error: ValidationError, section: str | None = None) -> str:
    """Describe the first invalid setting of a pydantic error in one line.

    Parameters
    ----------
    error : ValidationError
        From validating a whole config, or the arguments of one constructor.
    section : str, optional
        The config section that holds the constructor's arguments: ``"method"`` or ``"critic"``.
    """

    def format_key(location: tuple[int | str, ...]) -> str:
        return ".".join(map(str, (section, *location[:1]) if section else location[:2]))

    entries = error.errors()
    first, key = entries[0], format_key(entries[0]["loc"])
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return format_unknown_setting(key)
    if first["type"].startswith("missing"):
        return f"The setting {key} is missing."
    # A union type has one entry for each of its members.
    reasons = [entry["msg"].removeprefix("Input ") for entry in entries if format_key(entry["loc"]) == key]
    return f"{key}={first['input']}: {', or '.join(dict.fromkeys(reasons))}."


def format_unknown_setting(key: str, hint: str | None = None) -> str:
    """Return the error message for a ``key`` that is not in the schema."""
    return f"Unknown setting {key}. {hint or '`mada train --show` lists them all.'}"
