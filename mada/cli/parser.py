"""The argument parser of the ``mada`` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mada.api.presets import GROUPS, list_presets
from mada.cli.commands import handle_export, handle_predict, handle_report, handle_suggest, handle_train

_EXAMPLES = """examples:
  mada train
  mada train data=usps_mnist data.shift=2 seed=1 out=runs/shifted
  mada train data=folder data.source=labelled/ data.target=unlabelled/
  mada train -m method=source_only,mada seed=1,2,3
"""


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line. The result's ``handler`` is the function that runs the subcommand."""
    parser = _build_parser()
    arguments, remaining = parser.parse_known_args(argv)
    if remaining:  # argparse does not collect the overrides that follow an option.
        if arguments.command != "train" or any(argument.startswith("-") for argument in remaining):
            parser.error(f"unrecognized arguments: {' '.join(remaining)}")
        arguments.overrides += remaining
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mada", description="Unsupervised domain adaptation under label shift.")
    commands = parser.add_subparsers(dest="command", required=True)

    groups = "".join(f"  {group}={'|'.join(list_presets(group))}\n" for group in GROUPS)
    train = commands.add_parser(
        "train",
        help="train a model, or run a sweep",
        epilog=f"choices:\n{groups}\n{_EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    train.add_argument("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B,...")
    train.add_argument("--config", type=Path, metavar="FILE", help="start from an earlier run's config.yaml")
    train.add_argument(
        "--config-dir",
        type=Path,
        metavar="DIR",
        help="add your own methods, critics, augmentations and experiments",
    )
    train.add_argument("--show", action="store_true", help="print every setting and stop")
    train.set_defaults(handler=handle_train)

    predict = commands.add_parser("predict", help="label images with a finished run")
    predict.add_argument("run", type=Path)
    predict.add_argument("images", nargs="+", help="directories, patterns, tables or images")
    predict.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    predict.add_argument("--device", default="auto")
    predict.add_argument(
        "--shares",
        choices=["balanced", "target"],
        default="balanced",
        help="expect equal classes (default), or the shares that the run estimated for its target",
    )
    predict.add_argument("--probabilities", action="store_true", help="add a column for each class")
    predict.add_argument(
        "--sort-into", type=Path, metavar="DIR", help="also copy the images into class directories"
    )
    predict.set_defaults(handler=handle_predict)

    suggest = commands.add_parser("suggest", help="choose target images to label, and write a page for that")
    suggest.add_argument("run", type=Path)
    suggest.add_argument("--count", type=int, default=20, metavar="N", help="default: 20")
    suggest.add_argument("--out", type=Path, metavar="FILE.csv", help="default: ask.csv, or audit.csv")
    suggest.add_argument("--audit", action="store_true", help="draw a random sample, to give as data.test")
    suggest.add_argument("--seed", type=int, default=0, help="the seed of that sample")
    suggest.set_defaults(handler=handle_suggest)

    export = commands.add_parser("export", help="write a finished run as ONNX, or its backbone for timm")
    export.add_argument("run", type=Path)
    export.add_argument("--out", type=Path, required=True, metavar="FILE.onnx|FILE.safetensors")
    export.set_defaults(handler=handle_export)

    report = commands.add_parser("report", help="summarise a run or a sweep, and write an HTML page")
    report.add_argument("directory", type=Path, metavar="RUN_OR_SWEEP")
    report.add_argument(
        "--out", type=Path, metavar="FILE.html", help="default: report.html in that directory"
    )
    report.set_defaults(handler=handle_report)
    for command in (predict, export, report):
        command.add_argument(
            "--overwrite",
            action="store_true",
            help="replace --out even if it is not an unchanged earlier output",
        )
    return parser
