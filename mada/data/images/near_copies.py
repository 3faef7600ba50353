"""Detection of images that are resized or recompressed copies of other images."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mada.data.images.decode import decode_image
from mada.data.images.file_store import ImageFileStore
from mada.data.images.image_format import ImageFormat
from mada.data.images.thread_pool import create_thread_pool
from mada.data.storage.cache import compute_digest, get_or_compute_rows
from mada.data.storage.sample_store import SampleStore, iterate_batches

_THUMBNAIL_SIDE = 16
_DECODED_SIDE = 32
_THUMBNAILS_PER_SHARD = 8192
_CANDIDATE_COUNT = 8
_DISTANCES_PER_CHUNK = 2**24
_MAX_QUERIES_PER_CHUNK = 1024
_MAX_RELATIVE_DISTANCE = 0.15  # Relative to the norm of the query's deviation from its mean color.
_MAX_NEIGHBOR_RATIO = 0.25  # Relative to the distance of the second nearest reference.


def find_near_copies(queries: SampleStore, references: SampleStore) -> Tensor:
    """Find the reference image of which each query image is a near-copy.

    A near-copy's thumbnail is close to that of one reference, relative both to its own contrast and to the
    next reference. The second condition excludes sets whose images all look alike, as those of one camera do.

    Returns
    -------
    Tensor of shape (len(queries),)
        Indices into ``references``, or −1. All are −1 unless both stores hold images.
    """
    stores, no_matches = (queries, references), torch.full((len(queries),), -1)
    if not all(map(_holds_images, stores)):
        return no_matches
    is_uncropped = all(isinstance(store, ImageFileStore) for store in stores)  # Arrays are already cropped.
    query_thumbnails, thumbnails = (_read_thumbnails(store, is_uncropped) for store in stores)
    _, first_indices = np.unique(thumbnails.flatten(1).numpy(), axis=0, return_index=True)
    if len(first_indices) < 2 or query_thumbnails.shape[1:] != thumbnails.shape[1:]:
        return no_matches
    reference_indices = torch.from_numpy(first_indices)
    thumbnails = thumbnails[reference_indices]
    coarse_thumbnails = torch.cat([_downsample_thumbnails(chunk) for chunk in thumbnails.split(4096)])
    chunk_size = max(1, min(_MAX_QUERIES_PER_CHUNK, _DISTANCES_PER_CHUNK // len(thumbnails)))
    matches = []
    for chunk in query_thumbnails.split(chunk_size):
        coarse_distances = torch.cdist(_downsample_thumbnails(chunk), coarse_thumbnails)
        candidates = coarse_distances.topk(min(_CANDIDATE_COUNT, len(thumbnails)), largest=False).indices
        pixels = chunk.float()
        distances, ranks = (thumbnails[candidates] - pixels[:, None]).flatten(2).norm(dim=2).sort(1)
        contrast = (pixels - pixels.mean((2, 3), keepdim=True)).flatten(1).norm(dim=1)
        max_distance = torch.minimum(_MAX_RELATIVE_DISTANCE * contrast, _MAX_NEIGHBOR_RATIO * distances[:, 1])
        nearest = reference_indices[candidates.gather(1, ranks[:, :1])[:, 0]]
        matches.append(nearest.where(distances[:, 0] < max_distance, -1))
    return torch.cat(matches)


def _holds_images(store: SampleStore) -> bool:
    return isinstance(store, ImageFileStore) or store[torch.arange(1)].ndim == 4


def _downsample_thumbnails(thumbnails: Tensor) -> Tensor:
    """Reduce thumbnails (n, channels, 16, 16) to 64 gray values each, for the search of candidates."""
    return functional.avg_pool2d(thumbnails.float().mean(1, keepdim=True), 2).flatten(1) - 128


def _create_thumbnails(images: Tensor) -> Tensor:
    """Resize images (n, channels, height, width). Floats are scaled so that 1 becomes 255."""
    pixels = images.float() * (255 if images.is_floating_point() else 1)
    return functional.interpolate(pixels, (_THUMBNAIL_SIDE,) * 2, mode="bilinear", antialias=True).half()


def _read_thumbnails(store: SampleStore, is_uncropped: bool) -> Tensor:
    """Return thumbnails of shape (n, channels, 16, 16). Those of files are cached."""
    if not isinstance(store, ImageFileStore):
        return torch.cat([_create_thumbnails(batch) for batch in iterate_batches(store, 64)])
    image_format = store.image_format._replace(size=_DECODED_SIDE, interpolation="bicubic")
    if is_uncropped:
        image_format = ImageFormat(_DECODED_SIDE, 3, 1.0, "bicubic", "squash", image_format.white_level)

    def read_thumbnail(index: int) -> Tensor:
        return _create_thumbnails(torch.tensor(decode_image(store.paths[index], image_format))[None])

    def compute_rows(indices: list[int]) -> np.ndarray:
        with create_thread_pool() as pool:
            return torch.cat(list(pool.map(read_thumbnail, indices))).numpy()

    shard_directory = store.cache_directory / "files" / compute_digest(["thumbnails", tuple(image_format)])
    return get_or_compute_rows(shard_directory, store.digests, compute_rows, _THUMBNAILS_PER_SHARD).read_all()
