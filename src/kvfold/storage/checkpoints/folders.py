"""Makes a model's folder appear whole, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from kvfold.errors import InvalidInput
from kvfold.storage.checkpoints.reading import CONFIG


def check_destination(target: Path, source: Path | None, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuses a `target` whose replacement would touch `source` or `inputs`, or that is not ours to replace."""
    place = Path(os.path.realpath(target))
    if source is not None:
        # A Hub snapshot links to files elsewhere.
        parts = [Path(os.path.realpath(part)) for part in (source, *source.iterdir())]
        if _is_within(place, source) or any(_is_within(part, place) for part in parts):
            raise InvalidInput(f"{target} overlaps the source model in {source}. Choose a folder outside it.")
    existing = next(path for path in (place, *place.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InvalidInput(f"{existing} is a file, not a folder. Choose another --output-dir.")
    if not os.access(existing.parent if existing == place else existing, os.W_OK):
        raise InvalidInput(f"There is no permission to make {target}. Choose another --output-dir.")
    if existing != place:
        return
    for path in (Path.cwd(), *inputs):
        if _is_within(Path(os.path.realpath(path)), place):
            raise InvalidInput(f"Replacing {target} would remove {path}. Choose a new folder, or one inside it.")
    if any(place.iterdir()):
        if not overwrite:
            raise InvalidInput(f"{target} exists and is not empty. Choose another folder, or pass --overwrite.")
        if not (place / CONFIG).is_file():
            raise InvalidInput(f"{target} is not a model's folder, so it is not overwritten. Choose another.")


def _is_within(path: Path, folder: Path) -> bool:
    """By identity, which holds where names ignore case."""
    return folder.exists() and any(part.exists() and part.samefile(folder) for part in (path, *path.parents))


@contextmanager
def new_folder(target: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside `target`, which takes its name if the block succeeds and is removed if not."""
    place, scratch = Path(os.path.realpath(target)), None
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{place.name[:100]}.partial-", dir=place.parent))
        (draft := scratch / "new").mkdir()
        yield draft
        for path in draft.rglob("*"):
            if path.is_file():
                with open(path, "r+b") as file:
                    os.fsync(file.fileno())  # a full disk may show only now
        _swap(draft, place, scratch / "old" if overwrite and place.exists() else None)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(f"Cannot write {target}: {cause}. Free some space, or choose another folder.") from error
    finally:
        # If the old folder could not be put back, this holds its only copy.
        if scratch is not None and (place.exists() or not (scratch / "old").exists()):
            shutil.rmtree(scratch, ignore_errors=True)


def _swap(draft: Path, place: Path, old: Path | None) -> None:
    try:
        if old is not None:
            place.rename(old)
        elif place.exists():
            place.rmdir()  # fails unless it is still empty
        draft.rename(place)
    except BaseException:
        if old is not None and old.exists() and not place.exists():
            old.rename(place)
        raise
