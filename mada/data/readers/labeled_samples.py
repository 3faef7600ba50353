"""Reader for ``data.labelled``: the target samples whose labels are used for training."""

from pathlib import Path

import torch

from mada.data.errors import DataError, format_truncated_list
from mada.data.readers.image_folder import read_listing
from mada.data.readers.listing import Listing, ReaderOptions
from mada.data.readers.tables import read_table


def read_labeled_samples(path: str, root: Path | None, target: Listing) -> Listing:
    """Read one entry of ``data.labelled``, including its samples without a label.

    Parameters
    ----------
    path : str
        A directory, glob pattern or table.
    root : Path or None
        ``data.root``. The column and class-level settings do not apply to ``data.labelled``.
    target : Listing
        The target. If it holds arrays, a table refers to its samples by row index.
    """
    if target.samples is None or Path(path).is_dir():
        listing = read_listing(path, ReaderOptions(root))
    else:
        listing = read_table(Path(path), ReaderOptions(root, paths_are_indices=True))
        if invalid_indices := sorted(set(listing.paths) - set(target.paths)):
            raise DataError(
                f"{path} refers to {format_truncated_list(invalid_indices, 3)}, "
                f"but the target has rows 0 to {len(target.paths) - 1}."
            )
        listing = listing._replace(samples=target.samples.select(torch.tensor(list(map(int, listing.paths)))))
    return listing._replace(id_to_name=None)
