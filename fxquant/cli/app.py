"""The program: it parses the options of a command, and then runs the function that has the command's name."""

import importlib
import importlib.util

import typer

from fxquant.cli.options import Bench, Build, Command, ModelCommand, Plan, Prove, Quantize, Verify, refuse
from fxquant.cli.output import Result, run
from fxquant.errors import ConfigError

_WITHOUT_TORCH = ("build", "prove")  # Each has a module of its own.


def _call(options: Command) -> Result:
    """Import the command's module only now, so that help is quick and a device needs no torch."""
    command = type(options).__name__.lower()
    if command not in _WITHOUT_TORCH and importlib.util.find_spec("torch") is None:
        raise ConfigError(f"'fxquant {command}' needs torch. Install fxquant with all its dependencies.")
    module = command
    if isinstance(options, ModelCommand):
        module = "pretrained.commands" if options.is_pretrained else "yolo" if options.is_checkpoint else "commands"
        if module != "yolo":
            refuse(options, ("end2end", "nms"), "is for an Ultralytics checkpoint")
        if not options.is_pretrained:
            refuse(options, ("length", "model_class"), "is for a model of transformers")
        if module == "commands":
            refuse(options, ("run_code",), "is for an Ultralytics checkpoint or a model of transformers")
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
