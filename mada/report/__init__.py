"""Reads finished runs and sweeps: summaries, verdicts and HTML pages."""

from pathlib import Path

from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.formats import write_text

__all__ = ["write_report"]


def write_report(directory: str | Path, out: str | Path | None = None) -> str:
    """Write the HTML report of a run or a sweep.

    Parameters
    ----------
    directory : str or Path
        The output directory of a finished run, or of a sweep.
    out : str or Path, optional
        The output file. The default is ``report.html`` in ``directory``.

    Returns
    -------
    str
        A plain-text summary for the terminal.

    Raises
    ------
    RunError
        If the run has not finished, or ``directory`` contains no run.
    """
    from mada.report.pages import render_run_page, render_sweep_page  # Defers importing Jinja and Matplotlib.

    run_directory = RunDirectory(Path(directory).expanduser())
    if run_directory.is_run and not run_directory.is_finished:
        reason = "Continue it with resume=true first."
        if run_directory.error.is_file():
            reason = f"It failed: {run_directory.error.read_text('utf-8').strip()}"
        raise RunError(f"The run in {directory} has not finished. {reason}")
    page, summary = (
        render_run_page(run_directory) if run_directory.is_run else render_sweep_page(run_directory.path)
    )
    output_path = out or run_directory.report
    write_text(Path(output_path), page)
    return f"{summary}\nWrote {output_path}"
