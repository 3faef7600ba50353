"""Seeded losses, which a change that is not meant to alter the algorithm must leave alone.

When a change is meant to, run this file with MADA_RECORD=1 and commit what it writes.
"""

import json
import os
from pathlib import Path

import pytest
from helpers import run_train

REFERENCE_PATH = Path(__file__).with_name("reference_losses.json")
CASES = [
    "method=mada method.threshold=0.1",
    "critic=transport method.guide=clusters method.centre=true method.threshold=0.1"
    " trainer.frozen_start=true",
    "critic=adversarial model.frozen=true method.threshold=0.1",
    "method=self_training method.threshold=0.1",
    *(f"method={name}" for name in ("dann", "cdan", "iwdan", "asa", "jumbot", "mcc")),
]
OVERRIDES = ["trainer.steps=20", "trainer.eval_every=20", "trainer.log_every=4", "trainer.batch_size=16"]
OVERRIDES += ["trainer.precision=fp32", "trainer.optimizer=sgd", "trainer.lr=0.02", "model.image_size=16"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.split()[0])
def test_losses_match_reference(tmp_path, case):
    run_train(*OVERRIDES, *case.split(), "out=run")
    curves = json.loads((tmp_path / "run" / "history.json").read_bytes())["curves"]
    losses = [value for name, curve in sorted(curves.items()) if "loss/" in name for _, value in curve]
    references = json.loads(REFERENCE_PATH.read_bytes())
    if os.environ.get("MADA_RECORD"):
        lines = [f"{json.dumps(key)}: {values}" for key, values in (references | {case: losses}).items()]
        REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        assert losses == pytest.approx(references[case], rel=5e-3, abs=1e-4)
