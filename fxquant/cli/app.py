"""The program: it parses the options of a command, and then runs the function that has the command's name."""

import importlib
import importlib.util

import typer

from fxquant.cli.options import Bench, Build, Command, ModelCommand, Plan, Prove, Quantize, Verify
from fxquant.cli.output import Result, run
from fxquant.errors import ConfigError

_WITHOUT_TORCH = ("build", "prove")  # Each has a module of its own.
_FOR_YOLO = ("end2end", "nms", "run_code")


def _call(options: Command) -> Result:
    """Import the command's module only now, so that help is quick and a device needs no torch."""
    command = type(options).__name__.lower()
    if command not in _WITHOUT_TORCH and importlib.util.find_spec("torch") is None:
        raise ConfigError(f"'fxquant {command}' needs torch. Install fxquant with all its dependencies.")
    module = command
    if isinstance(options, ModelCommand):
        module = "yolo" if options.is_checkpoint else "commands"
        if not options.is_checkpoint and (given := [name for name in _FOR_YOLO if getattr(options, name, False)]):
            raise ConfigError(f"--{given[0].replace('_', '-')} is for an Ultralytics checkpoint. Leave it out.")
    return getattr(importlib.import_module(f"fxquant.cli.{module}"), command)(options)


app = typer.Typer(
    help="Quantize a PyTorch model, check the export, and build, prove or time it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    result_callback=lambda options: run(lambda: _call(options), options.json),
)
for each in (Quantize, Plan, Build, Prove, Verify, Bench):
    app.command()(each)


def main() -> None:
    app(prog_name="fxquant")
