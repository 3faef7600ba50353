"""``mada train -m``: resolves and validates every job, then passes the sweep to Hydra's launcher."""

import hashlib
import re
import shlex
import shutil
import sys
import traceback
from collections.abc import Collection, Iterable
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mada.api.config import resolve_config, resolve_host_settings
from mada.api.console import log_to_console
from mada.api.errors import ConfigError, format_user_error
from mada.api.schema import RunConfig
from mada.cli.compose import ConfigComposer, initialize_hydra, parse_overrides
from mada.cli.overrides import quote_value
from mada.runs.directory import RunDirectory
from mada.runs.formats import write_text

_KILLED_MESSAGE = (
    "The worker process was killed, most likely for lack of memory. "
    "Lower trainer.batch_size or hydra.launcher.n_jobs."
)


def run_sweep(overrides: list[str], composer: ConfigComposer, show: bool, default_directory: Path) -> int:
    """Run each combination of the swept values, and return the exit code.

    Each job gets a directory named after its swept values. A repeated sweep runs only the unfinished jobs.

    Parameters
    ----------
    overrides : list of str
        The escaped overrides, of which any may have several values.
    composer : ConfigComposer
    show : bool
        Print the jobs' names, and run nothing.
    default_directory : Path
        The sweep's output directory if ``out`` is not set.
    """
    axes = get_sweep_axes(overrides, composer)
    swept_keys = tuple(key for key, values in axes.items() if len(values) > 1)
    jobs = {_format_job_name(job, swept_keys): composer.compose_dict(job) for job in product(*axes.values())}
    if show:
        print("\n".join(jobs))
        return 0
    configs = {name: resolve_config(values, defer_host_settings=True) for name, values in jobs.items()}
    directory = next(iter(configs.values())).out or default_directory
    if RunDirectory(directory).is_run:
        raise ConfigError(f"{directory} holds a single run. Choose another out= for the sweep.")
    is_remote = "submitit" in _compose_hydra_section(axes, composer).launcher._target_
    with composer.extend_import_path():
        _validate_jobs(configs.values(), is_remote)

    succeeded = _Sweep(configs, swept_keys, directory, composer).launch_jobs(overrides)
    failed = [name for name in jobs if name not in succeeded]
    report_command = shlex.join(["mada", "report", str(directory)])
    print(f"{len(jobs) - len(failed)} of {len(jobs)} jobs finished. Compare them with: {report_command}")
    for name in failed:
        print(f"mada: job {name} failed.", file=sys.stderr)
    return 1 if failed else 0


def get_sweep_axes(overrides: list[str], composer: ConfigComposer) -> dict[str, list[str]]:
    """Map each key to one override for each of its values.

    The command line takes precedence over the sweeper's parameters in an experiment's file.
    """
    axes = _expand_overrides(overrides)
    parameters = _compose_hydra_section(axes, composer).sweeper.get("params") or {}
    return _expand_overrides([f"{key}={values}" for key, values in parameters.items()]) | axes


@dataclass(frozen=True)
class _Sweep:
    """The validated jobs of a sweep, keyed by name. A launcher may pickle it to other processes."""

    configs: dict[str, RunConfig]
    swept_keys: tuple[str, ...]
    directory: Path
    composer: ConfigComposer

    @property
    def _hydra_directory(self) -> Path:
        return self.directory / ".hydra"

    @property
    def _status_directory(self) -> Path:
        """Holds one file for each started job, because launchers do not pass return values on."""
        return self._hydra_directory / "status"

    def launch_jobs(self, overrides: list[str]) -> set[str]:
        """Run every job, and return the names of those that succeeded.

        joblib stops all of its workers if one is killed, and does not report which. Each job that was running
        then resumes alone, and fails only if its worker is killed again.
        """
        shutil.rmtree(self._status_directory, ignore_errors=True)
        pending = set(self.configs)
        while pending and not self._launch_selected_jobs(overrides, pending):
            interrupted = self._list_jobs("running") & pending
            unstarted = {name for name in pending if not (self._status_directory / name).exists()}
            if unstarted == pending:
                print(f"mada: {_KILLED_MESSAGE}", file=sys.stderr)
                break
            print("mada: a worker was killed. Resuming the interrupted jobs one at a time.", file=sys.stderr)
            for name in sorted(interrupted):
                if not self._launch_selected_jobs(overrides, {name}):
                    self._report_killed_job(name)
            pending = unstarted
        return self._list_jobs("succeeded")

    def _list_jobs(self, status: str) -> set[str]:
        return {path.name for path in self._status_directory.glob("*") if path.read_text() == status}

    def _write_status(self, name: str, status: str) -> None:
        self._status_directory.mkdir(exist_ok=True)
        (self._status_directory / name).write_text(status)

    def _report_killed_job(self, name: str) -> None:
        print(f"mada: {name}: {_KILLED_MESSAGE}", file=sys.stderr)
        run_directory = RunDirectory(self.directory / name)
        if run_directory.is_run and not run_directory.is_finished:
            write_text(run_directory.error, _KILLED_MESSAGE + "\n")

    def _launch_selected_jobs(self, overrides: list[str], names: Collection[str]) -> bool:
        """Pass the sweep to the launcher, skipping the jobs not in ``names``. Return whether it completed."""
        config_name = self.composer.prepare_primary_config(overrides)
        hydra_overrides = [
            f"hydra.sweep.dir={quote_value(str(self._hydra_directory))}",
            "hydra.mode=MULTIRUN",
            "hydra.sweep.subdir=.",
            "hydra.output_subdir=null",
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
            *self.composer.search_path_overrides,
        ]

        def run_task(_: DictConfig) -> None:
            name = _format_job_name(HydraConfig.get().overrides.task, self.swept_keys)
            if name in names:
                self._write_status(name, "running")
                self._write_status(name, "succeeded" if self._try_job(name) else "failed")

        # `hydra.main` cannot be used: Python 3.14's argparse rejects the parser that it builds.
        with initialize_hydra():
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            try:
                hydra.multirun(config_name, run_task, [*hydra_overrides, *overrides])
            except BrokenExecutor:
                return False
        return True

    def _try_job(self, name: str) -> bool:
        """Run one job, and return whether it succeeded. An error is printed, and does not stop the others."""
        from mada.api.job import run_job
        from mada.training.gpus import reserve_gpu

        print(f"--- {name}", flush=True)
        try:
            config = self.configs[name].replace_settings({"out": self.directory / name, "resume": True})
            with (
                log_to_console(),  # A launcher's worker process has no handlers.
                self.composer.extend_import_path(),
                reserve_gpu(self._hydra_directory, config.trainer.device),
            ):
                run_job(resolve_host_settings(config), sweep_directory=self.directory)
        except Exception as error:
            print(f"mada: {format_user_error(error) or traceback.format_exc()}", file=sys.stderr)
            return False
        return True


def _validate_jobs(configs: Iterable[RunConfig], is_remote: bool) -> None:
    from mada.api.validation import validate_config
    from mada.training.distributed import get_world_size

    if get_world_size() > 1:
        raise ConfigError("torchrun trains one run. For a parallel sweep, use hydra/launcher=joblib instead.")
    for config in configs:
        validate_config(config, check_device=not is_remote)


def _compose_hydra_section(axes: dict[str, list[str]], composer: ConfigComposer) -> DictConfig:
    """Compose Hydra's own settings as the first job has them."""
    return composer.compose_config([values[0] for values in axes.values()], include_hydra=True).hydra


def _expand_overrides(overrides: list[str]) -> dict[str, list[str]]:
    axes = {}
    for override in parse_overrides(overrides):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axes[key] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            axes[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            raise ConfigError(
                f"{override.input_line} is not a list of values. Write KEY=A,B or KEY=range(A,B)."
            )
    return axes


def _format_job_name(overrides: Iterable[str], swept_keys: tuple[str, ...]) -> str:
    values = {
        override.get_key_element(): override.get_value_element_as_str().strip("'")
        for override in parse_overrides(overrides)
    }
    name = ",".join(f"{key}={values[key]}" for key in sorted(swept_keys)) or "job"
    sanitized = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)
    if sanitized == name and len(name) < 150:
        return name
    # The hash separates names that differ only in replaced or truncated characters.
    return f"{sanitized[-120:]}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
