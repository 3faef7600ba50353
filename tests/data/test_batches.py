import numpy as np
import pytest
import torch

from mada.data.batches import Sampler
from mada.data.storage import cache
from mada.data.storage.sample_store import InMemoryStore, OnDiskStore

CPU = torch.device("cpu")


def make_sampler(classes):
    options = {"num_classes": 3, "batch_size": 30, "augmentation": "none", "seed": (0, 0), "device": CPU}
    return Sampler(InMemoryStore(torch.zeros(100, 1)), classes, **options)


@pytest.mark.parametrize("rebalance_exponent", [0.0, 0.5, 1.0])
def test_sampler_follows_class_weights(rebalance_exponent):
    classes = torch.tensor([0] * 90 + [2] * 10)
    predicted_sampler = make_sampler(None)
    predicted_sampler.update_predicted_classes(torch.arange(100), classes)
    expected = np.array([90, 10]) ** (1 - rebalance_exponent)
    for sampler in (make_sampler(classes), predicted_sampler):
        indices = torch.cat([sampler.draw_batch(rebalance_exponent)[0] for _ in range(300)])
        assert (classes[indices] == 2).float().mean() == pytest.approx(
            expected[1] / expected.sum(), abs=0.015
        )
        assert len(indices.unique()) == 100


def test_sampler_rank_slice_of_streamed_store_matches_full_in_memory_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("mada.data.storage.sample_store._MAX_CPU_RESIDENT_BYTES", 0)
    images = np.random.default_rng(0).integers(0, 256, (60, 3, 16, 16), np.uint8)
    shards = [cache.cache_batch(batch, tmp_path) for batch in np.split(images, 6)]
    samples = OnDiskStore(shards, torch.cartesian_prod(torch.arange(6), torch.arange(10)))
    options = {
        "num_classes": 3,
        "batch_size": 4,
        "augmentation": "affine_patch",
        "seed": (0, 0),
        "device": CPU,
    }
    full_sampler = Sampler(InMemoryStore(torch.from_numpy(images)), None, **options)
    rank_sampler = Sampler(samples, None, rank_slice=slice(1, None, 2), **options)
    for _ in range(20):
        part, whole = (
            (*(batch := sampler.draw_batch(0)), sampler.augment_samples(batch.samples))
            for sampler in (rank_sampler, full_sampler)
        )
        torch.testing.assert_close(part, tuple(tensor[1::2] for tensor in whole))


def test_sampler_state_dict_keeps_checkpoint_keys():
    assert make_sampler(None).state_dict().keys() == {"classes", "coming", "generator"}
