import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import (
    SHORT_RUN_OVERRIDES,
    interrupt_at_step,
    load_weights,
    make_directory_overrides,
    read_metrics,
    train_on_directories,
)
from joblib.externals.loky import get_reusable_executor

from mada.cli.main import main
from mada.cli.sweep import _Sweep
from mada.runs.directory import RunDirectory


def test_sweep_jobs_match_single_runs_and_are_not_repeated(tmp_path, image_directories, capsys):
    sweep = ["-m", "method=self_training,mada", "seed=1,2", "out=sweep"]
    train_on_directories(*image_directories, *sweep)
    last_job = tmp_path / "sweep" / "method=mada,seed=2"
    train_on_directories(*image_directories, "seed=2", "out=alone")
    assert (
        load_weights(last_job)
        == load_weights(tmp_path / "alone")
        != load_weights(tmp_path / "sweep" / "method=mada,seed=1")
    )
    assert main(["train", "--config", str(last_job / "config.yaml"), "out=again"]) == 0
    assert load_weights(last_job) == load_weights(tmp_path / "again")
    capsys.readouterr()
    train_on_directories(*image_directories, *sweep)
    assert capsys.readouterr().out.count("already finished") == 4


def test_sweep_resumes_after_interrupt_and_continues_after_failed_job(
    tmp_path, monkeypatch, image_directories, capsys
):
    sweep = ["-m", "trainer.lr=1e30,0.01", "trainer.optimizer=sgd", "out=sweep"]
    interrupt_at_step(monkeypatch, 3)
    train_on_directories(*image_directories, *sweep, expected_status=130)
    assert f"out={tmp_path / 'sweep'}\n" in capsys.readouterr().err
    train_on_directories(*image_directories, *sweep, expected_status=1)
    output = capsys.readouterr()
    assert "1 of 2 jobs finished" in output.out and "non-finite" in output.err
    assert (
        len(list(tmp_path.glob("sweep/*/metrics.json"))) == len(list(tmp_path.glob("sweep/*/error.txt"))) == 1
    )


def test_joblib_launcher_divides_threads_among_workers(tmp_path, monkeypatch, image_directories):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    command = [
        sys.executable,
        "-m",
        "mada",
        "train",
        *SHORT_RUN_OVERRIDES,
        *make_directory_overrides(*image_directories),
        "-m",
        "seed=1,2",
    ]
    subprocess.run([*command, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "out=sweep"], check=True)
    thread_count = read_metrics(tmp_path / "sweep" / "seed=2")["threads"]
    assert thread_count <= max(1, os.cpu_count() // 2)
    train_on_directories(*image_directories, "seed=2", f"trainer.threads={thread_count}", "out=alone")
    assert load_weights(tmp_path / "sweep" / "seed=2") == load_weights(tmp_path / "alone")


@pytest.mark.skipif(sys.platform != "linux", reason="finds the job through /proc")
def test_submitit_launcher_resumes_preempted_job(tmp_path, image_directories):
    overrides = [
        "trainer.steps=150",
        "trainer.eval_every=150",
        "trainer.checkpoint_every=5",
        "trainer.threads=1",
    ]
    command = [
        sys.executable,
        "-m",
        "mada",
        "train",
        *SHORT_RUN_OVERRIDES,
        *make_directory_overrides(*image_directories),
        *overrides,
        "-m",
        "out=sweep",
    ]
    with subprocess.Popen([*command, "hydra/launcher=submitit_local"]) as sweep:
        while not (tmp_path / "sweep/job/checkpoint.pt").exists():
            assert sweep.poll() is None
            time.sleep(0.01)
        (controller,) = tmp_path.glob("sweep/.hydra/.submitit/[0-9]*")
        job_pid = Path(f"/proc/{controller.name}/task/{controller.name}/children").read_text()
        os.kill(int(job_pid), signal.SIGUSR2)  # Slurm sends this signal before it preempts a job.
    assert sweep.returncode == 0
    assert "requeu" in next(controller.glob("*_log.out")).read_text().lower()
    train_on_directories(*image_directories, *overrides, "out=alone")
    assert load_weights(tmp_path / "sweep" / "job") == load_weights(tmp_path / "alone")


def test_device_validation_skips_login_node_and_rejects_shared_gpu(monkeypatch, image_directories, capsys):
    monkeypatch.setattr("mada.cli.sweep._Sweep.launch_jobs", lambda self, overrides: {"job"})
    train_on_directories(*image_directories, "-m", "trainer.device=cuda:99", "hydra/launcher=submitit_slurm")
    train_on_directories(*image_directories, "-m", "trainer.device=cuda:99", expected_status=2)
    monkeypatch.setattr("mada.api.validation.get_world_size", lambda: 2)
    train_on_directories(
        *image_directories, "trainer.device=cuda:0", "trainer.precision=fp32", expected_status=2
    )
    assert "assigns all 2 ranks to one GPU" in capsys.readouterr().err


def test_joblib_launcher_continues_after_a_killed_worker(tmp_path, monkeypatch, capsys):
    def run_job_or_exit(sweep, name):
        """Replace training, so that a worker need not import torch. ``seed=1`` is always killed."""
        RunDirectory(sweep.directory / name).prepare_for_training({}, reset=True)
        if name == "seed=1":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2)
        return True

    class KilledSweep(_Sweep):  # A local class is pickled by value, so the workers get the override.
        _try_job = run_job_or_exit

    monkeypatch.setattr("mada.cli.sweep._Sweep", KilledSweep)
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    assert main(["train", "-m", "seed=1,2,3", *launcher, "out=sweep"]) == 1
    get_reusable_executor().shutdown()
    output = capsys.readouterr()
    assert "2 of 3 jobs finished" in output.out and "job seed=1 failed" in output.err
    assert "memory" in (tmp_path / "sweep" / "seed=1" / "error.txt").read_text()
