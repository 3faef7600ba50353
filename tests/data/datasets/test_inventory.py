"""The samples that are excluded from a run or its scores, and those that count as errors."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    get_label_names,
    load_directory_task,
    make_blobs,
    read_csv,
    read_metrics,
    train_on_directories,
    write_class_directories,
)
from PIL import Image

import mada
from mada.data.images.near_copies import find_near_copies
from mada.data.storage.sample_store import InMemoryStore


def save_pattern(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 48), Image.Resampling.BICUBIC).save(path)


def test_near_copies_are_not_scored_and_conflicting_labels_are_named(tmp_path):
    for seed in range(8):
        save_pattern(tmp_path / "source" / "ab"[seed % 2] / f"{seed}.png", seed)
    for seed, label in enumerate("ab", 50):
        save_pattern(tmp_path / "test" / label / "new.png", seed)
    for name, size, copy_name in [
        ("a/0", (128, 96), "a/0"),
        ("b/1", (32, 24), "b/1"),
        ("a/2", (80, 80), "b/2"),
    ]:
        Image.open(f"source/{name}.png").resize(size).save(f"test/{copy_name}.jpg", quality=90)
    shutil.copy("source/a/0.png", "source/b/copy.png")
    task = load_directory_task("source", "test/a/new.png", "data.test=test")
    assert get_label_names(task, task.test) == [None, "a", None, None, "b"]
    notes = " ".join(task.notes).replace(f"{tmp_path}/", "")
    assert "3 test images are also in the source" in notes
    assert "source/a/0.png is 'a' but source/b/copy.png is 'b'" in notes
    assert "source/a/2.png is 'a' but test/b/2.jpg is 'b'" in notes


def test_images_of_one_scene_are_no_near_copies():
    images = torch.rand(3, 16, 16) + 0.01 * torch.randn(40, 3, 16, 16)
    assert find_near_copies(InMemoryStore(images[:20]), InMemoryStore(images[20:])).max() == -1


def test_unreadable_target_and_test_files_cost_only_their_rows(tmp_path, image_directories):
    source, target = image_directories[0], write_class_directories(tmp_path / "jpeg", suffix=".jpg", seed=50)
    test = shutil.copytree(image_directories[1], tmp_path / "test")
    train_on_directories(source, target, f"data.test={test}", "out=clean")
    (target / "red" / "cut.jpg").write_bytes((target / "red" / "0.jpg").read_bytes()[:-2])
    (target / "blue" / "empty.jpg").touch()
    (test / "blue" / "gone.png").symlink_to("nowhere.png")
    train_on_directories(source, target, f"data.test={test}", "out=run")
    assert read_csv(tmp_path / "run" / "predictions.csv") == read_csv(tmp_path / "clean" / "predictions.csv")
    metrics = read_metrics(tmp_path / "run")
    assert metrics["scored_images"] == 9
    assert all(name in metrics["notes"][0] for name in ("cut.jpg", "empty.jpg", "gone.png"))
    shutil.copy(target / "red" / "cut.jpg", source / "red")
    train_on_directories(source, target, "out=refused", expected_status=2)


def test_audit_answers_of_no_class_count_as_errors(tmp_path):
    labels = np.arange(60) % 3
    target, answers = make_blobs(labels, seed=1), [*map(str, labels[:30]), *["none of these", "zebra"] * 10]
    run = mada.fit((make_blobs(labels), labels), target, test=(target[:50], answers), steps=60, out="run")
    low, high = run.metrics["estimated_accuracy_interval"]
    assert run.metrics["scored_images"] == 50 and run.classes == (0, 1, 2)
    assert run.metrics["target_accuracy"] == pytest.approx(0.6) and low < 0.6 < high < 0.75
    assert "Their 20 images are scored as errors" in run.metrics["notes"][0]
