"""After any failure, a run loses at most one checkpoint interval, and its message names the fix."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    SHORT_RUN_OVERRIDES,
    interrupt_at_step,
    load_weights,
    make_directory_overrides,
    run_cli_and_exit,
    run_train,
    save_image,
    train_on_directories,
)

from mada.cli.main import main

RESUME_OVERRIDES = ["trainer.checkpoint_every=2", "resume=true"]
PROCESS_OVERRIDES = ["trainer.steps=60", "trainer.eval_every=60", "trainer.threads=1", *RESUME_OVERRIDES]
PROCESS_TIMEOUT_SECONDS = 60
KILL_COUNT = 8


@pytest.fixture
def start_process(tmp_path, image_directories):
    """Return a function that starts `mada train` in a process forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mada.api.job", "mada.cli.train", "torch._dynamo", "pytest"])
    command = [
        "train",
        *SHORT_RUN_OVERRIDES,
        *make_directory_overrides(*image_directories),
        *PROCESS_OVERRIDES,
    ]
    command.append(f"data.cache={tmp_path / 'cache'}")

    def start_process(output_directory, *overrides, max_file_size=None):
        arguments = [*command, *overrides, f"out={output_directory}"]
        process = context.Process(target=run_cli_and_exit, args=(arguments, max_file_size))
        process.start()
        return process

    return start_process


def wait_for_exit(process):
    process.join(PROCESS_TIMEOUT_SECONDS)
    return process.exitcode


def test_run_killed_at_random_times_equals_an_uninterrupted_run(tmp_path, start_process):
    process, expected_run = start_process("uninterrupted"), tmp_path / "uninterrupted"
    start_time = time.perf_counter()
    assert wait_for_exit(process) == 0
    duration, rng = time.perf_counter() - start_time, random.Random(0)
    kill_count = attempt = 0
    while kill_count < KILL_COUNT:
        attempt += 1
        run, exit_code = tmp_path / f"run{attempt}", None
        while exit_code != 0:
            process = start_process(run.name)
            process.join(
                rng.uniform(0, 0.5 * duration) if kill_count < KILL_COUNT else PROCESS_TIMEOUT_SECONDS
            )
            process.kill()
            exit_code = wait_for_exit(process)
            assert exit_code in (0, -signal.SIGKILL), Path("stderr.txt").read_text()
            kill_count += exit_code != 0
        assert load_weights(run) == load_weights(expected_run)
        for name in ("history.json", "predictions.csv"):
            assert (run / name).read_text() == (expected_run / name).read_text()
        assert not list(run.glob(".*.tmp"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_prints_the_resume_command(tmp_path, start_process, signal_number):
    process = start_process("run")
    while not (tmp_path / "run" / "checkpoint.pt").exists():
        assert process.is_alive()
        time.sleep(0.002)
    os.kill(process.pid, signal_number)
    assert wait_for_exit(process) == 128 + signal_number
    assert f"resume=true out={tmp_path / 'run'}" in Path("stderr.txt").read_text()
    assert wait_for_exit(start_process("run")) == 0


@pytest.mark.parametrize(("max_file_size", "file_name"), [(2000, ".npy"), (200_000, "checkpoint.pt")])
def test_full_disk_names_the_file_and_keeps_the_checkpoint(
    tmp_path, monkeypatch, image_directories, start_process, max_file_size, file_name
):
    if file_name == "checkpoint.pt":
        interrupt_at_step(monkeypatch, 3)
        train_on_directories(*image_directories, *PROCESS_OVERRIDES, "out=run", expected_status=130)
    assert wait_for_exit(start_process("run", max_file_size=max_file_size)) == 2
    stderr = Path("stderr.txt").read_text()
    assert f"{file_name}: cannot write it" in stderr and "Traceback" not in stderr
    assert not list(tmp_path.rglob("*.tmp"))
    if file_name == "checkpoint.pt":
        assert torch.load("run/checkpoint.pt")["step"] == 2
    assert wait_for_exit(start_process("run")) == 0


def test_full_disk_in_tensorboard_prints_one_line(image_directories, start_process):
    train_on_directories(*image_directories, *PROCESS_OVERRIDES, "out=earlier")  # Fills the cache.
    assert wait_for_exit(start_process("run", "trainer.checkpoint_every=100", max_file_size=12_000)) == 2
    (line,) = (line for line in Path("stderr.txt").read_text().splitlines() if not line.startswith("Note:"))
    assert line.startswith("mada: Cannot write")


def test_resume_uses_the_previous_checkpoint_if_the_latest_is_truncated(
    tmp_path, monkeypatch, image_directories, capsys
):
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=uninterrupted")
    for name, pattern, expected_status, expected_message in [
        ("latest", "checkpoint.pt", 0, "from step 2"),
        ("both", "*.pt", 2, "overwrite=true"),
    ]:
        interrupt_at_step(monkeypatch, 5)
        train_on_directories(*image_directories, *RESUME_OVERRIDES, f"out={name}", expected_status=130)
        for path in (tmp_path / name).glob(pattern):
            os.truncate(path, 5000)
        train_on_directories(
            *image_directories, *RESUME_OVERRIDES, f"out={name}", expected_status=expected_status
        )
        assert expected_message in capsys.readouterr().err
    assert load_weights(tmp_path / "latest") == load_weights(tmp_path / "uninterrupted")
    assert [path.name for path in tmp_path.glob("latest/*.pt")] == ["checkpoint.pt"]


def test_resume_rebuilds_a_truncated_cache_and_rejects_changed_images(
    tmp_path, monkeypatch, image_directories, capsys
):
    for name in ("truncated", "changed"):
        interrupt_at_step(monkeypatch, 3)
        train_on_directories(*image_directories, *RESUME_OVERRIDES, f"out={name}", expected_status=130)
    for shard in tmp_path.glob("cache/images/*.npy"):
        os.truncate(shard, 300)
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=truncated")
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=uninterrupted")
    assert load_weights(tmp_path / "truncated") == load_weights(tmp_path / "uninterrupted")
    save_image(image_directories[1] / "red" / "new.png")
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=changed", expected_status=2)
    assert "images have changed" in capsys.readouterr().err


def test_failed_download_suggests_a_local_weights_file(monkeypatch, capsys):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", raise_connection_error)
    run_train("model=resnet18", "model.image_size=16", expected_status=2)
    assert "no route). Without a network, give a local file as model.weights=FILE" in capsys.readouterr().err


def test_untrusted_run_directory_executes_no_code(tmp_path, monkeypatch, image_directories, capsys):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    interrupt_at_step(monkeypatch, 3)
    train_on_directories(*image_directories, "trainer.checkpoint_every=2", "out=run", expected_status=130)
    torch.save(Payload(), "run/checkpoint.pt")
    train_on_directories(*image_directories, "out=run", "resume=true", expected_status=2)
    assert "is damaged" in capsys.readouterr().err

    config_path = tmp_path / "run" / "config.yaml"
    config = yaml.safe_load(config_path.read_text())
    (tmp_path / "run" / "payload.py").write_text("import os; os.mkdir('executed')")
    monkeypatch.syspath_prepend(tmp_path / "run")
    callback = {"callbacks": {"a": {"_target_": "os.mkdir", "_args_": ["executed"]}}}
    for text, expected_message in [
        (yaml.dump(config | {"method": {"_target_": "payload.Loss"}}), "If you trust it"),
        (yaml.dump(config | {"hydra": callback}), "has a hydra section"),
        ("# @package hydra\n" + yaml.dump(config | callback), "Unknown setting callbacks"),
        ("seed: !!python/object/apply:os.mkdir [executed]", "is damaged"),
        (yaml.dump(config | {"seed": "${oc.env:HOME}"}), "seed=${oc.env:HOME}"),
    ]:
        config_path.write_text(text)
        assert main(["train", "-m", "--config", "run", "out=sweep"]) == 2
        assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


def test_resume_detects_a_corrupt_checkpoint_and_accepts_copied_images(
    tmp_path, monkeypatch, image_directories, capsys
):
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=uninterrupted")
    interrupt_at_step(monkeypatch, 5)
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=run", expected_status=130)
    with (tmp_path / "run" / "checkpoint.pt").open("r+b") as file:
        file.seek(500_000)
        file.write(bytes(1000))
    shutil.copytree(image_directories[0].rename(tmp_path / "moved"), image_directories[0])
    train_on_directories(*image_directories, *RESUME_OVERRIDES, "out=run")
    assert "from step 2" in capsys.readouterr().err
    assert load_weights(tmp_path / "run") == load_weights(tmp_path / "uninterrupted")


def test_overwrite_keeps_the_old_run_until_the_new_one_finishes(tmp_path, monkeypatch, image_directories):
    def read_run_files():
        return {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir() if path.is_file()}

    train_on_directories(*image_directories, "out=run", f"data.test={image_directories[1]}")
    original_files = read_run_files()
    overrides = ["seed=1", "trainer.checkpoint_every=2", "overwrite=true"]
    train_on_directories(*image_directories, *overrides, "out=new")
    overrides.append("out=run")
    train_on_directories(
        *image_directories, *overrides, "trainer.lr=1e30", "trainer.optimizer=sgd", expected_status=2
    )
    interrupt_at_step(monkeypatch, 5)
    train_on_directories(*image_directories, *overrides, expected_status=130)
    assert read_run_files() == original_files
    interrupt_at_step(monkeypatch, 3)  # The run resumes at step 4, so this stops the source-only baseline.
    train_on_directories(*image_directories, *overrides, "resume=true", expected_status=130)
    assert read_run_files() == original_files
    assert torch.load("run/.replacement/.source_only/checkpoint.pt")["step"] == 2
    train_on_directories(*image_directories, *overrides, "resume=true")
    assert load_weights(tmp_path / "run") == load_weights(tmp_path / "new")
    assert {path.name for path in Path("run").iterdir()} == {path.name for path in Path("new").iterdir()}
