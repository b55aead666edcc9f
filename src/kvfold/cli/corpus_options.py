"""The flags that say which text to measure on."""

from typing import Annotated

import typer

Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE", help="Documents, JSON Lines or CSV. With none, a built-in text is used."),
]
Field = Annotated[
    str | None,
    typer.Option("--field", "--column", help="The field or column that holds the text.", show_default="text"),
]
