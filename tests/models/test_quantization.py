import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import read_csv, train_on_directories

from mada import Predictor
from mada.cli.main import main
from mada.data.images.decode import decode_image
from mada.models.device import supports_int8
from mada.models.quantization import _Int8Linear, quantize_to_int8, round_weights
from mada.models.spec import ModelError
from mada.runs.model_file import get_image_format

pytestmark = pytest.mark.skipif(not supports_int8("cpu"), reason="needs AVX2")


def make_layer_and_inputs():
    """Return a linear layer, and 9 inputs whose scales span six orders of magnitude."""
    return torch.nn.Linear(256, 64), torch.randn(9, 256) * torch.logspace(-3, 3, 9)[:, None]


def test_int8_linear_approximates_float_at_any_scale():
    layer, inputs = make_layer_and_inputs()
    expected, actual = layer(inputs).detach(), _Int8Linear(layer)(inputs)
    assert ((actual - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


def test_int8_linear_output_is_independent_of_the_batch():
    layer, inputs = make_layer_and_inputs()
    assert torch.equal(_Int8Linear(layer)(inputs[3:4]), _Int8Linear(layer)(inputs)[3:4])


def test_int8_run_agrees_in_training_prediction_and_onnx(tmp_path, image_directories):
    overrides = ["model=dinov2_small", "model.backbone=test_vit", "model.pretrained=false"]
    overrides += ["model.image_size=32", "trainer.device=cpu", "trainer.precision=int8"]
    train_on_directories(*image_directories, *overrides, "out=run")
    rows = read_csv(tmp_path / "run" / "predictions.csv")
    predictor = Predictor("run", "cpu", cache="none")
    probabilities = predictor.probabilities(image_directories[1])
    assert probabilities.max(1) == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)

    assert main(["export", "run", "--out", "run.onnx"]) == 0
    image_format = get_image_format(dict(predictor.model.architecture))
    images = np.stack([decode_image(row["path"], image_format) for row in rows]) / np.float32(255)
    (exported,) = onnxruntime.InferenceSession("run.onnx").run(None, {"images": images})
    assert np.array_equal(exported.argmax(1), probabilities.argmax(1))
    assert np.median(np.abs(exported - probabilities).max(1)) < 0.01


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("eva02_tiny_patch14_224", {"img_size": 28, "depth": 2}),
        ("beit_base_patch16_224", {"img_size": 32, "depth": 2, "embed_dim": 48}),
        ("swinv2_tiny_window8_256", {"img_size": 32, "depths": (2,), "num_heads": (3,)}),
    ],
)
def test_int8_supports_attention_that_reads_its_weight_directly(name, arguments):
    backbone = timm.create_model(name, num_classes=0, **arguments).eval().requires_grad_(False)
    round_weights(backbone)
    images = torch.randn(2, 3, arguments["img_size"], arguments["img_size"])
    expected, actual = backbone(images), quantize_to_int8(backbone)(images)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_int8_is_rejected_for_a_backbone_without_quantizable_layers():
    with pytest.raises(ModelError, match=r"trainer\.precision=auto"):
        round_weights(timm.create_model("test_resnet"))
