"""`kvfold store`: lists, verifies and prunes the texts that were read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from kvfold.cli import options
from kvfold.cli.output import note, show
from kvfold.errors import InvalidInput
from kvfold.sizes import parse_size, readable_bytes
from kvfold.storage.prefixes.choice import choose_store

if TYPE_CHECKING:
    from kvfold.storage.prefixes.locations import Location


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="List, verify or prune the store of texts that were read.", invoke_without_command=True)
    group.callback()(_choose)
    group.command("list")(list_prefixes)
    group.command()(verify)
    group.command()(prune)
    app.add_typer(group, name="store")


def _choose(context: typer.Context, store: options.Store = None) -> None:
    context.obj = store
    if context.invoked_subcommand is None:
        list_prefixes(context)


def list_prefixes(context: typer.Context, store: options.Store = None, as_json: options.Json = False) -> None:
    """Show the stored prefixes, the most recently used first."""
    from kvfold.storage.prefixes import inventory
    from kvfold.tables import markdown_table

    with _opened(context, store) as location:
        files = inventory.stored_files(location)
        prefixes = inventory.prefixes(location, files)
    total = sum(item.nbytes for item in files)
    if as_json:
        rows = [prefix._asdict() for prefix in prefixes]
        show(json.dumps({"location": str(location), "nbytes": total, "prefixes": rows}) + "\n")
    elif prefixes:
        header = ["Last used", "Tokens", "Size", "Setting", "Model"]
        cells = (
            [
                f"{datetime.fromtimestamp(x.used):%Y-%m-%d %H:%M}",
                f"{x.tokens:,}",
                readable_bytes(x.nbytes),
                x.setting,
                x.model,
            ]
            for x in prefixes
        )
        show(markdown_table(header, cells, left=["Last used", "Setting", "Model"]))
    note(f"{location} holds {readable_bytes(total)} in {len(files):,} files.")


def verify(
    context: typer.Context,
    store: options.Store = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the damaged files.")] = False,
) -> None:
    """Check every file against its checksum."""
    from kvfold.storage.prefixes import inventory

    with _opened(context, store) as location:
        files = inventory.stored_files(location)
        damaged = dict(inventory.damaged_files(location, files))
        show("".join(f"{cause}\n" for cause in damaged.values()))
        if remove:
            location.remove(list(damaged))
    if damaged and not remove:
        raise InvalidInput(f"{len(damaged):,} of {len(files):,} files are damaged. Remove them with --remove.")
    note(f"{len(files) - len(damaged):,} files in {location} are sound, and {len(damaged):,} were removed.")


def prune(
    context: typer.Context,
    store: options.Store = None,
    max_bytes: Annotated[
        str | None,
        typer.Option("--max-bytes", help="What may stay, such as 2GB; 0 empties it.", show_default="the store's limit"),
    ] = None,
) -> None:
    """Remove the least recently used files until the rest fit."""
    limit = choose_store(store or context.obj).max_bytes if max_bytes is None else parse_size(max_bytes, "--max-bytes")
    if limit is None:
        raise InvalidInput("This store has no limit of its own. Give one with --max-bytes, or 0 to empty it.")

    from kvfold.storage.prefixes import inventory

    with _opened(context, store) as location:
        removed = inventory.prune(location, limit)
    note(f"Removed {readable_bytes(sum(item.nbytes for item in removed))} in {len(removed):,} files from {location}.")


@contextmanager
def _opened(context: typer.Context, store: str | None) -> Iterator["Location"]:
    from kvfold.storage.prefixes.locations import open_location

    location = open_location(choose_store(context.obj if store is None else store).location)
    try:
        yield location
    except OSError as error:
        cause = (error.strerror or str(error)).rstrip(".")
        raise InvalidInput(f"Cannot use the store {location}: {cause}. Check its location and your access.") from error
