import json
import re
import shlex
from statistics import fmean, stdev

from helpers import read_metrics, train_on_directories, write_class_directories

from mada.cli.main import main
from mada.report.sweep import read_sweep
from mada.report.verdict import describe_verdict


def test_run_page_is_self_contained_and_escapes_class_names(tmp_path, capsys):
    source = write_class_directories(tmp_path / "source", ["<script>", r"$\frac$", "猫"])
    train_on_directories(source, source, "out=run")
    assert main(["report", "run"]) == 0
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "猫" in page
    assert re.findall(r'(?:src|href)="(.{11})', page) == ["data:image/"] * (2 + page.count("<figure"))
    assert page.count("<figure") > 9
    assert page.index("Estimated accuracy") < page.index("<figure")
    assert describe_verdict(read_metrics(tmp_path / "run")).headline in capsys.readouterr().out


def test_sweep_report_ranks_without_labels_and_lists_failures(tmp_path):
    source = write_class_directories(tmp_path / "source")
    target = write_class_directories(tmp_path / "target", seed=100)
    sweep_directory = tmp_path / "it's a $weep"
    overrides = ["method=source_only", "trainer.optimizer=sgd", "trainer.lr=1e30,0.01,0.00001", "seed=1,2"]
    overrides += ["data.augment=affine_patch", "trainer.steps=30", f"out={sweep_directory}"]
    train_on_directories(source, target, "-m", *overrides, expected_status=1)
    assert main(["report", str(sweep_directory)]) == 0
    assert "non-finite" in (sweep_directory / "report.html").read_text(encoding="utf-8")

    (ranking,), failures = read_sweep(sweep_directory)
    assert len(failures) == 2
    assert [row[2] for row in ranking.rows] == ["2", "2"]
    accuracies = [
        100 * read_metrics(run)["target_balanced_accuracy"] for run in sweep_directory.glob("*lr=0.01")
    ]
    row = next(row for row in ranking.rows if row[1] == "trainer.lr=0.01")
    assert (
        row[ranking.header.index("balanced accuracy")] == f"{fmean(accuracies):.1f} ± {stdev(accuracies):.1f}"
    )
    scores = [float(row[ranking.header.index("estimated accuracy")].split()[0]) for row in ranking.rows]
    assert scores == sorted(scores, reverse=True)
    assert main([*shlex.split(ranking.commands[0])[1:], "--show"]) == 0

    # Inverting the measured accuracies must not change the ranking.
    for metrics_path in sweep_directory.glob("*/metrics.json"):
        metrics = json.loads(metrics_path.read_text())
        inverted = {key: 1 - metrics[key] for key in metrics if key.endswith("_accuracy") and "target" in key}
        metrics_path.write_text(json.dumps(metrics | inverted))
    (new_ranking,), _ = read_sweep(sweep_directory)
    assert [row[:5] for row in new_ranking.rows] == [row[:5] for row in ranking.rows]


def test_report_rejects_a_directory_without_runs(capsys):
    assert main(["report", "."]) == 2
    assert "holds no runs" in capsys.readouterr().err


def test_verdict_advises_only_settings_that_the_dataset_supports(tmp_path, image_directories):
    train_on_directories(*image_directories, "out=run")
    metrics = read_metrics(tmp_path / "run") | {"sampled_images": 0, "unknown_share": 0.5}
    for data_name, expected in [
        ("folder", {"data.test", "data.labelled", "data.unknown"}),
        ("office31", {"data.labelled", "data.unknown"}),
        ("digits", set()),
    ]:
        texts = [
            describe_verdict(metrics | {"verdict": name}, data_name) for name in ("helped", "unreliable")
        ]
        assert set(re.findall(r"data\.\w+", str(texts))) == expected
