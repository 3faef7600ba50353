"""The labeling workflow. The page is tested in Chromium: one on the PATH, or else Playwright's."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    make_blobs,
    read_csv,
    read_metrics,
    train_on_directories,
    write_class_directories,
    write_labels,
)
from playwright.sync_api import Error, sync_playwright

import mada
from mada.cli.main import main
from mada.report.suggest import suggest


def test_suggest_covers_the_clusters_and_excludes_labeled_samples():
    source_labels, true_labels = np.arange(100) % 4, np.arange(120) % 6
    domains = (make_blobs(source_labels), source_labels), make_blobs(true_labels, 1)
    mada.fit(*domains, steps=20, out="first", verbose=False)
    first_round = suggest("first", "ask.csv", 6)
    assert len(set(true_labels[list(map(int, first_round))])) >= 5

    labels_path = write_labels("ask.csv", [(index, true_labels[int(index)]) for index in first_round])
    mada.fit(*domains, labels_path, steps=20, out="second", verbose=False)
    for audit in (False, True):
        second_round = suggest("second", "next.csv", 500, audit)
        assert len(second_round) == 114
        assert set(second_round).isdisjoint(first_round)
    assert suggest("second", "a.csv", 9, audit=True) != suggest("second", "a.csv", 9, audit=True, seed=1)


def test_commands_do_not_overwrite_files_with_labels(tmp_path, image_directories, capsys):
    train_on_directories(*image_directories, "out=run")
    assert main(["suggest", "run", "--count", "3"]) == 0
    assert main(["suggest", "run", "--count", "4"]) == 0
    table_path = tmp_path / "ask.csv"
    rows = read_csv(table_path)
    assert len(rows) == 4
    assert list(rows[0]) == ["path", "label", "guess"]
    assert not rows[0]["label"]

    labeled_text = table_path.read_text().replace(",,", ",red,", 1)
    table_path.write_text(labeled_text)
    (tmp_path / "unrelated.html").write_text("unrelated")
    for arguments in (
        [],
        ["--out", "unrelated.csv"],
        ["--out", "run/predictions.csv"],
        ["--count", "0", "--out", "b.csv"],
    ):
        assert main(["suggest", "run", *arguments]) == 2
    assert main(["predict", "run", "target", "--out", "ask.csv"]) == 2
    train_on_directories(
        *image_directories,
        "data.labelled=run/predictions.csv",
        "out=run",
        "overwrite=true",
        expected_status=2,
    )
    assert table_path.read_text() == labeled_text
    assert "holds your labels" in capsys.readouterr().err


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        executables = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
        executable_path = os.environ.get("MADA_BROWSER") or next(filter(None, executables), None)
        try:
            browser = playwright.chromium.launch(executable_path=executable_path)
        except Error:
            pytest.skip("Chromium is not installed")
        yield browser.new_page()


def test_labeling_page_produces_labels_that_training_accepts(tmp_path, page):
    class_names = ["red", "green", "blue", "=1+1", "<img src=x onerror=alert(1)>"]
    class_names += [f"grey {index}" for index in range(7)]
    source = write_class_directories(tmp_path / "source", class_names)
    target = write_class_directories(tmp_path / "tärget", class_names, seed=500)
    train_on_directories(source, target, "out=first")
    paths = suggest("first", "ask.csv", 6)
    page_errors, request_urls = [], []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto((tmp_path / "ask.html").as_uri())
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.locator("#options img").count()

    def submit_search(query):
        page.keyboard.press("/")
        page.keyboard.type(query)
        page.keyboard.press("Enter")

    first_prediction = read_csv(tmp_path / "ask.csv")[0]["guess"].lstrip("'")
    for key in ["2", "u", "1", "ArrowRight", "0"]:
        page.keyboard.press(key)
    submit_search("onerr")
    page.reload()
    assert page.inner_text("#position") == "Image 5 of 6"
    assert page.inner_text("#count") == "3 labelled"
    submit_search('sky, "blue"')
    submit_search("=1")
    assert page.is_visible("#done")
    assert not page_errors
    assert all(url.startswith(("file:", "data:", "blob:")) for url in request_urls)
    with page.expect_download() as download:
        page.click("#save")
    labels_path = Path("downloads", download.value.suggested_filename)
    download.value.save_as(labels_path)

    train_on_directories(source, target, f"data.labelled={labels_path}", "data.unknown=true", "out=second")
    labels = {row["path"]: row["label"] for row in read_csv(tmp_path / "second" / "predictions.csv")}
    assert labels[paths[0]].lstrip("'") == first_prediction
    assert [labels[path] for path in paths[2:]] == ["(unknown)", class_names[4], 'sky, "blue"', "'=1+1"]
    assert read_metrics(tmp_path / "second")["scored_images"] == 31
