"""The errors that kvfold raises."""

import traceback


class KVFoldError(Exception):
    """The base of every kvfold error. A call that raises one has changed nothing."""


class InvalidInput(KVFoldError, ValueError):
    """An argument or a file is wrong, or asks for something that kvfold cannot do correctly."""


class OutOfPages(KVFoldError):
    """The cache has reached its byte limit, or the machine has no more memory to give."""


class UnsupportedModel(KVFoldError):
    """The model needs something from its cache or its attention that kvfold does not provide."""


class BackendUnavailable(KVFoldError):
    """The backend that was asked for is not installed, or cannot use this device."""


class CacheFileError(KVFoldError):
    """A saved cache cannot be written or read: it is missing, truncated, altered, newer, or for another model."""


def forget_locals(error: BaseException) -> None:
    """Empties kvfold's finished frames in the traceback, which would hold a failed call's pages while it is kept."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:
        # The first is the caller's, which still runs. Python 3.11.2 lists it twice if a tracer raised the error there.
        if frame is not frames[0] and frame.f_globals.get("__name__", "").startswith("kvfold."):
            frame.clear()
            _ = frame.f_locals  # refreshes the copy that a debugger or a tracer has made


def first_line(error: BaseException) -> str:
    """What another library's error says, for use in the middle of a one-line message."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__).strip().rstrip(".")
