"""The progress bar of every long job."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TimeRemainingColumn
from rich.text import Text

from kvfold.terminal import printable


class _Description(ProgressColumn):
    """It may hold a file's name, which is neither markup nor a command to the terminal."""

    def render(self, task: Task) -> Text:
        return Text(printable(task.description))


def progress_bar(wanted: bool) -> Progress:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = _Description(), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not (wanted and console.is_terminal),
    )
