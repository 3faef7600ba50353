import inspect
import subprocess
import sys

import pytest
from helpers import compose_config, run_train

from mada import MadaLoss
from mada.api.builders import build_objective
from mada.api.config import resolve_config
from mada.api.presets import GROUPS, list_presets
from mada.api.schema import RunConfig
from mada.api.validation import validate_config
from mada.cli.compose import ConfigComposer
from mada.cli.overrides import escape_override
from mada.cli.sweep import get_sweep_axes
from mada.critics import AdversarialCritic, GeomlossCritic, MarginCritic, TransportCritic
from mada.runs.formats import flatten_config


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in GROUPS for name in list_presets(group)])
def test_preset_composes_and_validates(choice, monkeypatch):
    if choice.startswith("model=siglip"):  # Its weights are a large download.
        monkeypatch.setattr("mada.api.validation.resolve_preprocessing", lambda model: None)
    required = {"data=folder": ["data.source=a", "data.target=b"], "model=timm": ["model.backbone=resnet34"]}
    config = RunConfig.from_dict(compose_config(choice, "out=run", *required.get(choice, [])))
    validate_config(config)
    assert config.trainer.steps > 0


@pytest.mark.parametrize("name", list_presets("experiment"))
def test_experiment_is_sweep_of_valid_configs(name):
    axes = get_sweep_axes([f"experiment={name}"], ConfigComposer())
    assert "seed" in axes
    for index in range(max(map(len, axes.values()))):
        job = [values[index % len(values)] for values in axes.values()]
        validate_config(resolve_config(ConfigComposer().compose_dict(job)))


@pytest.mark.parametrize(
    ("choice", "cls"),
    [
        ("method=mada", MadaLoss),
        ("critic=transport", TransportCritic),
        ("critic=adversarial", AdversarialCritic),
        ("critic=geomloss", GeomlossCritic),
        ("critic=margin", MarginCritic),
    ],
)
def test_preset_matches_constructor_defaults(choice, cls):
    section = ConfigComposer().compose_dict([choice])[choice.partition("=")[0]]
    del section["_target_"]
    assert section == {name: inspect.signature(cls.__init__).parameters[name].default for name in section}


@pytest.mark.parametrize(
    ("override", "guide", "warmup"),
    [
        ("trainer.steps=1000", "model", 100),
        ("data=usps_mnist", "model", 500),
        ("data=office31", "clusters", 30),
    ],
)
def test_resolve_config_replaces_auto_by_training_mode(override, guide, warmup):
    config = compose_config("out=run", override)
    assert [key for key, value in flatten_config(config).items() if value == "auto"] == ["trainer.steps"] * (
        guide == "clusters"
    )  # It depends on the number of classes.
    assert config["method"]["guide"] == guide and len(config["method"]) - 1 <= 12
    assert (
        build_objective(
            RunConfig.from_dict(config), num_classes=2, feature_dim=2, target_size=2
        ).schedule.start
        == warmup
    )


@pytest.mark.parametrize("name", sorted(set(list_presets("ablation")) - {"none"}))
def test_ablation_changes_one_setting(name):
    changed_keys = set()
    for data in ("data=digits", "data=office31"):
        default, ablated = (
            flatten_config(compose_config(data)),
            flatten_config(compose_config(data, f"ablation={name}")),
        )
        changed_keys |= {key for key in default if default[key] != ablated[key]}
    assert len(changed_keys) == 1


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("trainer.step=3", "Did you mean trainer.steps?"),
        ("shift=2", "Did you mean data.shift?"),
        ("method=mda", "Did you mean mada?"),
        ("ablation=adversarial", "Did you mean critic=adversarial?"),
        ("ablation=source_only", "Did you mean method=source_only?"),
        ("trainer.steps=0", "trainer.steps=0: should be greater than 0"),
        ("trainer.lr=nan", "finite"),
        ("trainer.batch_size=many", "valid integer"),
        ("trainer.device=gpu", "auto, cpu, cuda"),
        ("trainer.device=cuda:99", "There is no device"),
        ("method.beta=-1", "greater than or equal to 0, or should be 'auto' or 'per_batch'"),
        ("method.relaxation=perclass", "'per_class'"),
        ("critic=adversarial critic.family=tv", "'bounded'"),
        ("+method.gamma=1", "Unknown setting method.gamma"),
        ("+trainer.epochs=1", "Unknown setting trainer.epochs"),
        ("method._target_=subprocess.Popen", "not a subclass"),
        ("data.shift=-1", "data.shift=-1"),
        ("data.target=photos", "add data=folder"),
        ("data=folder", "needs data.source"),
        ("model=timm model.backbone=resnet19", "timm.list_models()"),
        ("model=timm model.backbone=resnet18.best", "resnet18.a1_in1k"),
        ("model=timm", "model.backbone"),
        ("seed=1,2", "Add -m"),
        ("seed", "KEY=VALUE"),
        ("seed=(1", "Cannot read"),
        ("resume=true", "Add out="),
        ("-m seed=1,2 trainer.lr=0.1,-1", "trainer.lr=-1"),
    ],
)
def test_train_rejects_invalid_override_in_one_line_without_writing(
    tmp_path, capsys, overrides, expected_message
):
    run_train(*overrides.split(), expected_status=2)
    error = capsys.readouterr().err
    assert expected_message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "2024_01",
        "007",
        "1e3",
        "true",
        "my photos, été (2) [a]",
        "[x]",
        "it's #1 & ~=",
        "${seed}",
        "a\\b",
        '"q"',
    ],
)
def test_escape_override_preserves_paths(tmp_path, name):
    (tmp_path / name).mkdir()
    data = compose_config("data=folder", f"data.source={name}", f"data.target={tmp_path / name}")["data"]
    assert data["source"] == data["target"] == str(tmp_path / name)


def test_escape_override_splits_lists_of_paths_and_classes(tmp_path):
    (tmp_path / "a, b").mkdir()
    data = compose_config("data=folder", "data.source=[a, b,007,'c,d']", "data.classes=[01,back pack]")[
        "data"
    ]
    assert data["source"] == [str(tmp_path / name) for name in ("a, b", "007", "c,d")]
    assert data["classes"] == ["01", "back pack"]
    assert escape_override("data.target=a, b,c", sweep=True) == "data.target='a, b','c'"


def test_folder_preset_defaults_to_frozen_backbone():
    assert compose_config("data=folder")["model"]["frozen"]
    assert compose_config("data=folder", "model=small_cnn")["model"]["backbone"] == "small_cnn"


def test_train_rejects_unknown_key_before_importing_torch():
    code = (
        "import sys; from mada.cli.main import main; main(['train', 'sed=1']); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("flags", [[], ["-m", "seed=1,2"]], ids=["run", "sweep"])
def test_train_rejects_invalid_value_before_importing_torch(flags):
    code = "import sys; from mada.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code, "train", *flags, "trainer.steps=0"], capture_output=True, text=True
    )
    assert result.stdout.split() == ["2", "False"] and "trainer.steps=0" in result.stderr
