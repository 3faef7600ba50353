import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import save_image, train_on_directories

from mada import Predictor
from mada.data.images import file_store
from mada.data.images.image_format import ImageFormat
from mada.data.storage import cache, sample_store
from mada.data.storage.sample_store import InMemoryStore, OnDiskStore
from mada.scores import inference

IMAGE_FORMAT, CPU = ImageFormat(16, 3, 1.0, "bilinear"), torch.device("cpu")


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(file_store, "_MAX_DECODED_BYTES_PER_SHARD", 1)  # One batch per shard.
    return [str(save_image(tmp_path / "images" / f"{index}.bmp", seed=index)) for index in range(60)]


@pytest.fixture
def decoded_paths(monkeypatch):
    calls, decode_image = [], file_store.decode_image
    monkeypatch.setattr(
        file_store,
        "decode_image",
        lambda path, image_format: calls.append(path) or decode_image(path, image_format),
    )
    return calls


def cache_images(paths, tmp_path):
    return file_store.open_image_files([paths], IMAGE_FORMAT, tmp_path / "cache")[0].get_or_compute_features(
        file_store.FeatureExtractor(batch_size=8)
    )


def read_images(paths, tmp_path):
    return cache_images(paths, tmp_path)[torch.arange(len(paths))]


def get_directory_size(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def test_cache_decodes_each_image_once_and_detects_changes(tmp_path, paths, decoded_paths):
    expected = read_images(paths, tmp_path)
    assert torch.equal(read_images(paths[::-1], tmp_path), expected.flip(0)) and len(decoded_paths) == 60
    stat = os.stat(paths[7])  # noqa: PTH116
    save_image(tmp_path / "images" / "7.bmp", (0, 0, 255))
    # Keep the size and the modification time, as `cp -p` can.
    os.utime(paths[7], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (read_images(paths, tmp_path) != expected).flatten(1).any(1).nonzero().tolist() == [[7]]
    assert len(decoded_paths) == 61


def test_cache_is_reused_after_chmod_or_copy(tmp_path, paths, decoded_paths):
    expected = read_images(paths, tmp_path)
    Path(paths[3]).chmod(0o600)
    copy = shutil.copytree(tmp_path / "images", tmp_path / "copy")
    for equal_paths in paths, [str(copy / Path(path).name) for path in paths]:
        assert torch.equal(read_images(equal_paths, tmp_path), expected)
    assert torch.equal(read_images(paths[5::7], tmp_path), expected[5::7]) and len(decoded_paths) == 60


def test_eviction_removes_least_recently_used_shards_and_keeps_user_files(tmp_path, paths, decoded_paths):
    directory, path_groups = tmp_path / "cache", [paths[:20], paths[20:40], paths[40:]]
    for group in path_groups:
        read_images(group, tmp_path)
    for file in directory.rglob("*.*"):
        os.utime(file, (0, 0))
    (user_file := directory / "images" / "user_data.npy").write_bytes(b"")
    os.utime(user_file, (0, 0))
    with cache.lease_cache(directory, limit := 0.4 * get_directory_size(directory)):
        read_images(path_groups[0], tmp_path)
    read_images(path_groups[0], tmp_path)
    assert get_directory_size(directory) <= limit and user_file.exists() and len(decoded_paths) == 60
    read_images(path_groups[1], tmp_path)
    assert len(decoded_paths) > 60


def test_lease_protects_shards_of_active_run(tmp_path, paths):
    with cache.lease_cache(tmp_path / "cache", 1):
        store = cache_images(paths, tmp_path)
        with cache.lease_cache(tmp_path / "cache", 1):  # A second run, which ends first.
            pass
        assert len(store[torch.arange(60)]) == 60
    assert get_directory_size(tmp_path / "cache") == 0


def test_frozen_backbone_embeds_each_image_once_and_caches_no_pixels(
    tmp_path, image_directories, monkeypatch
):
    counts, embed_images = [], inference.embed_images
    monkeypatch.setattr(
        inference,
        "embed_images",
        lambda backbone, images, device_config: (
            counts.append(len(images)) or embed_images(backbone, images, device_config)
        ),
    )
    train_on_directories(*image_directories, "model.frozen=true", "out=run")
    copy = shutil.copytree(image_directories[1], tmp_path / "copy")
    train_on_directories(
        image_directories[0], copy, "model.frozen=true", "data.classes=red,blue", "out=subset"
    )
    cached = Predictor("run", "cpu").probabilities(copy)
    assert sum(counts) == 18 and not (tmp_path / "cache" / "images").exists()
    assert np.array_equal(Predictor("run", "cpu", cache=tmp_path / "none").probabilities(copy), cached)
    assert sum(counts) == 27 and not (tmp_path / "none").exists()


def test_cache_rebuilds_truncated_shard(tmp_path, paths):
    expected = read_images(paths, tmp_path)
    shard = next((tmp_path / "cache" / "images").rglob("*.npy"))
    shard.write_bytes(shard.read_bytes()[:-5])
    assert torch.equal(read_images(paths, tmp_path), expected)


def test_concurrent_runs_decode_each_image_once(tmp_path, paths, decoded_paths):
    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: (barrier.wait(), read_images(paths, tmp_path))[1], range(3)))
    assert all(torch.equal(result, results[0]) for result in results) and len(decoded_paths) == 60


def test_on_disk_store_streams_same_samples_above_memory_limit(tmp_path, paths, monkeypatch):
    store = cache_images(paths, tmp_path)
    in_memory = store.to(CPU)
    monkeypatch.setattr(sample_store, "_MAX_CPU_RESIDENT_BYTES", 1000)
    streamed, indices = store.to(CPU), torch.tensor([59, 3, 3, 20])
    assert (
        isinstance(in_memory, InMemoryStore)
        and isinstance(streamed, OnDiskStore)
        and torch.equal(in_memory[indices], streamed[indices])
    )
