"""Turns a chat's files into text.

A user can take back a file that is refused, but an agent sends a tool's result again with every turn. So what cannot be
read there becomes a note for the model, and is never a reason to refuse. A user's message that directly follows a
result counts as part of it: chat completions let no result hold a file, so agents send it there.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvfold.documents.conversion import MAX_SECONDS, converted
from kvfold.errors import InvalidInput, KVFoldError
from kvfold.text.conversation import File, Message, joined
from kvfold.text.recent import Recent

MAX_FILES = 32
_NO_IMAGES = "This model does not read images."
_CONVERTERS, _SECONDS_TO_WAIT_FOR_ONE = 2, 5

ImageFaults = Callable[[Sequence[bytes]], Sequence[str | None]]  # why each of a chat's images cannot be read, if so


class ConvertersBusy(KVFoldError):
    """Too many files are being converted. Try again later."""


class Attachments:
    def __init__(self, recent: Recent, image_faults: ImageFaults | None) -> None:
        self._recent, self._image_faults = recent, image_faults or (lambda images: [_NO_IMAGES] * len(images))
        self._converters = threading.Semaphore(_CONVERTERS)

    def read(self, messages: Sequence[Message], salt: str | None) -> list[Message]:
        """Only text and images are left."""
        files, images = _parts(messages, "file"), _parts(messages, "image")
        if refused := [fault for is_result, fault in _parts(messages, "fault") if not is_result]:
            raise InvalidInput(refused[0])
        if not all(is_result for is_result, _ in files[MAX_FILES:]):
            raise InvalidInput(f"The chat has {len(files):,} files, and the limit is {MAX_FILES}. Send fewer.")
        is_checked = any(is_result for is_result, _ in images)
        faults = iter(self._image_faults([image for _, image in images]) if is_checked else ())
        has_room = iter([True] * MAX_FILES)
        seconds: list[float] = []  # that each conversion took

        def content(part: dict[str, Any], is_result: bool) -> Any:
            if "image" in part:
                return _unread_note(fault) if (fault := next(faults, None)) and is_result else [part]
            if "fault" in part:
                return _unread_note(part["fault"])
            if "file" not in part:
                return part["text"]
            if not next(has_room, False):
                return _unread_note(f"The chat already has {MAX_FILES} files, which is the limit.")
            found = self._converted(part["file"], salt, seconds, is_result)
            return as_document(part["file"].name, found["text"]) if "text" in found else _unread_note(found["fault"])

        def read(message: Message, is_result: bool) -> Message:
            contents = [content(part, is_result) for part in message["content"]]
            return message | {"content": joined(contents, "\n" if all(isinstance(x, str) for x in contents) else "")}

        return [x if isinstance(x["content"], str) else read(x, is_result) for is_result, x in _marked(messages)]

    def _converted(self, file: File, salt: str | None, seconds: list[float], is_result: bool) -> dict[str, str]:
        """Its text, or in a result its fault. A conversation brings its files again with every turn."""
        key = f"{hashlib.sha256(file.data).hexdigest()} {file.media_type!r:.100} {file.name}"
        if (text := self._recent.get(salt, key)) is not None:
            return {"text": text}
        if is_result and (fault := self._recent.get(salt, f"unread {key}")):
            return {"fault": fault}
        if not self._converters.acquire(timeout=_SECONDS_TO_WAIT_FOR_ONE):
            raise ConvertersBusy("The server is busy converting other files. Try again shortly.")
        began, spent = time.monotonic(), sum(seconds)
        try:
            text, gaps = converted(*file, seconds_spent=spent)
        except InvalidInput as error:
            if not is_result:
                raise
            if not spent or spent + time.monotonic() - began < MAX_SECONDS:  # or else others may have taken its time
                self._recent.put(salt, f"unread {key}", str(error))
            return {"fault": str(error)}
        finally:
            self._converters.release()
            seconds.append(time.monotonic() - began)
        # No protocol has warnings, so only the model can tell the client what is missing.
        self._recent.put(salt, key, text := "\n".join([text, *(f"[{gap}]" for gap in gaps)]))
        return {"text": text}


def as_document(name: str, text: str) -> str:
    return f"--- Document: {name} ---\n{text}\n--- End of the document ---\n"


def _unread_note(fault: str) -> str:
    return f"[A file in this result could not be read. {fault}]"


def _parts(messages: Sequence[Message], kind: str) -> list[tuple[bool, Any]]:
    """Each with whether it is in a tool's result."""
    with_parts = ((is_result, x) for is_result, x in _marked(messages) if not isinstance(x["content"], str))
    return [(is_result, part[kind]) for is_result, x in with_parts for part in x["content"] if kind in part]


def _marked(messages: Sequence[Message]) -> Iterator[tuple[bool, Message]]:
    """Each with whether it is, or may carry, a tool's result."""
    before = ""
    for message in messages:
        yield message["role"] == "tool" or (before, message["role"]) == ("tool", "user"), message
        before = message["role"]
