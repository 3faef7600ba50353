import os
import subprocess
import sys

import pytest
import torch
from helpers import (
    FINE_TUNING_OVERRIDES,
    SHORT_RUN_OVERRIDES,
    interrupt_at_step,
    make_directory_overrides,
    train_on_directories,
    write_labels,
)
from safetensors.torch import load_file

# Runs the command, and saves each rank's final state.
DRIVER_SCRIPT = """
import os, sys, torch
from mada.cli.main import main
from mada.training import run

def train_and_save_state(state, *args, train=run.train):
    train(state, *args)
    run.train = train  # The source-only baseline is trained next.
    torch.save(state.network.state_dict() | state.objective.state_dict(), f"rank{os.environ['RANK']}.pt")

run.train = train_and_save_state
sys.exit(main(sys.argv[1:]))
"""
# Without dropout and batch statistics, two ranks compute the same result as one process.
OVERRIDES = ["model.dropout=0", "model.batch_norm=frozen", "trainer.precision=fp32", "trainer.optimizer=sgd"]
OVERRIDES += ["trainer.lr=0.05", "method.warmup=0.15", "method.threshold=0", "trainer.checkpoint_every=2"]


def train_on_two_ranks(*overrides):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", "--no-python"]
    command = [*launcher, sys.executable, "-c", DRIVER_SCRIPT, "train", *SHORT_RUN_OVERRIDES, *overrides]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)


@pytest.mark.parametrize("target_path", [".", "red/0.png"])
def test_two_ranks_resume_a_single_process_run_and_match_it(
    tmp_path, monkeypatch, image_directories, target_path
):
    labels_path = write_labels("labels.csv", [(image_directories[1] / "red" / "0.png", "red")])
    overrides = [*OVERRIDES, f"data.labelled={labels_path}"]
    domains = image_directories[0], image_directories[1] / target_path
    train_on_directories(*domains, *overrides, "out=one_rank")
    interrupt_at_step(monkeypatch, 3)
    train_on_directories(*domains, *overrides, "out=two_ranks", expected_status=130)
    result = train_on_two_ranks(
        *make_directory_overrides(*domains), *overrides, "out=two_ranks", "resume=true"
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on 2 cpu ranks") == result.stdout.count("Saved in") == 1
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)
    expected, actual = (
        load_file(tmp_path / name / "model.safetensors") for name in ("one_rank", "two_ranks")
    )
    for key in expected:
        if not key.startswith(("calibration.", "summary.")):
            assert torch.allclose(expected[key], actual[key], rtol=0, atol=1e-4), key


def test_two_ranks_fine_tune_one_encoder(tmp_path, image_directories):
    overrides = [
        *make_directory_overrides(*image_directories),
        *FINE_TUNING_OVERRIDES,
        "model.backbone=test_vit",
    ]
    result = train_on_two_ranks(*overrides, "out=run")
    assert result.returncode == 0, result.stderr
    encoder = torch.load("rank1.pt")
    torch.testing.assert_close(torch.load("rank0.pt"), encoder, rtol=0, atol=0)
    saved = load_file(tmp_path / "run" / "model.safetensors")
    assert torch.equal(saved["frozen.fine_tuned.body.cls_token"], encoder["backbone.body.cls_token"])


def test_error_on_the_main_process_stops_every_rank(tmp_path, image_directories):
    (tmp_path / "notes.txt").write_text("user data")
    result = train_on_two_ranks(*make_directory_overrides(*image_directories), "out=.")
    assert result.returncode != 0 and result.stderr.count("is not a mada run") == 1
