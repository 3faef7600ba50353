"""Tunes glibc's memory allocator for training."""

import ctypes
import platform

# Parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def configure_malloc(frozen: bool = False) -> None:
    """Stop glibc from returning each step's activations to the kernel, which causes page faults in the next.

    The change applies to the whole process. It does nothing with another C library.

    Parameters
    ----------
    frozen : bool
        Whether the backbone is frozen. Activations are then small, so large blocks are not retained.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25 if frozen else 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28 if frozen else 2**30)
        libc.mallopt(_M_ARENA_MAX, 1)  # The arenas of other threads ignore both thresholds.
