"""Inputs that are given as Python objects."""

import io
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import (
    FINE_TUNING_OVERRIDES,
    interrupt_at_step,
    load_weights,
    make_blobs,
    write_class_directories,
)
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import mada
from mada.data.datasets.class_matching import match_classes
from mada.data.errors import DataError
from mada.data.images.image_format import ImageFormat
from mada.data.readers.array_listing import cache_arrays
from mada.data.readers.arrays import read_arrays
from mada.data.storage.sample_store import InMemoryStore, RedrawingStore, concatenate_stores

IMAGE_FORMAT = ImageFormat(16, 3, 1.0, "bilinear")
SETTINGS = {"model.image_size": 16, "trainer.batch_size": 8, "trainer.device": "cpu"}
LABELS = np.arange(60) % 3


def read_input(value, image_format=IMAGE_FORMAT):
    return cache_arrays(read_arrays(value, "The source"), image_format, None, Path("cache"), True)


def fit_images(source, target, **options):
    return mada.fit(source, target, **{"model": "lenet", "steps": 4, "settings": SETTINGS} | options)


class ReversedFolder(ImageFolder):
    def find_classes(self, directory):
        names, _ = super().find_classes(directory)
        return names, {name: len(names) - 1 - index for index, name in enumerate(names)}


class Wrapper(Dataset):
    def __init__(self, inner, transform=lambda item: item, step=1):
        self.inner, self.transform, self.step = inner, transform, step

    def __len__(self):
        return len(self.inner) // self.step

    def __getitem__(self, index):
        return self.transform(self.inner[index * self.step])


@pytest.fixture
def directory(tmp_path):
    return write_class_directories(tmp_path / "images", count=2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda first, second: first,
        lambda first, second: Subset(first, [5, 0, 3]),
        lambda first, second: Subset(ConcatDataset([first, second]), [11, 0, 7, 2]),
        lambda first, second: Wrapper(Wrapper(first)),
        lambda first, second: Wrapper(first + second),
        lambda first, second: Wrapper(first, step=2),
        lambda first, second: Wrapper(first, lambda item: {"image": item[0], "label": item[1], "id": "a"}),
    ],
)
def test_dataset_labels_are_named_through_class_to_idx(directory, wrap):
    listing = read_input(wrap(ReversedFolder(directory), ImageFolder(directory)))
    dominant_channels = listing.samples.read_all().float().mean((2, 3)).argmax(1)
    assert listing.labels == [["red", "green", "blue"][channel] for channel in dominant_channels]


def test_dataset_that_renumbers_labels_keeps_integers(directory):
    for dataset in [
        Wrapper(ImageFolder(directory), lambda item: (item[0], item[1] % 2)),
        ImageFolder(directory, target_transform=lambda label: label % 2),
    ]:
        assert read_input(dataset).labels == list("001100")


def test_wrapper_of_contradictory_datasets_is_rejected(directory):
    with pytest.raises(DataError, match=r"the label 2 is 'blue' and 'red'|the label 0 is 'red' and 'blue'"):
        read_input(Wrapper(ReversedFolder(directory) + ImageFolder(directory), step=2))


@pytest.mark.parametrize("is_source_named", [True, False])
def test_integer_labels_match_named_dataset(directory, is_source_named):
    dataset = ReversedFolder(directory)
    listings = [read_input(dataset), read_input([dataset[index] for index in range(6)])]
    source, test = listings if is_source_named else listings[::-1]
    matched = match_classes(
        [source], test, test, [], index_to_name={}, target_classes=None, add_unknown_class=False
    )
    assert matched.test.labels == matched.source.labels


def test_hugging_face_dataset_is_read_with_its_label_names():
    class HubDataset:
        shape, column_names = (3, 2), ("img", "label")
        features = {"label": SimpleNamespace(names=["cat", "dog"])}  # noqa: RUF012

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {"img": Image.new("RGB", (8, 8)), "label": [1, 0, -1][index]}

    assert read_input(HubDataset()).labels == ["dog", "cat", ""]
    with pytest.raises(DataError, match="keys 'photo', 'label'"):
        read_input([{"photo": 0, "label": 0}])


def test_paths_bytes_and_file_objects_give_the_result_of_the_directory(image_directories):
    paths = sorted(image_directories[0].rglob("*.png"))
    run = fit_images(image_directories[0], image_directories[1], out="directory")
    table = pd.DataFrame({"path": map(str, paths), "label": [path.parent.name for path in paths]})
    fit_images((table["path"], table["label"]), image_directories[1], out="pair")
    assert load_weights(Path("pair")) == load_weights(Path("directory"))
    expected, contents = run.probabilities(paths[:2]), [path.read_bytes() for path in paths[:2]]
    with paths[1].open("rb") as file:
        for inputs in [contents, tuple(map(io.BytesIO, contents)), [paths[0], file], (paths[:2], [0, 1])]:
            assert run.probabilities(inputs) == pytest.approx(expected, abs=1e-6)
    pixels = np.asarray(Image.open(paths[0]))
    for single_input in [contents[0], io.BytesIO(contents[0]), pixels, pixels.transpose(2, 0, 1)[None]]:
        assert run.probabilities(single_input) == pytest.approx(expected[:1], abs=1e-6)
    for invalid_input, message in [
        (b"junk", "a file of 4 bytes"),
        (io.StringIO(), "mode='rb'"),
        (pixels.transpose(2, 0, 1), "one color image or three gray images"),
    ]:
        with pytest.raises(DataError, match=message):
            run.probabilities(invalid_input)


def test_paths_reach_custom_module_as_images(image_directories):
    paths = sorted(image_directories[0].rglob("*.png"))
    module = nn.Sequential(nn.Conv2d(3, 4, 16), nn.Flatten())
    assert fit_images((paths, np.arange(9) // 3), image_directories[1], model=module).classes == (0, 1, 2)


def make_frame(seed):
    frame = pd.DataFrame(make_blobs(LABELS, seed, width=4, noise=0.2), columns=list("abcd"))
    return frame.assign(flag=LABELS == 0, count=pd.array(LABELS, "Int64"))


def test_data_frame_columns_are_matched_by_name():
    source, target = (make_frame(0), pd.Series(LABELS)), make_frame(1)
    reordered = target[target.columns[::-1]]
    expected = mada.fit(source, target, steps=10, out="ordered").probabilities(target)
    mada.fit(source, reordered, steps=10, out="run")
    assert load_weights(Path("run")) == load_weights(Path("ordered"))
    predictor = mada.Predictor("run/model.safetensors")
    for inputs in (reordered, target.to_numpy(float), pd.DataFrame(target.to_numpy(float))):
        assert np.array_equal(predictor.probabilities(inputs), expected)
    with pytest.raises(DataError, match=r"Missing: 'a'\. Unexpected: 'z'"):
        predictor.probabilities(target.rename(columns={"a": "z"}))
    with pytest.raises(DataError, match="Missing: 'a'"):
        mada.fit("run", reordered.rename(columns={"a": "z"}), steps=10)


@pytest.mark.parametrize(
    "values", [["x"] * 60, pd.array([None, *[1] * 59], "boolean"), pd.to_datetime(LABELS)]
)
def test_invalid_data_frame_column_is_named(values):
    with pytest.raises(DataError, match="the column 'site'"):
        read_arrays(make_frame(0).assign(site=values), "The source")


@pytest.mark.parametrize(
    ("dtype", "values"), [("string", "ab"), ("Int64", [3, 4]), ("category", "ab"), (object, [3, 4])]
)
def test_missing_label_is_unlabeled_and_named_in_source_error(dtype, values):
    pair = np.eye(3), pd.Series([*values, pd.NA], dtype=dtype, name="kind")
    assert read_input(pair, None).labels == [*map(str, values), ""]
    with pytest.raises(DataError, match=r"have no class: 2.*the column 'kind' has 1 missing"):
        mada.fit(pair, np.eye(3))


def add_noise(draw):
    dataset = TensorDataset(
        torch.arange(6.0)[:, None, None, None].expand(6, 1, 4, 4) * 10, torch.arange(6) % 2
    )
    return Wrapper(dataset, lambda item: (item[0] + draw(), item[1]))


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), random.random, np.random.rand, random.Random(0).random]
)
def test_random_transform_is_redrawn_for_each_batch_and_fixed_for_indexing(draw):
    host_state = random.getstate()
    store = read_input(add_noise(draw), None).samples
    other_store = InMemoryStore(torch.full((1, 1, 4, 4), 70.0))
    store = concatenate_stores(other_store, store.select(torch.tensor([4, 2]))).to(torch.device("cpu"))
    indices = torch.tensor([2, 0, 1])
    batches = torch.stack([store[indices], *store.read_batches(indices.repeat(3, 1))])[..., 0, 0, 0]
    assert batches.floor().tolist() == [[20, 70, 40]] * 4
    assert [len(column.unique()) for column in batches.T] == [4, 1, 4]
    assert torch.equal(store[indices][:, 0, 0, 0], batches[0]) and random.getstate() == host_state


def test_only_random_dataset_is_read_again():
    assert not isinstance(read_input(add_noise(lambda: 0), None).samples, RedrawingStore)
    assert isinstance(read_input(add_noise(lambda: random.random() < 1e-9), None).samples, RedrawingStore)


def test_training_on_random_transforms_is_reproducible_across_resume(monkeypatch):
    module, draws = nn.Sequential(nn.Flatten(), nn.Linear(16, 8)), []
    dataset = add_noise(lambda: draws.append(None) or torch.rand(()) + random.random() + np.random.rand())

    def fit_dataset(out, **settings):
        settings |= {"trainer.batch_size": 4, "trainer.checkpoint_every": 5, "trainer.device": "cpu"}
        mada.fit(dataset, dataset, model=module, steps=20, out=out, settings=settings)

    fit_dataset("uninterrupted")
    assert len(draws) > 2 * 20 * 4
    interrupt_at_step(monkeypatch, 13)
    with pytest.raises(KeyboardInterrupt):
        fit_dataset("resumed")
    fit_dataset("resumed", resume=True)
    assert load_weights(Path("resumed")) == load_weights(Path("uninterrupted"))


def test_frozen_backbone_embeds_first_draw_with_note():
    draws = []
    dataset = add_noise(lambda: draws.append(None) or torch.rand(()))
    run = mada.fit(dataset, dataset, model=nn.Flatten(), steps=20)
    assert len(draws) < 20 and any("one draw" in note for note in run.metrics["notes"])


def test_fine_tuned_copy_of_frozen_backbone_gets_new_draws(directory):
    draws = []
    dataset = ImageFolder(directory, lambda image: draws.append(None) or image.rotate(90 * random.random()))
    settings = {
        key: yaml.safe_load(value) for key, value in (item.split("=") for item in FINE_TUNING_OVERRIDES)
    }
    fit_images(dataset, dataset, model=settings.pop("model"), settings=SETTINGS | settings)
    assert len(draws) > 4 * 8 + 2 * len(dataset)
