"""``mada.fit`` and ``Predictor`` in a process that has changed torch's global state."""

import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import make_blobs

import mada

LABELS = np.arange(60) % 3
SOURCE, TARGET = (make_blobs(LABELS), LABELS), make_blobs(LABELS, seed=1, noise=3)


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


HOST_CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": default_float64,
    "autocast": lambda: torch.autocast("cpu"),
    "default_device": lambda: torch.device("meta"),
    "fp32_precision": lambda: torch.backends.flags(fp32_precision="ieee"),
}


def get_host_state():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return *modes, torch.get_default_dtype(), torch.get_default_device(), torch.backends.fp32_precision


def fit_features(**options):
    return mada.fit(SOURCE, TARGET, steps=10, verbose=False, **options)


@pytest.mark.parametrize("name", HOST_CONTEXTS)
def test_fit_and_predictor_ignore_and_restore_the_host_state(name):
    expected = fit_features(out="run").probabilities(TARGET)
    with HOST_CONTEXTS[name]():
        state = get_host_state()
        for predictor in (fit_features(), mada.Predictor("run")):
            assert np.array_equal(predictor.probabilities(TARGET), expected)
        assert get_host_state() == state


def test_predictor_can_be_pickled_after_predicting():
    predictor = fit_features()
    expected = predictor.probabilities(TARGET)
    assert np.array_equal(pickle.loads(pickle.dumps(predictor)).probabilities(TARGET), expected)
