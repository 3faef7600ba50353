from types import SimpleNamespace

import pytest
import torch

from mada.api import advice
from mada.models import DeviceConfig


def format_advice(estimate=0.5, backbone="vit_small_patch14_dinov2.lvd142m", is_frozen=True, image_count=100):
    names = range(image_count)
    return advice.format_fine_tuning_advice(
        SimpleNamespace(model=SimpleNamespace(frozen=is_frozen)),
        SimpleNamespace(has_synthetic_source=False, source=SimpleNamespace(names=names), unlabelled=names),
        SimpleNamespace(architecture=SimpleNamespace(backbone=backbone), frozen=torch.nn.Linear(100, 100)),
        {"estimated_accuracy": estimate},
        DeviceConfig.from_settings("cpu"),
    )


@pytest.mark.parametrize("options", [{"estimate": 0.9}, {"backbone": "features"}, {"is_frozen": False}])
def test_advice_is_given_only_for_an_inaccurate_frozen_default(options):
    assert "model=dinov2_finetune" in format_advice() and format_advice(**options) is None


def test_advised_duration_grows_with_the_data_and_falls_with_the_device_speed(monkeypatch):
    def get_minutes(rate, image_count):
        monkeypatch.setattr(advice, "_measure_product_rate", lambda _: rate)
        return int(format_advice(image_count=image_count).split()[-3])

    assert get_minutes(1e5, 100) == pytest.approx(2 * get_minutes(2e5, 100), abs=2)
    assert get_minutes(1e5, 100_000) > 10 * get_minutes(1e5, 100)
