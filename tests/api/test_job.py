"""Config resolution, logging and the result of a job."""

import cProfile
import json
import logging
import pstats
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs, run_train, save_features

import mada
from mada.api import RunConfig, resolve_config, run_job, validate_config
from mada.api.config import resolve_host_settings
from mada.assessment.hyperparameters import ASSESSMENT_HYPERPARAMETERS
from mada.cli.compose import ConfigComposer

LABELS = np.arange(60) % 3
FEATURE_OVERRIDES = ["data=folder", "data.source=source.npz", "data.target=target.npz"]


@pytest.fixture(autouse=True)
def feature_files(tmp_path):
    save_features(tmp_path / "source.npz", LABELS)
    save_features(tmp_path / "target.npz", LABELS, seed=1)


def fit_features(**options):
    return mada.fit((make_blobs(LABELS), LABELS), make_blobs(LABELS, 1), steps=4, **options)


def compose_values(*overrides):
    return ConfigComposer().compose_dict([*FEATURE_OVERRIDES, *overrides])


@pytest.mark.parametrize(
    ("run", "job_count"),
    [
        (lambda: run_train(*FEATURE_OVERRIDES, "out=run"), 1),
        (lambda: fit_features(out="run"), 1),
        (lambda: run_train(*FEATURE_OVERRIDES, "-m", "seed=1,2", "out=sweep"), 2),
    ],
    ids=["train", "fit", "sweep"],
)
def test_job_resolves_and_validates_config_once(run, job_count, monkeypatch):
    """The profiler counts a call under whichever name the caller imported."""
    schema_calls = []

    def validate_schema(self, **values):
        schema_calls.append(values)
        super(RunConfig, self).__init__(**values)

    monkeypatch.setattr(RunConfig, "__init__", validate_schema)
    with cProfile.Profile() as profile:
        run()
    profiles = pstats.Stats(profile).stats
    for function in (resolve_config, resolve_host_settings, validate_config):
        code = function.__code__
        assert profiles[code.co_filename, code.co_firstlineno, code.co_name][1] == job_count
    assert len(schema_calls) == job_count


def test_resolve_config_leaves_its_argument_unchanged():
    values = compose_values()
    resolve_config(values)
    assert values == compose_values()


def test_resolve_config_keeps_numbers_as_written():
    assert repr(resolve_config(compose_values("data.shift=2")).to_saved_dict()["data"]["shift"]) == "2"


def test_deferred_host_settings_come_from_machine_that_runs_job(tmp_path, monkeypatch):
    deferred = resolve_config(compose_values(), defer_host_settings=True)
    assert (deferred.trainer.device, deferred.trainer.precision) == ("auto", "auto")
    monkeypatch.setenv("MADA_CACHE", "node_cache")
    config = resolve_host_settings(deferred)
    assert config.data.cache == tmp_path / "node_cache"
    assert config.to_dict() == resolve_config(compose_values()).to_dict()


def test_replace_settings_updates_fields_and_dict_of_copy():
    original = resolve_config(compose_values())
    config = original.replace_settings({"out": Path("/run"), "trainer.steps": 7, "method.warmup": 0.5})
    assert dict(config) == dict(RunConfig.from_dict(config.to_dict()))
    assert (config.out, config.trainer.steps, config.method["warmup"]) == (Path("/run"), 7, 0.5)
    assert original.has_auto_steps and not config.has_auto_steps


def test_schema_documents_every_field():
    assert all(field.description for field in RunConfig.model_fields.values())


def test_run_job_returns_results_without_printing_or_writing(tmp_path, capsys):
    result = run_job(resolve_config(compose_values("trainer.steps=4")))
    assert result.metrics == result.results.metrics and result.inputs.task.classes == ("0", "1", "2")
    assert capsys.readouterr().out == ""
    assert {path.name for path in tmp_path.iterdir()} <= {"source.npz", "target.npz", "cache"}


@pytest.mark.parametrize("neighbor_weight", ["auto", 0])
def test_run_saves_hyperparameters(tmp_path, neighbor_weight):
    fit_features(out="run", settings={"method.neighbour_weight": neighbor_weight})
    saved = json.loads((tmp_path / "run" / "hyperparameters.json").read_text())
    assert saved["assessment"] == json.loads(json.dumps(asdict(ASSESSMENT_HYPERPARAMETERS)))
    assert (saved["pseudo_labels"]["cluster_neighbor_weight"] == 0) == (neighbor_weight == 0)


def test_run_saves_every_hyperparameter_record(tmp_path):
    fit_features(out="run")
    saved = json.loads((tmp_path / "run" / "hyperparameters.json").read_text())
    saved_fields = [record.keys() for record in saved.values() if isinstance(record, dict)]
    for path in Path(mada.__file__).parent.glob("*/hyperparameters.py"):
        module = import_module(f"mada.{path.parent.name}.hyperparameters")
        records = [value for name, value in vars(module).items() if name.endswith("_HYPERPARAMETERS")]
        assert records and all(asdict(record).keys() in saved_fields for record in records), module


@pytest.mark.parametrize("verbose", [True, False])
def test_fit_prints_only_if_verbose_and_otherwise_logs_to_host(verbose, capsys, caplog):
    with caplog.at_level(logging.INFO):
        fit_features(verbose=verbose)
    message = "60 source and 60 target images"
    output = capsys.readouterr()
    assert output.out.count(message) == verbose
    assert verbose or (output == ("", "") and message in caplog.text)


def test_fit_restores_logger_after_error():
    logger = logging.getLogger("mada")
    expected = logger.level, logger.propagate, logger.handlers[:]
    with pytest.raises(ValueError, match="Unknown setting"):
        fit_features(settings={"lr": 1})
    assert (logger.level, logger.propagate, logger.handlers) == expected
