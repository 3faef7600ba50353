"""Entry point of ``python -m mada``."""

from mada.cli.main import run_cli

run_cli()
