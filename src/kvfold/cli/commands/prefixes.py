"""`kvfold store`: lists, removes, verifies and prunes the texts that were read."""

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
from kvfold.terminal import one_line

if TYPE_CHECKING:
    from kvfold.storage.prefixes.locations import Location


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="List, remove, verify or prune the texts that were read.", invoke_without_command=True)
    group.callback()(_choose)
    group.command("list")(list_prefixes)
    group.command()(remove)
    group.command()(verify)
    group.command()(prune)
    app.add_typer(group, name="store")


def _choose(context: typer.Context, store: options.Store = None) -> None:
    context.obj = store
    if context.invoked_subcommand is None:
        list_prefixes(context)


def list_prefixes(context: typer.Context, store: options.Store = None, as_json: options.Json = False) -> None:
    """Show the stored documents and prefixes, the most recently used first."""
    from kvfold.storage.prefixes import inventory
    from kvfold.tables import markdown_table

    with _opened(context, store) as location:
        files = inventory.stored_files(location)
        prefixes, documents = inventory.prefixes(location, files), inventory.documents(location, files)
    total = sum(item.nbytes for item in files)
    if as_json:
        rows = {"prefixes": [x._asdict() for x in prefixes], "documents": [x._asdict() for x in documents]}
        show(json.dumps({"location": str(location), "nbytes": total, **rows}) + "\n")
    else:
        tables = []
        if documents:
            cells = ([_time(x.used), readable_bytes(x.nbytes), one_line(x.name)] for x in documents)
            tables.append(markdown_table(["Last used", "Size", "Document"], cells, left=["Last used", "Document"]))
        if prefixes:
            header = ["Last used", "Tokens", "Size", "Setting", "Model"]
            cells = ([_time(x.used), f"{x.tokens:,}", readable_bytes(x.nbytes), x.setting, x.model] for x in prefixes)
            tables.append(markdown_table(header, cells, left=["Last used", "Setting", "Model"]))
        show("\n".join(tables))
    note(f"{one_line(location)} holds {readable_bytes(total)} in {len(files):,} files.")


def remove(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As kvfold store list shows it, or the document's path.")],
    store: options.Store = None,
) -> None:
    """Remove one document's prefixes and converted text."""
    from kvfold.storage.prefixes.removal import remove_document

    with _opened(context, store) as location:
        removal = remove_document(location, name)
    note(f"Removed {readable_bytes(removal.nbytes)} of {', '.join(map(one_line, removal.documents))}.")
    if removal.shared_tokens:
        note(f"The first {removal.shared_tokens:,} tokens of its prompt stay, because other prefixes begin with them.")


def verify(
    context: typer.Context,
    store: options.Store = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the damaged files.")] = False,
) -> None:
    """Check every file against its checksum."""
    from kvfold.storage.prefixes import inventory

    with _opened(context, store) as location:
        files = [item for item in inventory.stored_files(location) if item.name.endswith((".block", ".state"))]
        damaged = dict(inventory.damaged_files(location, files))
        show("".join(f"{cause}\n" for cause in damaged.values()))
        if remove:
            location.remove(list(damaged))
    if damaged and not remove:
        raise InvalidInput(f"{len(damaged):,} of {len(files):,} files are damaged. Remove them with --remove.")
    note(f"{len(files) - len(damaged):,} files in {one_line(location)} are sound, and {len(damaged):,} were removed.")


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
    size = readable_bytes(sum(item.nbytes for item in removed))
    note(f"Removed {size} in {len(removed):,} files from {one_line(location)}.")


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


@contextmanager
def _opened(context: typer.Context, store: str | None) -> Iterator["Location"]:
    from kvfold.storage.prefixes.locations import open_location

    location = open_location(choose_store(context.obj if store is None else store).location)
    try:
        yield location
    except OSError as error:
        cause = (error.strerror or str(error)).rstrip(".")
        raise InvalidInput(f"Cannot use the store {location}: {cause}. Check its location and your access.") from error
