import pytest
import torch

from mada.models.classifier import Classifier
from mada.models.device import DeviceConfig
from mada.models.spec import Architecture
from mada.scores.inference import create_feature_extractor

ARCHITECTURE_FIELDS = {
    "classes": ("a", "b"),
    "frozen": True,
    "trained_blocks": None,
    "patch_mean": False,
    "normalise": False,
    "projection": 0,
    "dropout": 0,
    "batch_norm": "frozen",
    "image_size": 32,
    "channels": 3,
    "crop": 1,
    "crop_mode": "center",
    "interpolation": "bilinear",
    "mean": (0.5, 0.5, 0.5),
    "std": (0.25, 0.25, 0.25),
}


@pytest.mark.parametrize(
    ("fields", "expected_key"),
    [
        ({"backbone": "lenet"}, "5b4f32861bdb62fa25916ba8c13aa673"),
        ({"backbone": "small_cnn"}, "916789568b67f733e8d0f2e3ba95f9ca"),
        ({"backbone": "features", "input_shape": (3,)}, "f0ccc514d27372275891e1088a574126"),
        ({"backbone": "resnet18"}, "e787f4cc4c5d446177ebbf48f9e5a35f"),
    ],
)
def test_feature_cache_key_matches_the_released_version(fields, expected_key):
    """A different key discards the embeddings that users have cached."""
    backbone = Classifier(Architecture(**ARCHITECTURE_FIELDS | fields)).frozen
    for parameter in backbone.parameters():
        parameter.fill_(0.5)
    extractor = create_feature_extractor(backbone, DeviceConfig(torch.device("cpu"), "fp32"))
    assert extractor.name.startswith(expected_key)
