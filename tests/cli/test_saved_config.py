"""``--config`` with other presets, and ``data.augment`` from ``--config-dir``."""

from unittest.mock import Mock

import pytest
import yaml
from helpers import compose_config, read_metrics, train_on_directories

from mada.api.config import resolve_config
from mada.api.errors import ConfigError
from mada.cli.compose import ConfigComposer
from mada.cli.main import main

AUGMENT = {"_target_": "torchvision.transforms.v2.RandomRotation", "degrees": 0.5}


@pytest.fixture
def config_directory(tmp_path):
    (directory := tmp_path / "mine" / "augment").mkdir(parents=True)
    for name in ("rotate", "crop"):
        (directory / f"{name}.yaml").write_text(f"_target_: {AUGMENT['_target_']}\ndegrees: 5e-1\n")
    return directory.parent


def save_config(path, section, **settings):
    values = compose_config("seed=10")
    values[section] |= settings
    path.write_text(yaml.safe_dump(values))
    return path


def test_saved_run_trains_again_with_the_advised_method(tmp_path, image_directories):
    train_on_directories(*image_directories, "out=run")
    assert main(["train", "--config", "run", "method=source_only", "out=again"]) == 0
    assert read_metrics(tmp_path / "again")["verdict"] in ("not_adapted", "unreliable")
    assert main(["train", "-m", "--config", "run", "method=source_only,mcc", "out=sweep"]) == 0


@pytest.mark.parametrize(("group", "name"), [("method", "mcc"), ("critic", "transport")])
def test_preset_replaces_the_whole_saved_section(tmp_path, group, name):
    path = save_config(tmp_path / "config.yaml", group, _target_="untrusted.Class")
    values = ConfigComposer(path).compose_dict([f"{group}={name}"])
    assert values[group] == ConfigComposer().compose_dict([f"{group}={name}"])[group] and values["seed"] == 10


@pytest.mark.parametrize("model", ["dinov2_finetune", "siglip", "lenet"])
def test_model_preset_with_a_saved_config_equals_a_new_command(tmp_path, model):
    overrides = ["data=folder", "data.source=a", "data.target=b", "seed=10", "trainer.device=cpu"]
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(compose_config(*overrides)))
    values = ConfigComposer(path).compose_dict([f"model={model}"])
    assert resolve_config(values).to_dict() == compose_config(*overrides, f"model={model}")


@pytest.mark.parametrize(
    ("name", "expected"), [("rotate", AUGMENT), ("crop", "crop"), ("missing", "missing")]
)
def test_augment_name_selects_a_file_unless_it_is_built_in(config_directory, name, expected):
    values = ConfigComposer(None, config_directory).compose_dict([f"data.augment={name}"])
    assert values["data"]["augment"] == expected


def test_sweep_resolves_each_augment_name(config_directory, monkeypatch):
    resolve_config = Mock(side_effect=[None, ConfigError("The test stops before training.")])
    monkeypatch.setattr("mada.cli.sweep.resolve_config", resolve_config)
    assert main(["train", "-m", "--config-dir", str(config_directory), "data.augment=none,rotate"]) == 2
    assert [call.args[0]["data"]["augment"] for call in resolve_config.call_args_list] == ["none", AUGMENT]


@pytest.mark.parametrize("text", ["degrees: 5", "[a, b]", "a: [", "_target_: ${missing}"])
def test_invalid_augment_file_is_named(config_directory, text):
    (config_directory / "augment" / "rotate.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"rotate\.yaml"):
        ConfigComposer(None, config_directory).compose_dict(["data.augment=rotate"])


def test_saved_augment_mapping_needs_an_equal_file_or_an_override(tmp_path, config_directory):
    path = save_config(tmp_path / "config.yaml", "data", augment=AUGMENT)
    assert ConfigComposer(path, config_directory).compose_dict([])["data"]["augment"] == AUGMENT
    save_config(path, "data", augment=AUGMENT | {"degrees": 9})
    for directory in (None, config_directory):
        with pytest.raises(ConfigError, match="add the --config-dir"):
            ConfigComposer(path, directory).compose_dict([])
    for value, expected in [("crop", "crop"), ("{_target_: a.B}", {"_target_": "a.B"})]:
        assert ConfigComposer(path).compose_dict([f"data.augment={value}"])["data"]["augment"] == expected
