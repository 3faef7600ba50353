"""Feature extraction for a whole task: the part of the model that is not trained runs once."""

from dataclasses import replace

import torch

from mada.data.errors import UnreadableImagesError
from mada.data.images.file_store import FeatureExtractor, ImageFileStore, check_images_readable
from mada.data.storage.cache import compute_sample_digests, get_or_compute_rows
from mada.data.storage.sample_store import (
    InMemoryStore,
    OnDiskStore,
    RedrawingStore,
    SampleStore,
    get_first_draw,
    iterate_batches,
)
from mada.data.task import Split, Task

_BATCH_SIZE = 256


def extract_task_features(task: Task, extractor: FeatureExtractor, use_cache: bool = True) -> Task:
    """Replace each image of ``task`` with the extractor's output: pixels, embeddings or activations.

    Parameters
    ----------
    task : Task
    extractor : FeatureExtractor
        One without a name only decodes the images.
    use_cache : bool
        Whether features are read from and written to the cache. Pass ``False`` for a user's module, whose
        code may change while its weights stay the same. Decoded pixels are cached in either case.
    """

    def extract_split(split: Split) -> Split:
        return replace(split, images=_extract_features(split.images, extractor, use_cache))

    try:
        target = extract_split(task.target)
        return replace(
            task,
            source=task.source if task.has_synthetic_source else extract_split(task.source),
            target=target,
            unlabelled=target.images
            if task.unlabelled is task.target.images
            else _extract_features(task.unlabelled, extractor, use_cache),
            test=extract_split(task.test) if task.test else None,
            labelled=extract_split(task.labelled) if task.labelled else None,
        )
    except UnreadableImagesError:  # Report the unreadable files of all splits in one error.
        splits = (task.source, task.target, task.test, task.labelled)
        stores = [split.images for split in splits if split and isinstance(split.images, ImageFileStore)]
        check_images_readable(stores, extractor)
        raise


def fix_random_transforms(task: Task) -> Task:
    """Keep only the first draw of each Dataset's random transforms, so that each image is embedded once."""
    if not any(isinstance(store, RedrawingStore) for store in (task.source.images, task.unlabelled)):
        return task
    source, target, labeled = (
        split and replace(split, images=get_first_draw(split.images))
        for split in (task.source, task.target, task.labelled)
    )
    note = (
        "The frozen backbone embeds each image once, with one draw of its Dataset's random transforms. "
        "Only a backbone that is trained gets a new draw in every batch."
    )
    assert source and target
    return replace(
        task,
        source=source,
        target=target,
        unlabelled=get_first_draw(task.unlabelled),
        labelled=labeled,
        notes=(*task.notes, note),
    )


def _extract_features(samples: SampleStore, extractor: FeatureExtractor, use_cache: bool) -> SampleStore:
    if isinstance(samples, RedrawingStore):
        return samples.map_draws(
            _extract_features(samples.first_draw, extractor, use_cache), extractor.extract
        )
    if isinstance(samples, ImageFileStore) and (use_cache or not extractor.name):
        return samples.get_or_compute_features(extractor)
    if not extractor.name:
        return samples
    if isinstance(samples, OnDiskStore) and use_cache:
        return get_or_compute_rows(
            samples.shards[0].parents[1] / "features" / extractor.name[:32],
            compute_sample_digests(samples),
            lambda missing_indices: extractor.extract(samples[torch.tensor(missing_indices)]).numpy(),
            _BATCH_SIZE,
        )
    return InMemoryStore(
        torch.cat([extractor.extract(batch) for batch in iterate_batches(samples, _BATCH_SIZE)])
    )
