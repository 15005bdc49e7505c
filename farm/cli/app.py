"""The Typer application: finds a command's module, and turns errors and signals into exit statuses."""

import importlib
import itertools
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from farm.cli.parameters import Db, Json
from farm.records.errors import FarmError, NoResultError
from farm.records.passwords import hidden
from farm.text.configs import continues_config
from farm.text.formatting import note

# Each module's commands. A command is the function of its name, whose docstring is its help.
_COMMANDS = {
    "tuning": ("tune", "sweep", "train"),
    "store": ("status", "best", "trials", "forget", "accept"),
    "publishing": ("export", "evidence", "report"),
    "debugging": ("run", "compare", "show", "doctor"),
    "checking": ("check",),
    "models": ("compile_",),
    "importing": ("import_", "replay", "convert"),
    "ptx": ("features", "predict", "apply"),
}


class _Command(TyperCommand):
    allow_extra_args = True  # Typer's own error would repeat them all, and one may hold a password

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            ctx.fail(f"unrecognized argument: {re.split('=|://', ctx.args[0])[0]}")
        for option in self.params:  # Typer reads `--to --force` as a folder named --force
            if option.param_type_name == "option" and str(ctx.params.get(option.name)).startswith("--"):
                ctx.fail(f"{option.opts[0]} needs a value")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)  # Typer gives KeyboardInterrupt the status 130
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # as in `farm trials | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        return status


def _farm(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print kernelfarm's version.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Find the fastest correct version of a compute kernel."""
    if version:
        from importlib import metadata

        print(f"kernelfarm {metadata.version('kernelfarm')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("name a command")
    shared = {"db": db, "as_json": as_json}  # given before the command's name, these are the command's defaults
    name = context.invoked_subcommand
    context.default_map = {name: dict.fromkeys(_COMMANDS["ptx"], shared) if name == "ptx" else shared}


def _application(first_word: str) -> typer.Typer:
    """If the first word names a command, no other command is loaded, which keeps `farm best` quick."""
    app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback(invoke_without_command=True)(_farm)
    app.add_typer(ptx := typer.Typer(), name="ptx", help="Analyse or transform a PTX file.")
    every = [(module, name) for module, names in _COMMANDS.items() for name in names]
    named = [(module, name) for module, name in every if module != "ptx" and name.rstrip("_") == first_word]
    for module, name in named or every:
        function = getattr(importlib.import_module(f"farm.cli.{module}"), name)
        (ptx if module == "ptx" else app).command(name.rstrip("_"), cls=_Command)(function)
    return app


def _with_whole_configs(words: Sequence[str]) -> list[str]:
    """A shell splits a pasted config at its spaces, as in `--config A=1 vec_ld`. This joins it again."""
    has_spec = len(words) > 1 and not any(word.startswith("-") for word in words[:2])  # so no later word is that
    joined: list[str] = []
    for word in words:
        in_config = joined[-2:-1] == ["--config"] or (bool(joined) and joined[-1].startswith("--config="))
        if in_config and not word.startswith("-") and (has_spec or continues_config(word)):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def main(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    # Typer has no option whose value may be left out, as that of `--ir [PASS]` may.
    pairs = itertools.pairwise([*_with_whole_configs(arguments), "-"])
    words = ["--ir=" if word == "--ir" and following.startswith("-") else word for word, following in pairs]
    command = typer.main.get_command(_application(words[0] if words else ""))
    try:
        return command.main(words, prog_name="farm", standalone_mode=False) or 0
    except typer.TyperException as error:
        if context := getattr(error, "ctx", None):
            note(f"{context.get_usage()}\nSee `{context.command_path} --help` for the options.")
        note(f"farm: error: {hidden(error.format_message())}")
        return 2
    except FarmError as error:
        note(f"farm: error: {hidden(str(error))}")
        return 1 if isinstance(error, NoResultError) else 2
