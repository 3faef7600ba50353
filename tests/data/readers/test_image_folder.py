import json
import os
import shutil
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import (
    get_label_names,
    load_directory_task,
    read_metrics,
    save_image,
    train_on_directories,
    write_class_directories,
)
from PIL import Image

from mada.cli.main import main
from mada.data.datasets import class_matching
from mada.data.datasets.inventory import format_class_table
from mada.data.errors import DataError


@pytest.fixture
def source(tmp_path):
    return write_class_directories(tmp_path / "source", seed=500)


def test_classes_match_by_name_and_unmatched_ones_are_reported(tmp_path, source):
    task = load_directory_task(
        source, write_class_directories(tmp_path / "target", ["amber", "red"], count=1)
    )
    assert task.classes == ("blue", "green", "red")
    assert get_label_names(task, task.target) == [None, "red"]
    assert "source lacks: amber" in task.notes[0] and len(task.unlabelled) == 2


def test_directory_reader_handles_system_files_nesting_case_and_symlinks(tmp_path, source):
    directory = tmp_path / "my photos, été (2) [a]"
    write_class_directories(directory / "images", ["blue", "green"], suffix=".PNG")
    (directory / "images" / "red").symlink_to(source / "red")
    (directory / "images" / "blue" / "loop").symlink_to(directory)
    for name in [".DS_Store", "images/blue/Thumbs.db", "images/blue/._0.PNG", "__MACOSX/images/blue/0.png"]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"junk")
    save_image(directory / "images" / ".ipynb_checkpoints" / "0.png")
    task = load_directory_task(directory, save_image(tmp_path / "one.png"))
    assert Counter(get_label_names(task, task.source)) == {"blue": 3, "green": 3, "red": 3}
    assert not any("Skipped files" in note for note in task.notes)


def test_directory_reader_reports_non_image_files(source):
    (source / "red" / "scan.dcm").write_bytes(b"")
    assert "scan.dcm" in load_directory_task(source, source).notes[0]


def test_class_names_keep_numeric_spelling_and_normalize_accents(tmp_path):
    source = write_class_directories(tmp_path / "2024_01", ["10", "2", "02", "é"], count=1)
    task = load_directory_task(
        "2024_01",
        write_class_directories(tmp_path / "007", ["2", unicodedata.normalize("NFD", "é")], count=1, seed=99),
    )
    assert task.classes == ("02", "2", "10", "é") and get_label_names(task, task.target) == ["2", "é"]
    assert Path(task.source.names[0]).parents[1] == source


@pytest.mark.parametrize(
    "names", [["a.png", "b.png"], ["day1/cam/a.png", "day2/b.png", "c.png"], ["images/a.png"]]
)
def test_target_without_class_directories_has_no_labels(tmp_path, source, names):
    for name in names:
        save_image(tmp_path / "target" / name)
    task = load_directory_task(source, tmp_path / "target")
    assert get_label_names(task, task.target) == [None] * len(names)


def test_target_with_one_class_keeps_its_label(tmp_path, source):
    task = load_directory_task(
        source, write_class_directories(tmp_path / "target" / "images", ["red"]).parent
    )
    assert get_label_names(task, task.target) == ["red"] * 3


def test_task_combines_several_sources_and_test_set(tmp_path, source):
    second_source = write_class_directories(tmp_path / "more", ["red", "amber"], count=1)
    task = load_directory_task(
        f"[{source},{second_source}]",
        source,
        f"data.test={write_class_directories(tmp_path / 'test', ['red', 'amber'], count=1, seed=77)}",
    )
    assert Counter(get_label_names(task, task.source)) == {"amber": 1, "blue": 3, "green": 3, "red": 4}
    assert get_label_names(task, task.test) == ["amber", "red"] and len(task.unlabelled) == 9


def test_shift_subsamples_only_training_images(tmp_path, source):
    target = write_class_directories(tmp_path / "target", count=12)
    largest_classes = set()
    for seed in range(4):
        task = load_directory_task(source, target, "data.shift=2", f"seed={seed}")
        class_counts = (
            task.unlabelled[torch.arange(len(task.unlabelled))].float().mean((2, 3)).argmax(1).bincount()
        )
        assert sorted(class_counts.tolist()) == [1, 3, 12] and len(task.target.names) == 36
        largest_classes.add(int(class_counts.argmax()))
    assert len(largest_classes) > 1


def test_class_subset_applies_only_to_target(tmp_path, source):
    task = load_directory_task(source, write_class_directories(tmp_path / "target"), "data.classes=[red]")
    assert len(task.classes) == 3 and get_label_names(task, task.target) == ["red"] * 3
    with pytest.raises(DataError, match="has no pink"):
        load_directory_task(source, source, "data.classes=[pink]")


def test_unreadable_images_error_lists_all_files(tmp_path, source):
    target = write_class_directories(tmp_path / "target")
    (source / "red" / "empty.jpg").write_bytes(b"")
    (source / "blue" / "cut.png").write_bytes((source / "blue" / "0.png").read_bytes()[:200])
    (target / "red" / "gone.png").symlink_to(tmp_path / "nowhere.png")
    with pytest.raises(DataError) as error:
        load_directory_task(source, target)
    assert all(name in str(error.value) for name in ("empty.jpg", "cut.png", "gone.png"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/a.png"], "one class, 'cat'"),
        (["a.png", "b.png"], "directory named after its class"),
        (["cat/a.png", "dog/a.png", "stray.png"], "1 of the 3 source images"),
        ([f"{a}/{b}/a.png" for a in "AB" for b in ("cat", "dog")], "splits, not classes"),
        ([], "no images: found no files"),
    ],
)
def test_invalid_source_error_states_cause(tmp_path, source, files, message):
    (tmp_path / "bad").mkdir()
    for name in files:
        save_image(tmp_path / "bad" / name)
    with pytest.raises(DataError, match=message):
        load_directory_task(tmp_path / "bad", source)


def test_missing_path_error_lists_parent_directory(tmp_path, source):
    with pytest.raises(DataError, match=r"sorce does not exist.* contains: source"):
        load_directory_task(tmp_path / "sorce", source)


def test_shift_requires_target_labels(tmp_path, source):
    with pytest.raises(DataError, match="lacks labels"):
        load_directory_task(source, save_image(tmp_path / "flat" / "a.png").parent, "data.shift=1")


def test_class_limit_is_checked_before_decoding(tmp_path, source, monkeypatch):
    monkeypatch.setattr(class_matching, "MAX_CLASSES", 2)
    with pytest.raises(DataError, match="3 classes; the limit is 2"):
        load_directory_task(source, source)
    assert not (tmp_path / "cache").exists()


def test_load_task_writes_nothing_to_data_directory(tmp_path, source):
    copy = shutil.copytree(source, tmp_path / "copy")
    load_directory_task(source, source)
    assert {path.relative_to(source) for path in source.rglob("*")} == {
        path.relative_to(copy) for path in copy.rglob("*")
    }


@pytest.mark.parametrize("names", [("Training", "Testing"), ("seg_train", "holdout", "extra")])
def test_split_directories_give_training_split_as_source_and_all_as_target(tmp_path, names):
    for seed, name in enumerate(names):
        write_class_directories(tmp_path / "set" / name / "images", count=1, seed=100 * seed)
    task = load_directory_task("set", "set")
    assert task.classes == ("blue", "green", "red") and f"Only {names[0]} is the source" in task.notes[0]
    assert all(names[0] in name for name in task.source.names)
    assert Counter(get_label_names(task, task.target)) == {None: 3} | dict.fromkeys(
        task.classes, len(names) - 1
    )
    assert load_directory_task("set", "set", "data.class_level=1").classes == tuple(sorted(names))


def test_directory_reader_uses_metadata_table_and_ignores_predictions(tmp_path, source):
    for split in ("train", "valid"):
        files = [
            save_image(tmp_path / "hub" / split / f"{name}.png", seed=ord(split[0]))
            for name in ("red", "blue")
        ]
        rows = [json.dumps({"file_name": file.name, "label": file.stem}) for file in files]
        (tmp_path / "hub" / split / "metadata.jsonl").write_text("\n".join(rows))
    task = load_directory_task("hub", "hub/valid")
    assert get_label_names(task, task.source) == get_label_names(task, task.target) == ["blue", "red"]
    (tmp_path / "hub/valid/metadata.jsonl").unlink()
    (tmp_path / "hub/valid/p.csv").write_text("path,label,confidence\nred.png,red,1\nblue.png,blue,1\n")
    task = load_directory_task("hub", "hub/valid")
    assert get_label_names(task, task.target) == [None, None]


@pytest.mark.parametrize("target", ["source/new", "source/new/*.png", "link"])
def test_target_directory_inside_source_is_excluded(tmp_path, source, target):
    save_image(source / "new" / "a.png")
    (tmp_path / "link").symlink_to(source / "new")
    task = load_directory_task(source, target)
    assert task.classes == ("blue", "green", "red") and "excluded from the source" in task.notes[0]


def test_source_duplicates_are_not_scored(tmp_path, source):
    test = write_class_directories(tmp_path / "test", count=1)
    Image.open(source / "red" / "0.png").save(test / "red" / "saved again.bmp")
    task = load_directory_task(source, source, f"data.test={test}")
    assert get_label_names(task, task.test) == ["blue", "green", "red", None] and task.target.labels.max() < 0
    assert any("1 test images are also in the source" in note for note in task.notes)
    assert format_class_table(task).splitlines()[-2:] == [
        "red                 3        0        1",
        "(not scored)        0        9        1",
    ]
    assert "fewer than 5 source images: blue (3)" in task.notes[-1]


def test_duplicate_stems_are_reported_and_glob_excludes_them(tmp_path, source):
    for suffix in (".png", ".bmp"):
        write_class_directories(tmp_path / "my [1] set", suffix=suffix)
    assert "differ from another only in their extension" in load_directory_task(source, "my [1] set").notes[0]
    task = load_directory_task(source, "my [1] set/**/*.bmp")
    assert Counter(get_label_names(task, task.target)) == dict.fromkeys(task.classes, 3)


def test_class_spellings_match_across_sets_unless_one_set_has_both(tmp_path):
    write_class_directories(tmp_path / "source", ["back_pack", "A", "a", "1", "-1"], count=1)
    write_class_directories(tmp_path / "target", ["Back-Pack", "a", "-1"], count=1, seed=99)
    task = load_directory_task("source", "target")
    assert get_label_names(task, task.target) == ["-1", "back_pack", "a"] and len(task.classes) == 5
    assert "'Back-Pack' is 'back_pack'" in task.notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms reject such file names")
def test_class_directory_name_may_be_invalid_utf8(tmp_path, source):
    (source / "red").rename(source / os.fsdecode(b"caf\xe9"))
    train_on_directories(source, source, "out=run")
    assert "caf\\xe9" in read_metrics(tmp_path / "run")["classes"] and main(["report", "run"]) == 0
