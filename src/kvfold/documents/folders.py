"""Which of a folder's files are read. The rules for ignoring are ripgrep's, from its own library."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import ignore
from ignore.overrides import OverrideBuilder

from kvfold.errors import InvalidInput
from kvfold.terminal import one_line

IGNORED = "ignored or excluded"
MOST_COUNTED = 100_000


class Filter(NamedTuple):
    excluded: Sequence[str] = ()  # globs, as in a .gitignore at the top of each folder
    follows_ignore_files: bool = True


def walk(folder: Path, wanted: Filter, most: int) -> list[tuple[Path, str | None]]:
    """By name: each file, and each subfolder that is skipped whole, with the reason to skip it if there is one."""
    allowed, entries, pending, count = _allowed(folder, wanted), [], [folder], 0
    try:
        kept = set(islice(allowed, 10 * most))
        if next(allowed, None):
            raise _too_many(folder, most)
        while pending:
            path = pending.pop()
            reason = None if path is folder else _reason_to_skip(path, folder, kept)
            if not reason and path.is_dir():
                pending += sorted(path.iterdir(), reverse=True)
                continue
            entries.append((path, reason))
            if (count := count + (not reason)) > most:
                raise _too_many(folder, most)
    except (OSError, ignore.IOError) as error:
        name, cause = getattr(error, "filename", None) or folder, getattr(error, "strerror", error)
        raise InvalidInput(f"Cannot read {one_line(name)}: {cause}.") from error
    except ignore.Error as error:
        raise InvalidInput(f"Cannot tell what to ignore in {one_line(folder)}: {error}.") from error
    return entries


def count_files(paths: Sequence[Path]) -> int:
    """With those in the folders among them, up to `MOST_COUNTED`."""

    def files(path: Path) -> Iterator[object]:
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        return (name for _, _, names in os.walk(path) for name in names) if is_folder else iter([path])

    return sum(1 for _ in islice((file for path in paths for file in files(path)), MOST_COUNTED))


def _allowed(folder: Path, wanted: Filter) -> Iterator[Path]:
    """Relative to the folder."""
    root, follows = folder.resolve(), wanted.follows_ignore_files
    excluded = OverrideBuilder(root)
    for glob in wanted.excluded:
        try:
            excluded.add(f"!{glob.removeprefix('./')}")
        except (ignore.Error, UnicodeError) as error:
            raise InvalidInput(f"--exclude {one_line(glob)} is not a glob, such as '*.log' or 'build/'.") from error
    # ripgrep follows .gitignore only in a repository. A copy of one has the same files to keep out.
    in_repository = any(os.path.exists(each / ".git") for each in (root, *root.parents))
    walker = ignore.WalkBuilder(root).overrides(excluded.build()).ignore(follows).git_ignore(follows)
    walker = walker.require_git(in_repository).parents(follows and in_repository)
    walker = walker.git_global(follows and in_repository).git_exclude(follows)
    for entry in walker.build():
        yield entry.path().relative_to(root)


def _reason_to_skip(path: Path, folder: Path, kept: set[Path]) -> str | None:
    if path.name.startswith((".", "~$")):  # Office hides its lock files
        return "hidden"
    if path.relative_to(folder) not in kept:
        return IGNORED
    if path.is_dir():
        return "a link to a folder" if path.is_symlink() else None
    if not path.is_file():
        return "not a regular file"
    if path.is_symlink() and (target := path.resolve()).is_relative_to(root := folder.resolve()):
        return None if target.relative_to(root) in kept else IGNORED
    return None


def _too_many(folder: Path, most: int) -> InvalidInput:
    advice = "Give a smaller folder, name the files, or use --exclude"
    return InvalidInput(f"{one_line(folder)} has more than {most:,} files. {advice}.")
