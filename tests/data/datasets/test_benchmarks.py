import bz2
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_label_names, load_configured_task, save_image, write_class_directories
from scipy.io import savemat

from mada.data.errors import DataError


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("office31", "domain_adaptation_images/amazon/images", "domain_adaptation_images/webcam/images"),
        ("office_home", "OfficeHomeDataset_10072016/Art", "OfficeHomeDataset_10072016/Real World"),
        ("pacs", "pacs/kfold/photo", "pacs/kfold/sketch"),
        ("visda2017", "visda2017/train", "visda2017/validation"),
    ],
)
def test_benchmark_reads_class_directory_layout(tmp_path, name, source, target):
    write_class_directories(tmp_path / source)
    write_class_directories(tmp_path / target, count=2)
    overrides = ["data.target=Real_World"] if name == "office_home" else []
    task = load_configured_task(
        f"data={name}", f"data.root={tmp_path}", "data.classes=[red,blue]", "data.shift=3", *overrides
    )
    assert len(task.source.names) == 9 and len(task.unlabelled) == 3
    assert get_label_names(task, task.target) == ["blue", "blue", "red", "red"]


@pytest.mark.parametrize("overrides", [[], ["data.classes=[green,red]", "data.shift=3"]])
def test_benchmark_splits_domain_paired_with_itself(tmp_path, overrides):
    write_class_directories(tmp_path / "office31/dslr/images", count=5)
    task = load_configured_task(
        "data=office31", f"data.root={tmp_path}", "data.source=dslr", "data.target=dslr", *overrides
    )
    assert not set(task.source.names) & set(task.target.names)
    assert (len(task.source.names), len(task.target.names)) == (8, 5 if overrides else 7)
    assert set(task.held_out_labels.tolist()) == set(task.target.labels.tolist())


def test_office_home_rsut_reads_list_files(tmp_path):
    base_directory = tmp_path / "office_home"
    for domain in ("Real World", "Clipart"):
        write_class_directories(base_directory / domain)
    (base_directory / "RealWorld_RS.txt").write_text("Real_World/red/0.png 0\r\nReal_World/blue/0.png 1\r\n")
    (base_directory / "Clipart_OH_UT.txt").write_text(
        "Clipart/blue/1.png 1\nClipart/blue/2.png 1\nClipart/red/0.png 0\n"
    )
    task = load_configured_task("data=office_home_rsut", f"data.root={tmp_path}", "data.source=RealWorld")
    assert get_label_names(task, task.source) == ["red", "blue"]
    assert get_label_names(task, task.target) == ["blue", "blue", "red"]


def test_domainnet_reads_splits_with_missing_class(tmp_path):
    list_classes = {
        "painting_train": ["blue", "red"],
        "clipart_train": ["blue", "green", "red"],
        "clipart_test": ["red", "blue"],
    }
    for name, classes in list_classes.items():
        domain, split = name.split("_")
        write_class_directories(tmp_path / "domainnet" / domain)
        class_ids = {"blue": 0, "green": 1, "red": 2}
        lines = [f"{domain}/{label}/{int(split == 'test')}.png {class_ids[label]}\n" for label in classes]
        (tmp_path / "domainnet" / f"{name}.txt").write_text("".join(lines))
    task = load_configured_task("data=domainnet", f"data.root={tmp_path}", "data.source=painting")
    assert get_label_names(task, task.target) == ["blue", None, "red"] and get_label_names(
        task, task.test
    ) == [
        "red",
        "blue",
    ]


@pytest.mark.parametrize(("label", "expected"), [("", None), (" 2", "red")])
def test_visda_reads_test_domain_labels(tmp_path, label, expected):
    write_class_directories(tmp_path / "visda2017" / "train")
    save_image(tmp_path / "visda2017" / "test" / "trunk01" / "a.jpg")
    (tmp_path / "visda2017" / "test" / "image_list.txt").write_text(f"trunk01/a.jpg{label}\n")
    task = load_configured_task("data=visda2017", f"data.root={tmp_path}", "data.target=test")
    assert get_label_names(task, task.target) == [expected]


def write_mnist(root, count=200):
    raw_directory = root / "MNIST" / "raw"
    raw_directory.mkdir(parents=True)
    labels = (np.arange(count) % 10).astype(np.uint8)
    for split in ("train", "t10k"):
        pixels = (labels * 20).repeat(784).tobytes()
        (raw_directory / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, count, 28, 28) + pixels
        )
        (raw_directory / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + labels.tobytes()
        )


def test_mnist_m_reads_label_files(tmp_path):
    write_mnist(tmp_path)
    for split in ("train", "test"):
        for index in range(2):
            save_image(tmp_path / "mnist_m" / f"mnist_m_{split}" / f"0000000{index}.png")
        (tmp_path / "mnist_m" / f"mnist_m_{split}_labels.txt").write_text("00000000.png 5\n00000001.png 0\n")
    task = load_configured_task("data=mnist_m", f"data.root={tmp_path}")
    assert len(task.source.names) == 200 and get_label_names(task, task.test) == ["5", "0"]


def test_svhn_maps_label_10_to_digit_0(tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.svhn.check_integrity", lambda path, md5: Path(path).exists())
    write_mnist(tmp_path)
    labels = np.arange(100) % 10
    for split in ("train", "test"):
        pixels = np.broadcast_to(labels * 20, (32, 32, 3, 100)).astype(np.uint8)
        savemat(tmp_path / f"{split}_32x32.mat", {"X": pixels, "y": np.where(labels, labels, 10)[:, None]})
    task = load_configured_task("data=svhn_mnist", f"data.root={tmp_path}")
    for split in (task.source, task.target):
        assert torch.equal(split.images.values[:, 0, 8, 8].long(), 20 * split.labels)


@pytest.mark.parametrize(
    "name",
    [
        "office31",
        "office_home",
        "office_home_rsut",
        "visda2017",
        "domainnet",
        "pacs",
        "mnist_m",
        "usps_mnist",
        "mnist_usps",
    ],
)
def test_missing_dataset_error_names_root_and_writes_nothing(tmp_path, name):
    with pytest.raises(DataError, match=r"Download it from|data\.download=true") as error:
        load_configured_task(f"data={name}", f"data.root={tmp_path}")
    assert str(tmp_path) in str(error.value) and not list(tmp_path.iterdir())


def test_unknown_domain_error_lists_valid_domains():
    with pytest.raises(DataError, match="amazon, dslr, webcam"):
        load_configured_task("data=office31", "data.source=amzon")


def test_digit_pair_follows_published_protocol(real_data):
    task = load_configured_task("data=usps_mnist", f"data.root={real_data}", "data.shift=2")
    assert task.source.labels.bincount().unique().numel() == 1
    assert len(task.target.names) == 10_500 and task.target.labels.bincount().min() > 800
    assert 5000 / 0.645 < len(task.unlabelled) < 6800 / 0.645  # The largest class is 64.5% of the samples.


@pytest.mark.parametrize("corrupt_content", [b"", b"<html>Not found</html>", bz2.compress(b"1 1:0.5")[:20]])
def test_download_discards_corrupt_response_and_repairs_files(tmp_path, monkeypatch, corrupt_content):
    lines = [
        f"{1 + index % 10} " + " ".join(f"{feature_index}:0.5" for feature_index in range(1, 257))
        for index in range(200)
    ]
    response = [corrupt_content]
    monkeypatch.setattr(
        "torchvision.datasets.usps.download_url",
        lambda url, root, name, md5: Path(root, name).write_bytes(response[0]),
    )
    overrides = "data=usps_usps", f"data.root={tmp_path / 'data'}", "data.download=true"
    with pytest.raises(DataError, match="Cannot read USPS"):
        load_configured_task(*overrides)
    assert not list(tmp_path.rglob("*.bz2"))
    response[0] = bz2.compress("\n".join(lines).encode())
    for name in ("usps.bz2", "usps.t.bz2"):
        (tmp_path / "data" / name).write_bytes(corrupt_content)
    monkeypatch.setattr(
        "mada.data.datasets.digits.sample_per_class", lambda labels, counts, rng: np.arange(len(labels))
    )
    assert (
        len(load_configured_task(*overrides).classes) == 10
        and (tmp_path / "data" / "usps.bz2").read_bytes() == response[0]
    )


def test_domainnet_reads_lists_from_image_list_directory(tmp_path):
    (tmp_path / "domainnet" / "image_list").mkdir(parents=True)
    for domain in ("real", "sketch"):
        write_class_directories(tmp_path / "domainnet" / domain, ["red", "blue"], count=1)
        for split in ("train", "test"):
            (tmp_path / "domainnet" / "image_list" / f"{domain}_{split}.txt").write_text(
                f"{domain}/blue/0.png 0\n{domain}/red/0.png 1\n"
            )
    assert load_configured_task(
        "data=domainnet", f"data.root={tmp_path}", "data.source=real", "data.target=sketch"
    ).classes == ("blue", "red")
