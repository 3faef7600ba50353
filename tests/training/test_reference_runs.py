"""Seeded results of whole runs: losses, predictions, confidence, novelty and the accuracy estimate.

A change that is meant to alter them runs this file with MADA_RECORD=1 and commits what it writes.
"""

import json
import os
from pathlib import Path

import pytest
from helpers import read_csv, read_metrics, run_train, save_tiny_clip, write_reference_inputs

REFERENCE_PATH = Path(__file__).with_name("reference_runs.json")
FEATURES = "data.source=source.npz data.target=target.npz"
OPEN_SET = "data.source=open_source.npz data.target=open_target.npz"
IMAGES = "data.source=source data.target=target"
SCRATCH = f"{IMAGES} model=lenet model.image_size=16 trainer.optimizer=sgd trainer.lr=0.02"
# Each case is a sequence of runs. The last one is compared.
CASES = {
    "features": [FEATURES],
    "anchor_guide": [f"{FEATURES} method.guide=anchor critic=transport"],
    "target_labels": [f"{FEATURES} data.labelled=labels.csv"],
    "target_labels_from_scratch": [f"{SCRATCH} data.labelled=image_labels.csv method.threshold=0.1"],
    "audit": [f"{FEATURES} data.test=target.npz"],
    "unknown_classes": [f"{OPEN_SET} data.unknown=true"],
    "undeclared_unknown_classes": [OPEN_SET],
    "unknown_classes_baseline": [f"{OPEN_SET} data.unknown=true method=self_training"],
    "class_names": [f"{{clip}} {IMAGES}"],
    "class_names_only": ["{clip} data.target=target data.names=[red,green,blue]"],
    "saved_run": [f"{FEATURES} method=source_only", "data.source=run0 data.target=target.npz"],
    "saved_run_shot": [
        f"{FEATURES} method=source_only",
        "data.source=run0 data.target=target.npz method=shot",
    ],
}
OVERRIDES = ["data=folder", "trainer.steps=40", "trainer.eval_every=20", "trainer.log_every=8"]
OVERRIDES += ["trainer.batch_size=16", "trainer.precision=fp32"]
METRIC_NAMES = """before_adaptation bound changed_predictions confidence domain_gap estimated_accuracy
    estimated_accuracy_interval kept_accuracy labelled name_trust source_only support target_accuracy
    target_calibration_error target_class_share_intervals target_class_shares target_h_score
    unknown_share verdict""".split()  # noqa: SIM905


def flatten_values(value, prefix):
    if not isinstance(value, dict | list):
        return {prefix: round(value, 5) if isinstance(value, float) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        name: leaf for key, item in items for name, leaf in flatten_values(item, f"{prefix}.{key}").items()
    }


def read_results(run_directory):
    metrics, rows = read_metrics(run_directory), read_csv(run_directory / "predictions.csv")
    curves = json.loads((run_directory / "history.json").read_bytes())["curves"]
    results = {
        "metrics": {name: metrics[name] for name in METRIC_NAMES if name in metrics},
        "losses": {name: [loss for _, loss in curve] for name, curve in curves.items() if "loss/" in name},
        "labels": " ".join(row["label"] for row in rows),
        "confidence": [float(row["confidence"]) for row in rows[:: len(rows) // 12]],
        "novelty": [float(row["novelty"]) for row in rows[:: len(rows) // 12]],
    }
    return {name: leaf for key, value in results.items() for name, leaf in flatten_values(value, key).items()}


@pytest.mark.parametrize("case", CASES)
def test_run_matches_reference(tmp_path, case):
    write_reference_inputs(tmp_path)
    clip_overrides = save_tiny_clip(tmp_path / "clip") if "{clip}" in CASES[case][0] else []
    for index, overrides in enumerate(CASES[case]):
        run_train(*OVERRIDES, *clip_overrides, *overrides.removeprefix("{clip}").split(), f"out=run{index}")
    results, references = read_results(tmp_path / f"run{index}"), json.loads(REFERENCE_PATH.read_bytes())
    if os.environ.get("MADA_RECORD"):
        lines = [f'"{name}": {json.dumps(values)}' for name, values in (references | {case: results}).items()]
        REFERENCE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        expected = {
            name: pytest.approx(value, rel=2e-3, abs=2e-4) if isinstance(value, float) else value
            for name, value in references[case].items()
        }
        assert {name: results.get(name) for name in expected} == expected
