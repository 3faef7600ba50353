"""Least-recently-used eviction of cache shards, with leases that protect the shards of active runs."""

import os
import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

_CACHE_FILE_PATTERN = re.compile(r"(?P<digest>[0-9a-f]{32})\.(npy|keys|lock|digests\.npy)")


def prune_leases(lease_directory: Path) -> list[float]:
    """Delete the leases of terminated runs, and return the start times of the active ones."""
    start_times = []
    for start_marker in lease_directory.glob("*.start"):
        try:
            with FileLock(start_marker.with_suffix(".lock"), blocking=False):
                start_marker.unlink()
        except Timeout:
            start_times.append(start_marker.stat().st_mtime)
        else:
            start_marker.with_suffix(".lock").unlink(missing_ok=True)
    return start_times


def evict_shards(cache_directory: Path, max_bytes: float, protected_since: float) -> None:
    """Delete the least recently used shards, except those used at or after ``protected_since``."""
    shard_files: dict[Path, dict[Path, os.stat_result]] = {}
    for subdirectory in ("files", "images", "features"):
        for path in (cache_directory / subdirectory).rglob("*"):
            if match := _CACHE_FILE_PATTERN.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    shard_files.setdefault(path.with_name(match["digest"]), {})[path] = path.stat()
    total_bytes = sum(stat.st_size for files in shard_files.values() for stat in files.values())
    last_use_times = {
        shard: max((stat.st_mtime for stat in files.values()), default=0)
        for shard, files in shard_files.items()
    }
    for shard in sorted(last_use_times, key=last_use_times.__getitem__):
        if total_bytes <= max_bytes or last_use_times[shard] >= protected_since:
            return
        for path, stat in shard_files[shard].items():
            path.unlink(missing_ok=True)
            total_bytes -= stat.st_size
