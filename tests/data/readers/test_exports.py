"""The exports of labeling tools, and tables whose paths or labels have another spelling."""

import json
import os
import sys
import unicodedata
from collections import Counter

import pytest
from helpers import get_label_names, load_directory_task, save_image, write_class_directories, write_labels

from mada.data.errors import DataError
from mada.data.readers.image_folder import read_listing
from mada.data.readers.listing import ReaderOptions
from mada.runs.predictions import write_predictions


def write_table(directory, name, header, rows):
    """Write a table whose first column names a new image for each row."""
    lines = [f"{save_image(directory / f'{n}.png', seed=n).name},{row}" for n, row in enumerate(rows)]
    (directory / name).write_text("\n".join([header, *lines]))
    return directory / name


def test_cvat_unlabeled_directory_is_no_class(image_directories):
    for seed, directory in enumerate(image_directories, 77):
        save_image(directory / "no_label" / "0.png", seed=seed)
    task = load_directory_task(*image_directories)
    assert task.classes == ("blue", "green", "red") and len(task.source.names) == 9
    assert get_label_names(task, task.target).count(None) == 1
    assert "treated as unlabelled, because their label is 'no_label'" in task.notes[0]
    assert "no_label" in load_directory_task(*image_directories, "data.names=[no_label]").classes


def test_placeholder_name_is_class_of_binary_source(tmp_path):
    source = write_class_directories(tmp_path / "bottles", ["label", "no_label"])
    assert load_directory_task(source, source).classes == ("label", "no_label")


@pytest.mark.parametrize("table_name", ["_classes.csv", "renamed.csv"])
@pytest.mark.parametrize("names", [("cat", "dog"), ("clutter", "target"), ("class", "label")])
def test_roboflow_columns_are_classes_except_unlabeled(tmp_path, image_directories, table_name, names):
    header = f"filename, Unlabeled, {', '.join(names)}"
    write_table(tmp_path / "set", table_name, header, [" 0, 1, 0", " 0, 0, 1", " 1, 0, 0", " 0, 0, 1"])
    task = load_directory_task("set", image_directories[1])
    assert get_label_names(task, task.source) == [names[0], names[1], names[1]]


def test_binary_label_column_beside_binary_flag_is_not_one_hot(tmp_path):
    table_path = write_table(tmp_path, "a.csv", "path,is_blurred,target", ["0,1", "0,0", "1,0"])
    assert read_listing(table_path).labels == ["1", "0", "0"]


@pytest.mark.parametrize("location", ["set", "set/labels.csv"])
@pytest.mark.parametrize(
    ("column", "held_out"), [("split", "test"), ("Usage", "Valid"), ("split", "holdout")]
)
def test_split_column_gives_training_rows_as_source_and_all_as_target(tmp_path, location, column, held_out):
    rows = [f"a,{held_out}", "a,train", "b,train", f"b,{held_out}"]
    write_table(tmp_path / "set", "labels.csv", f"name,label,{column}", rows)
    task = load_directory_task(location, location)
    assert task.source.names == [str(tmp_path / "set" / name) for name in ("1.png", "2.png")]
    assert get_label_names(task, task.target) == ["a", None, None, "b"]
    assert any("Only its 2 training rows of 4" in note for note in task.notes)


def test_split_column_without_training_split_is_reported(tmp_path):
    listing = read_listing(write_table(tmp_path, "a.csv", "path,label,split", ["a,0", "b,1"]))
    assert not listing.held_out_paths and "names no split 'train'" in listing.notes[0]


ORIGINAL_NAMES = ["a.png", "IMG 0 (2).png", "café.png"]
UPLOAD_NAMES = ["0a1b2c3d-a.png", "ffff0000-IMG_0_2.png", "12345678-café.png"]


@pytest.mark.parametrize("export_format", ["csv", "json_min", "json"])
@pytest.mark.parametrize(
    ("urls", "file_names"),
    [
        ([f"/data/upload/1/{name}" for name in UPLOAD_NAMES], UPLOAD_NAMES),
        ([f"/data/upload/1/{name}" for name in UPLOAD_NAMES], ORIGINAL_NAMES),
        ([f"s3://bucket/{name}" for name in ORIGINAL_NAMES], ORIGINAL_NAMES),
        ([f"gs://bucket/batch/1/{name}" for name in ORIGINAL_NAMES], ORIGINAL_NAMES),
        (
            ["s3://bucket/x/a/0.png", "s3://bucket/x/b/0.png", "s3://bucket/x/a/1.png"],
            ["a/0.png", "b/0.png", "a/1.png"],
        ),
    ],
    ids=["uploads", "originals", "s3", "prefix", "keys"],
)
def test_label_studio_export_is_read(tmp_path, export_format, urls, file_names):
    expected = [str(save_image(tmp_path / "images" / name)) for name in file_names]
    rows = list(zip(urls, "aba", strict=True))
    contents = {
        "csv": "\n".join(["image,choice", *map(",".join, rows)]),
        "json_min": json.dumps([{"image": url, "id": 1, "choice": label} for url, label in rows]),
        "json": json.dumps(
            [
                {"data": {"image": url}, "annotations": [{"result": [{"value": {"choices": [label]}}]}]}
                for url, label in rows
            ]
        ),
    }
    table_path = tmp_path / "exports" / f"export.{export_format.removesuffix('_min')}"
    table_path.parent.mkdir()
    table_path.write_text(contents[export_format], encoding="utf-8")
    listing = read_listing(table_path, ReaderOptions(tmp_path / "images"))
    assert list(map(os.path.samefile, listing.paths, expected, strict=False)) == [
        True
    ] * 3 and listing.labels == list("aba")


def test_json_that_is_not_an_array_of_objects_is_rejected(tmp_path):
    (tmp_path / "coco.json").write_text('{"images": []}')
    with pytest.raises(DataError, match="not a JSON array"):
        read_listing(tmp_path / "coco.json")


@pytest.mark.parametrize(("stored_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("entry", ["{root}/été/{name}.png", "été/{name}.png", "{name}"])
def test_table_paths_match_across_unicode_forms(tmp_path, stored_form, table_form, entry):
    names = ["plain", "café", "\ud55c"]
    expected = [
        save_image(tmp_path / unicodedata.normalize(stored_form, f"été/{name}.png")) for name in names
    ]
    rows = [
        (unicodedata.normalize(table_form, entry.format(root=tmp_path, name=name)), "a") for name in names
    ]
    paths = read_listing(write_labels(tmp_path / "labels.csv", rows)).paths
    assert list(map(os.path.samefile, paths, expected, strict=False)) == [True] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms reject such file names")
def test_table_reader_reads_back_every_written_path(tmp_path):
    names = [
        os.fsdecode(b"caf\xe9.png"),
        "a\\b.png",
        "two\nlines.png",
        ' "a", b;.png',
        "data/upload/1/5%20.png",
    ]
    paths = [str(save_image(tmp_path / name)) for name in names]
    write_predictions(tmp_path / "p.csv", [(path, "a", 1.0, 0.0) for path in paths])
    assert read_listing(tmp_path / "p.csv").paths == paths


@pytest.mark.parametrize("setting", ["labelled", "test"])
@pytest.mark.parametrize(
    ("classes", "cells"),
    [
        *((classes, classes) for classes in [["-1", "0", "1"], ["null", "NaN", "x"], ["+1", "+2", "+3"]]),
        (["1.0", "2.0", "[1]"], ["1.0", "2.0", "[1]"]),
        (["hot", "dog", "hot dog"], ["hot", "dog", "hot dog"]),
        (["+1", "+2", "null"], ["1", "2", "NULL"]),
    ],
)
def test_known_class_name_is_always_that_class(tmp_path, setting, classes, cells):
    source = write_class_directories(tmp_path / "source", classes, count=1)
    rows = [
        f"{save_image(tmp_path / f'target/day{n}/0.png', seed=99 + n)},{cell},"
        for n, cell in enumerate(cells)
    ]
    (tmp_path / "ask.csv").write_text("\n".join(["path,label,guess", *rows]))
    task = load_directory_task(source, "target", f"data.{setting}=ask.csv")
    assert get_label_names(task, getattr(task, setting)) == classes and len(task.classes) == 3


def test_missing_value_that_is_no_class_is_reported(image_directories):
    rows = [
        (image_directories[1] / "red" / f"{n}.png", label) for n, label in enumerate(["red", "NaN", "NaN"])
    ]
    task = load_directory_task(*image_directories, f"data.labelled={write_labels('ask.csv', rows)}")
    assert Counter(get_label_names(task, task.labelled)) == {"red": 1}
    assert "2 images in" in task.notes[0] and "'NaN'" in task.notes[0]
