"""The handler of each subcommand. Each imports lazily, so that help and argument errors do not load torch."""

import logging
import shlex
import warnings
from argparse import Namespace
from pathlib import Path

from mada.cli.output_file import prepare_output_file, record_output_file


def handle_train(arguments: Namespace) -> int:
    """Run ``mada train``, and return the exit code."""
    from mada.cli.train import run_train

    return run_train(arguments)


def handle_predict(arguments: Namespace) -> None:
    """Run ``mada predict``."""
    prepare_output_file(arguments.out, (".csv",), arguments.overwrite, arguments.images)
    from mada.cli.predict import predict_to_csv

    predict_to_csv(arguments, arguments.out)


def handle_suggest(arguments: Namespace) -> None:
    """Run ``mada suggest``."""
    from mada.report.suggest import suggest

    output_path = arguments.out or Path("audit.csv" if arguments.audit else "ask.csv")
    paths = suggest(arguments.run, output_path, arguments.count, arguments.audit, abs(arguments.seed))
    override = shlex.quote(f"data.{'test' if arguments.audit else 'labelled'}={output_path}")
    print(
        f"Wrote {output_path}, with {len(paths):,} images. Label them in it, or on the page "
        f"{output_path.with_suffix('.html')}."
    )
    print(f"Then train again with {override}, and keep any earlier labels: 'data.labelled=[FIRST,SECOND]'.")


def handle_export(arguments: Namespace) -> None:
    """Run ``mada export``."""
    from mada.runs.directory import RunDirectory
    from mada.runs.export import export_backbone, export_onnx

    output_path, model_path = arguments.out, RunDirectory(arguments.run.expanduser()).model_file
    prepare_output_file(output_path, (".onnx", ".safetensors"), arguments.overwrite, [model_path])
    if output_path.suffix.lower() == ".safetensors":
        export_backbone(arguments.run, output_path)
    else:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About torch's internals.
            export_onnx(arguments.run, output_path)
    record_output_file(output_path)
    print(f"Wrote {output_path}")


def handle_report(arguments: Namespace) -> None:
    """Run ``mada report``."""
    from mada.report import write_report
    from mada.runs.directory import RunDirectory

    if arguments.out:
        prepare_output_file(arguments.out, (".html",), arguments.overwrite)
    summary = write_report(arguments.directory, arguments.out)
    record_output_file(arguments.out or RunDirectory(arguments.directory.expanduser()).report)
    print(summary)
