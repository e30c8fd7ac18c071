"""The program: it parses the options of a command, and then runs the function that has the command's name."""

import importlib
import importlib.util

import typer

from fxquant.cli.options import Bench, Build, Command, Plan, Quantize, Verify
from fxquant.cli.output import Result, run
from fxquant.errors import ConfigError


def _call(options: Command) -> Result:
    """Import the command's module only now, so that help is quick and building needs no torch."""
    command = type(options).__name__.lower()
    if command != "build" and importlib.util.find_spec("torch") is None:
        raise ConfigError(f"'fxquant {command}' needs torch. Install fxquant with all its dependencies.")
    module = importlib.import_module("fxquant.cli.build" if command == "build" else "fxquant.cli.commands")
    return getattr(module, command)(options)


app = typer.Typer(
    help="Quantize a PyTorch model, check the export, and build or time it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    result_callback=lambda options: run(lambda: _call(options), options.json),
)
for each in (Quantize, Plan, Build, Verify, Bench):
    app.command()(each)


def main() -> None:
    app(prog_name="fxquant")
