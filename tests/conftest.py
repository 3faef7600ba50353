import gc
import os
from pathlib import Path

import pytest
import torch
from helpers import write_class_directories
from hypothesis import settings

gc.set_threshold(100_000)  # Each full collection traverses every object that torch has imported.
settings.register_profile("deterministic", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("deterministic")


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Keep each test out of the user's cache and the checkout, and seed torch."""
    monkeypatch.setenv("MADA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MADA_DATA"):
        pytest.skip("MADA_DATA is not set")
    return Path(os.environ["MADA_DATA"])


@pytest.fixture
def image_directories(tmp_path):
    return write_class_directories(tmp_path / "source"), write_class_directories(
        tmp_path / "target", seed=1000
    )
