"""The `kvfold` command. Heavy imports wait until a command runs, so that --help is instant."""

import io
import os
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.main import get_command

from kvfold.cli import commands
from kvfold.cli.output import note
from kvfold.errors import KVFoldError
from kvfold.terminal import one_line


def build_app() -> typer.Typer:
    """Each module of `commands` adds its own, in `register(app)`."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich would add a tenth of a second to --help
    )
    app.callback()(_root)
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            _run(sys.argv[1:] if arguments is None else arguments)
        except KVFoldError as error:
            note(f"error: {one_line(error)}")
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)
        except OSError as error:  # such as output to a full disk
            note(f"error: {one_line(error)}")
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails again
            sys.exit(1)


def _run(arguments: list[str]) -> None:
    """Goes straight to a named command: parsing the root's flags imports pydantic, which doubles the time of --help."""
    command: Any = get_command(_narrowed(build_app(), arguments[0] if arguments else ""))
    name = "kvfold"
    if arguments and arguments[0] in command.commands:
        command, name, arguments = command.commands[arguments[0]], f"kvfold {arguments[0]}", arguments[1:]
    try:
        status = command.main(arguments, prog_name=name, help_option_names=["-h", "--help"], standalone_mode=False)
    except typer.Abort:
        status = 1
    except Exception as error:
        # A usage error quotes the arguments. Its class is click's or typer's own, by typer's version.
        usage: Any = error
        if not hasattr(usage, "format_message"):
            raise
        usage.show(text := io.StringIO())
        note(text.getvalue(), end="")
        status = usage.exit_code
    sys.exit(status or 0)


def _narrowed(app: typer.Typer, name: str) -> typer.Typer:
    """To the named command, if there is one. Preparing the others' flags would delay its start."""
    named = [x for x in app.registered_commands if (x.name or getattr(x.callback, "__name__", None)) == name]
    groups = [x for x in app.registered_groups if x.name == name]
    if named or groups:
        app.registered_commands, app.registered_groups = named, groups
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("kvfold"))
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run language models over long texts, through a compressed KV cache."""


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    note(f"warning: {one_line(message)}")
