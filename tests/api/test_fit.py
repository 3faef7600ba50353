import numpy as np
import pytest
import torch
import yaml
from helpers import compose_config, load_weights, read_csv, read_metrics, run_train, train_on_directories
from PIL import Image
from sklearn.datasets import make_blobs
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import mada
from mada.api import presets
from mada.api.config import resolve_config
from mada.cli.main import main
from mada.runs.formats import flatten_config

SMALL_MODEL_SETTINGS = {"model.image_size": 16, "trainer.batch_size": 8, "trainer.device": "cpu"}


def make_features(width=40, offset=1.0, counts=(60, 20, 10)):
    centers = 4 * np.random.default_rng(0).normal(size=(3, width)) / np.log2(width)
    source = make_blobs([30] * 3, centers=centers, cluster_std=0.5, random_state=0)
    return source, make_blobs(list(counts), centers=centers + offset, cluster_std=0.5, random_state=1)


def load_arrays(directory):
    dataset = ImageFolder(directory)
    return np.stack([image for image, _ in dataset]), np.array(dataset.classes)[dataset.targets]


@pytest.mark.parametrize("model", sorted(set(presets.list_presets("model")) - {"timm"}))
@pytest.mark.parametrize("method", ["mada", "self_training"])
def test_load_preset_matches_hydra_composition(model, method):
    config = presets.load_default_config()
    for choice in [("model", model), ("method", method)]:
        config = presets.merge_configs(config, presets.load_preset(*choice))
    config["data"]["name"] = "folder"
    assert resolve_config(config).to_dict() == compose_config(
        "data=folder", f"model={model}", f"method={method}"
    )


def test_fit_matches_command_for_every_image_input_type(tmp_path, image_directories):
    train_on_directories(*image_directories, "seed=3", "out=command")
    (X, y), (Xt, _) = map(load_arrays, image_directories)
    tensors = [torch.from_numpy(images).permute(0, 3, 1, 2) / 255 for images in (X, Xt)]
    for name, domains in {
        "paths": image_directories,
        "arrays": ((X, y), Xt),
        "tensors": ((tensors[0], list(y)), tensors[1]),
        "datasets": (
            Subset(ImageFolder(image_directories[0]), range(9)),
            ImageFolder(image_directories[1], v2.ToImage()),
        ),
        "mixed": (str(image_directories[0]), list(map(Image.fromarray, Xt))),
    }.items():
        run = mada.fit(
            *domains,
            model="small_cnn",
            seed=3,
            steps=12,
            settings=SMALL_MODEL_SETTINGS,
            out=name if name == "arrays" else None,
        )
        expected = mada.Predictor("command", "cpu").model.state_dict()
        torch.testing.assert_close(run.model.state_dict(), expected, rtol=0, atol=0)
        assert run.classes == ("blue", "green", "red")
        assert run.probabilities(domains[1]) == pytest.approx(
            mada.Predictor("command").probabilities(image_directories[1]), abs=1e-3
        )
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [
        "arrays",
        "cache",
        "command",
        "source",
        "target",
    ]
    assert (
        main(["report", "arrays"])
        == main(["predict", "arrays", str(image_directories[1]), "--out", "p.csv"])
        == 0
    )
    assert main(["train", "--config", "arrays", "out=again"]) == 2


@pytest.mark.parametrize("width", [2, 40])
def test_fit_learns_features_of_any_scale(width):
    (X, y), (Xt, true_labels) = make_features(width, offset=0.3)
    scales = 10.0 ** np.resize([-3, 4], width)
    state = torch.get_rng_state()
    run = mada.fit((X * scales, y + 9), Xt * scales, test=(Xt * scales, true_labels + 9), steps=200)
    assert torch.equal(state, torch.get_rng_state())
    indices, labels, _ = zip(*run.predict(Xt * scales), strict=True)
    assert run.classes == (9, 10, 11) and indices == tuple(range(90))
    assert run.metrics["target_accuracy"] == np.mean(labels == true_labels + 9) > 0.9


def test_train_on_feature_files_matches_fit(tmp_path):
    (X, y), (Xt, _) = make_features()
    np.savez("source.npz", X=X, y=y)
    np.save("target.npy", Xt)
    run_train("data.source=source.npz", "data.target=target.npy", "out=run")
    settings = {"trainer.batch_size": 8, "trainer.device": "cpu"}
    run = mada.fit((X, y), Xt, steps=12, settings=settings, out="python")
    assert load_weights(tmp_path / "run") == load_weights(tmp_path / "python")
    assert run.metrics == read_metrics(tmp_path / "python") == mada.Predictor("python").metrics
    assert main(["predict", "run", "target.npy", "--out", "p.csv"]) == main(["report", "run"]) == 0
    assert read_csv(tmp_path / "p.csv") == read_csv(tmp_path / "run" / "predictions.csv")
    assert (
        "auto" not in flatten_config(yaml.safe_load((tmp_path / "run" / "config.yaml").read_bytes())).values()
    )


@pytest.mark.parametrize("state", ["scratch", "trained", "frozen"])
def test_fit_trains_copy_of_custom_module_on_normalized_nonsquare_images(tmp_path, state):
    def make_encoder():
        return nn.Sequential(nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    module, labels = make_encoder().requires_grad_(state != "frozen"), torch.arange(30) % 3
    if state == "trained":
        nn.init.uniform_(module[1].weight, 0.5, 1)
    images = 4 * torch.eye(3)[labels, :, None, None] - 2 + 0.3 * torch.randn(30, 3, 8, 12)
    initial_weights = {name: value.clone() for name, value in module.state_dict().items()}
    run = mada.fit(
        TensorDataset(images, labels),
        images + 0.2,
        model=module,
        steps=80,
        out="run",
        settings={"trainer.batch_size": 16},
    )
    torch.testing.assert_close(module.state_dict(), initial_weights)
    assert np.array_equal(run.probabilities(images).argmax(1), labels)
    assert np.array_equal(
        mada.Predictor("run", model=make_encoder()).probabilities(images), run.probabilities(images)
    )
    model = yaml.safe_load((tmp_path / "run" / "config.yaml").read_bytes())["model"]
    assert (model["pretrained"], model["frozen"]) == (state != "scratch", state == "frozen")
    for other_module, message in [(None, "give it as model="), (nn.Flatten(), "a module like yours")]:
        with pytest.raises(ValueError, match=message):
            mada.Predictor("run", model=other_module)
    with pytest.raises(ValueError, match="prepared as in training"):
        run.probabilities(tmp_path)


def test_fit_with_forwarding_subclass_matches_base_method(image_directories):
    class LossSubclass(mada.MadaLoss):
        def __init__(self, **options):
            super().__init__(**options)

    first, second = (
        mada.fit(
            *image_directories, model="small_cnn", method=method, steps=12, settings=SMALL_MODEL_SETTINGS
        ).model.state_dict()
        for method in ("mada", LossSubclass)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_fit_resolves_auto_settings_of_subclass():
    observed = []

    class LossSubclass(mada.MadaLoss):
        def prepare(self, embeddings):
            observed.append((type(self.guide).__name__, self.centre))

    (source, (target, _)) = make_features()
    mada.fit(source, target, method=LossSubclass, steps=1, settings={"method.warmup": 1})
    assert observed == [("OfflinePseudoLabeler", True)]


def test_saved_config_gets_defaults_for_missing_settings(tmp_path, image_directories):
    train_on_directories(*image_directories, "out=run")
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_bytes())
    for section, key in [
        ("trainer", "frozen_start"),
        ("method", "lift"),
        ("data", "classes"),
        ("critic", "reg"),
    ]:
        del config[section][key]
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(config))
    assert main(["train", "--config", "old.yaml", "method.lift=1", "out=again"]) == 0
    assert load_weights(tmp_path / "run") == load_weights(tmp_path / "again")


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda X, y: ((X, y[1:]), X, {}), "one label for each"),
        (lambda X, y: (X, X, {}), "have no class"),
        (lambda X, y: ((X, y + 0.5), X, {}), "whole numbers"),
        (lambda X, y: ((X, np.eye(3)[y]), X, {}), "one label for each"),
        (lambda X, y: ((X, y), X * np.nan, {}), "NaN"),
        (lambda X, y: ((X, y), X[:, 1:], {}), r"shape \(39,\)"),
        (lambda X, y: ((X, y), X[:0], {}), "one row for each input"),
        (lambda X, y: ((X, y), ".", {}), "must be too"),
        (lambda X, y: ((X, y), X, {"model": "lenet"}), "takes images"),
        (lambda X, y: ((X, y), X, {"model": nn.Linear(3, 3)}), "Your module"),
        (lambda X, y: ((X, y), X, {"method": "dan"}), "Choose from"),
        (lambda X, y: ((X, y), X, {"settings": {"lr": 1}}), "Unknown setting lr"),
        (lambda X, y: ((X, y), X, {"settings": {"trainer.rate": 1}}), "Unknown setting trainer.rate"),
        (
            lambda X, y: ((X.reshape(-1, 5, 8), y), X.reshape(-1, 5, 8), {"model": "lenet"}),
            "without Normalize",
        ),
    ],
)
def test_fit_rejects_invalid_arguments(make_arguments, message):
    source, target, options = make_arguments(*make_features()[0])
    with pytest.raises(ValueError, match=message):
        mada.fit(source, target, steps=2, **options)
