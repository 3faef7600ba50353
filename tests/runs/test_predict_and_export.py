import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import (
    FINE_TUNING_OVERRIDES,
    read_csv,
    read_metrics,
    save_image,
    train_on_directories,
    write_class_directories,
)
from PIL import Image
from safetensors.torch import save_file

from mada import Predictor
from mada.cli.main import main
from mada.data.images.decode import decode_image
from mada.data.images.image_format import ImageFormat
from mada.runs.errors import RunError
from mada.runs.export import _describe_preprocessing
from mada.runs.model_file import get_image_format, read_architecture
from mada.runs.predictions import Prediction, write_predictions
from mada.runs.sorting import copy_to_class_directory
from mada.scores import inference

TARGET_NAME = "my photos, été [1]"


@pytest.fixture(params=["from_scratch", "last_blocks", "frozen", "fine_tuned"])
def model_overrides(request, tmp_path, monkeypatch):
    if request.param == "fine_tuned":  # Both halves count, whatever their errors on the source.
        monkeypatch.setattr(
            "mada.training.fine_tuning.compute_embedding_scales", lambda *_: torch.tensor([0.6, 1.3])
        )
        return [*FINE_TUNING_OVERRIDES, "model.backbone=test_vit"]
    if request.param == "from_scratch":
        return []
    backbone, setting = {
        "last_blocks": ("test_resnet", "model.trained_blocks=2"),
        "frozen": ("test_vit", "model.frozen=true"),
    }[request.param]
    save_file(timm.create_model(backbone).state_dict(), tmp_path / "net.safetensors")
    overrides = [f"model.backbone={backbone}", "model.weights=net.safetensors", setting]
    return [*overrides, "model.patch_mean=true", "model.image_size=32"]


def train_run(tmp_path, overrides=()):
    """Train with a class of one image, and an unlabeled target that is smaller than a batch."""
    source = write_class_directories(tmp_path / "source", ["red", "green"])
    save_image(source / "blue" / "only.png", (40, 40, 200))
    for index, size in enumerate([(20, 20), (50, 31), (17, 64)]):
        save_image(tmp_path / TARGET_NAME / f"{index}.jpg", (200, 40 + 70 * index, 40), size)
    train_on_directories(source, TARGET_NAME, "out=run", *overrides)
    return tmp_path / "run", tmp_path / TARGET_NAME


def load_documented_function(name):
    page = (Path(__file__).parents[2] / "docs" / "runs.md").read_text(encoding="utf-8")
    (block,) = (
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"def {name}(" in block
    )
    exec(block, scope := {})
    return scope[name]


def test_predict_reproduces_the_predictions_from_the_run_directory_alone(tmp_path, model_overrides):
    run, target = train_run(tmp_path, model_overrides)
    assert "target_accuracy" not in read_metrics(run)
    for name in ("source", "cache"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "net.safetensors").unlink(missing_ok=True)
    run = run.rename(tmp_path / "moved")
    command = [sys.executable, "-m", "mada", "predict", run, target, "--device=cpu", "--out", "repeated.csv"]
    assert subprocess.run(command, check=True, capture_output=True).stderr == b""
    assert read_csv(tmp_path / "repeated.csv") == read_csv(run / "predictions.csv")
    assert len(read_csv(run / "predictions.csv")) == 3


def test_predict_with_target_priors_follows_bayes_rule(tmp_path):
    run, target = train_run(tmp_path)
    assert main(["predict", str(run), str(target), "--out", "shifted.csv", "--shares", "target"]) == 0
    predictor = Predictor(run, "cpu")
    priors = torch.tensor(read_metrics(run)["target_class_shares"]) + 0.01 / 3
    for row in read_csv(tmp_path / "shifted.csv"):
        image = torch.tensor(decode_image(row["path"], ImageFormat(16, 3, 1.0, "bilinear")))[None] / 255
        joint = predictor.model(image).softmax(1)[0].detach() * priors
        assert row["label"] == predictor.classes[joint.argmax()]


def test_export_agrees_with_the_predictor(tmp_path, model_overrides):
    run, target = train_run(tmp_path, [*model_overrides, "trainer.precision=fp32"])
    assert main(["export", str(run), "--out", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    expected = list(Predictor(run).predict(target))
    probabilities = load_documented_function("predict_probabilities")(
        "model.onnx", [row.path for row in expected]
    )
    assert [metadata["classes"][label] for label in probabilities.argmax(1)] == [
        row.label for row in expected
    ]
    assert probabilities.max(1) == pytest.approx([row.confidence for row in expected], abs=1e-4)
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("model_overrides", ["frozen"], indirect=True)
def test_feature_cache_is_reused_until_the_weights_change(tmp_path, model_overrides, monkeypatch):
    batch_sizes = []

    def record_and_embed(backbone, images, *args, embed_images=inference.embed_images):
        batch_sizes.append(len(images))
        return embed_images(backbone, images, *args)

    monkeypatch.setattr(inference, "embed_images", record_and_embed)
    _, target = train_run(tmp_path, [*model_overrides, "-m", "seed=1,2"])
    assert sum(batch_sizes) == 10
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "net.safetensors")
    train_on_directories("source", target, *model_overrides)
    assert sum(batch_sizes) == 20


def test_target_accuracy_is_computed_on_the_test_set(tmp_path):
    write_class_directories(tmp_path / "test", ["red", "pink"], seed=50)
    run, _ = train_run(tmp_path, ["data.test=test"])
    rows = read_csv(run / "test_predictions.csv")
    is_correct = [row["label"] == "red" and "/red/" in row["path"] for row in rows]
    assert len(rows) == 6 and read_metrics(run)["target_accuracy"] == pytest.approx(np.mean(is_correct))


def test_predict_keeps_valid_results_and_existing_files_on_bad_input(tmp_path, capsys):
    run, target = train_run(tmp_path)
    unreadable_names = ("a.png", "z.png", "download")
    for name in unreadable_names:
        (target / name).write_text("not an image")
    for _ in range(2):  # The second call replaces the first one's file.
        assert main(["predict", str(run), str(target), "--out", "p.csv"]) == 2
        stderr = capsys.readouterr().err
        assert all(name in stderr for name in unreadable_names)
        assert read_csv(tmp_path / "p.csv") == read_csv(run / "predictions.csv")
    assert main(["predict", str(run), "p.csv", "--out", "p.csv"]) == 2
    assert main(["predict", str(run), str(target / "a.png"), "--out", "p.csv"]) == 2
    assert main(["predict", str(run), str(target), "--out", str(run / "model.safetensors")]) == 2
    assert len(read_csv(tmp_path / "p.csv")) == 3 and Predictor(run).classes == ("blue", "green", "red")


def test_commands_need_overwrite_to_replace_a_file_that_mada_did_not_write(tmp_path):
    run, target = train_run(tmp_path)
    for arguments, name in [
        (["predict", run, target], "a.csv"),
        (["report", run], "a.html"),
        (["export", run], "a.onnx"),
    ]:
        (tmp_path / name).write_text("path,label\n")
        command = [*map(str, arguments), "--out", name]
        assert main(command) == 2 and (tmp_path / name).read_text() == "path,label\n"
        assert main([*command, "--overwrite"]) == main(command) == 0


def test_predict_does_not_replace_a_corrected_output_or_the_predictions_of_the_run(tmp_path):
    run, target = train_run(tmp_path)
    command = ["predict", str(run), str(target), "--out"]
    assert main([*command, "p.csv"]) == 0
    corrected_path = tmp_path / "p.csv"
    corrected_path.write_text(
        re.sub(r"\.jpg\"?,\w", lambda match: match[0][:-1] + "X", corrected_path.read_text())
    )
    for path in (corrected_path, run / "predictions.csv"):
        content = path.read_bytes()
        assert main([*command, str(path)]) == 2 and path.read_bytes() == content


def test_documented_preprocessing_reproduces_decoding_from_the_metadata(tmp_path):
    generator = np.random.default_rng(0)
    for name in ("source/a/0.png", "source/b/0.png", "target/0.png", "target/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 4096, (90, 100), np.uint16)).save(name)
    train_on_directories("source", "target", "out=run")
    architecture = read_architecture(tmp_path / "run" / "model.safetensors")
    paths = ["target/0.png", str(save_image(tmp_path / "elongated.png", size=(200, 90)))]
    for crop_mode in ("center", "center_or_whole", "squash", "border"):
        variant = architecture.model_copy(update={"crop_mode": crop_mode, "crop": 0.875})
        steps = _describe_preprocessing(variant)
        assert steps["white_level"]["integer"] == 4095 and steps["antialias"]
        for path in paths:
            expected = decode_image(path, get_image_format(dict(variant))) / 255
            assert load_documented_function("preprocess_image")(path, steps) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "frozen"), [("test_resnet", False), ("test_vit", False), ("test_vit", True)]
)
def test_exported_backbone_loads_in_timm_and_as_model_weights(tmp_path, name, frozen):
    overrides = [f"model.backbone={name}", "model.image_size=32", "trainer.steps=2"]
    run, target = train_run(tmp_path, [*overrides, f"model.frozen={frozen}"])
    assert main(["export", "run", "--out", "backbone.safetensors"]) == 0
    train_on_directories(
        "source", target, *overrides, "model.frozen=true", "model.weights=backbone.safetensors", "out=next"
    )
    model, images = Predictor(run, "cpu").model, torch.rand(2, 3, 32, 32)
    expected = (model.frozen if frozen else model.network.backbone).body(images)
    backbone = load_documented_function("load_backbone")("backbone.safetensors").eval()
    for loaded in (backbone, Predictor("next", "cpu").model.frozen.body):
        torch.testing.assert_close(loaded(images), expected)


def test_export_selects_the_fine_tuned_backbone_at_its_own_size(tmp_path):
    run, _ = train_run(tmp_path, [*FINE_TUNING_OVERRIDES, "model.backbone=test_vit", "trainer.steps=2"])
    assert main(["export", "run", "--out", "backbone.safetensors"]) == 0
    backbone, images = (
        load_documented_function("load_backbone")("backbone.safetensors"),
        torch.rand(2, 3, 32, 32),
    )
    torch.testing.assert_close(
        backbone.eval()(images), Predictor(run, "cpu").model.frozen.fine_tuned.body(images)
    )


def test_export_rejects_a_backbone_without_timm_keys_and_its_own_input(tmp_path, capsys):
    train_run(tmp_path)
    assert main(["export", "run", "--out", "backbone.safetensors"]) == 2
    assert "not a timm model" in capsys.readouterr().err
    assert main(["export", "run", "--out", "run/model.safetensors", "--overwrite"]) == 2
    assert "would replace the input" in capsys.readouterr().err


def test_predict_writes_probabilities_and_sorts_without_replacing_files(tmp_path):
    run, target = train_run(tmp_path)
    command = ["predict", str(run), str(target), "--out", "p.csv", "--probabilities", "--sort-into", "sorted"]
    class_directory = tmp_path / "sorted" / read_csv(run / "predictions.csv")[0]["label"]
    existing_content = save_image(class_directory / "0.jpg", seed=9).read_bytes()
    assert main(command) == main(command) == 0
    table = [[float(row[name]) for name in ("blue", "green", "red")] for row in read_csv(tmp_path / "p.csv")]
    assert np.array(table) == pytest.approx(Predictor(run).probabilities(target), abs=1e-4)
    assert (class_directory / "0.jpg").read_bytes() == existing_content
    assert (class_directory / "0-2.jpg").read_bytes() == (target / "0.jpg").read_bytes()
    assert len(list(tmp_path.glob("sorted/*/*"))) == 4


def test_copy_to_class_directory_escapes_path_characters_in_labels(tmp_path):
    image_path = save_image(tmp_path / "0.jpg")
    for label in ("..", "../a/b"):
        copy_to_class_directory(tmp_path / "sorted", image_path, label)
    assert len(list(tmp_path.glob("sorted/*/0.jpg"))) == 2


def test_export_writes_large_weights_to_an_external_file(tmp_path, monkeypatch):
    monkeypatch.setattr("mada.runs.export._MAX_INLINE_WEIGHT_BYTES", 0)
    assert main(["export", str(train_run(tmp_path)[0]), "--out", "m.onnx"]) == 0
    assert (tmp_path / "m.onnx.data").stat().st_size > (tmp_path / "m.onnx").stat().st_size
    images = np.zeros((1, 3, 16, 16), np.float32)
    (probabilities,) = onnxruntime.InferenceSession("m.onnx").run(None, {"images": images})
    assert probabilities.shape == (1, 3)


def test_predictor_rejects_a_missing_damaged_or_newer_model_file(tmp_path):
    with pytest.raises(RunError, match="There is no"):
        Predictor(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(RunError, match="damaged"):
        Predictor(tmp_path)
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors", {"format_version": "3"})
    with pytest.raises(RunError, match="Upgrade mada"):
        Predictor(tmp_path)


def test_write_predictions_escapes_spreadsheet_formulas(tmp_path):
    labels = ["=1+1", "@x", "-a", "-1", 'a,"b"\nc']
    write_predictions(tmp_path / "p.csv", [Prediction("/a.png", label, 0.5) for label in labels])
    assert [row["label"] for row in read_csv(tmp_path / "p.csv")] == ["'=1+1", "'@x", "'-a", "-1", 'a,"b"\nc']
