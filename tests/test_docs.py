"""Every Python block in the docs runs, page by page, with synthetic values for its free variables."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_metrics, run_train, train_on_directories, write_class_directories
from torch import nn
from torch.utils.data import TensorDataset

from mada.api import presets
from mada.cli.main import main

REPOSITORY_ROOT = Path(__file__).parents[1]


def read_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def make_features(count, offset=0.0):
    labels = torch.arange(count) % 10
    return 3 * torch.eye(10, 16)[labels] + 0.3 * torch.randn(count, 16) + offset, labels


@pytest.fixture
def short_runs(monkeypatch):
    """Make the model presets train for 150 steps, and the default one download nothing."""

    def load_short_preset(group, name, load_preset=presets.load_preset):
        config = load_preset(group, name)
        if name == "dinov2_small":
            config["model"] |= {"backbone": "small_cnn", "pretrained": False, "image_size": 16}
        return (
            config | {"trainer": config.get("trainer", {}) | {"steps": 150}} if group == "model" else config
        )

    monkeypatch.setattr("mada.api.fit.load_preset", load_short_preset)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
        if read_code_blocks(page) and page.stem != "own-loop"
    ],
    ids=lambda page: page.name,
)
def test_python_blocks_run(tmp_path, short_runs, page):
    for name in ("labelled", "unlabelled", "more/images"):
        write_class_directories(tmp_path / name)
    if page.stem == "runs":
        train_on_directories("labelled", "unlabelled", "out=runs/first")
    (X, y), (Xt, true_labels) = make_features(60), make_features(50, 0.5)
    scope = {"X": X.numpy(), "y": y.numpy(), "Xt": Xt.numpy(), "encoder": nn.Linear(16, 12)}
    scope |= {"source_dataset": TensorDataset(X, y), "target_dataset": TensorDataset(Xt)}
    scope |= {
        "cost": torch.cdist(Xt, X),
        "source_labels": y,
        "d": np.resize([1] * 10 + [-1] * 10, 60),
        "X_new": Xt.numpy(),
    }
    for block in read_code_blocks(page):
        exec(block, scope)
        if "probabilities" in scope:
            assert np.mean(scope.pop("probabilities").argmax(1) == true_labels.numpy()) > 0.5


@pytest.mark.parametrize(("block_index", "steps"), [(0, 60), (1, 640)])
def test_custom_loop_learns_past_warmup(block_index, steps):
    target, true_labels = make_features(100, 0.5)
    encoder, head = nn.Linear(16, 500), nn.Linear(500, 10)
    index_batches = torch.cat([torch.randperm(100) for _ in range(steps // 5)]).split(20)
    scope = {"encoder": encoder, "head": head, "target": target, "shuffled_rows": index_batches}
    scope |= {
        "source_batches": [make_features(20) for _ in index_batches],
        "target_batches": [target[indices] for indices in index_batches],
    }
    scope |= {"augment": lambda inputs: inputs + 0.1 * torch.randn_like(inputs)}
    scope |= {"optimizer": torch.optim.Adam([*encoder.parameters(), *head.parameters()])}
    exec(read_code_blocks(REPOSITORY_ROOT / "docs" / "own-loop.md")[block_index], scope)
    criterion = scope["criterion"]
    assert criterion.step > criterion.guide_schedule.start and criterion.guide.is_ready == (block_index == 0)
    assert (head(encoder(target)).argmax(1) == true_labels).float().mean() > 0.95


def test_extension_example_sweeps_with_built_in_method(tmp_path, capsys):
    page, config_directory = REPOSITORY_ROOT / "docs" / "extending.md", tmp_path / "my files"
    (code,), (method, critic) = read_code_blocks(page), read_code_blocks(page, "yaml")
    sweep = {"sweeper": {"params": {"method": "entropy,other,mada"}}}
    for name, text in {
        "my_parts.py": code + "\n\nclass Other(Entropy):\n    pass\n",
        "method/entropy.yaml": method,
        "method/other.yaml": method.replace("Entropy", "Other"),
        "critic/means.yaml": critic,
        "experiment/all.yaml": f"# @package _global_\nhydra: {sweep}",
    }.items():
        (config_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (config_directory / name).write_text(text)
    run_train("-m", "--config-dir", config_directory, "experiment=all", "critic=means", "out=sweep")
    assert read_metrics(tmp_path / "sweep" / "method=mada")["steps"] == 12
    capsys.readouterr()
    assert main(["report", "sweep"]) == 0
    assert {"method=my_parts.Entropy", "method=my_parts.Other", "method=mada"} <= set(
        capsys.readouterr().out.split()
    )
    assert main(["train", "--config", "sweep/method=entropy", "out=again"]) == 2
    assert (
        main(
            ["train", "--config", "sweep/method=entropy", "--config-dir", str(config_directory), "out=again"]
        )
        == 0
    )


def test_api_page_matches_docstrings():
    script = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "api_page.py"))
    assert script["PAGE_PATH"].read_text(encoding="utf-8") == script["render_page"](), "Run `make api-docs`."
