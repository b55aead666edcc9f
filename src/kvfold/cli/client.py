"""`ask` through a server's /v1/chat/completions. It imports neither PyTorch nor transformers, so it starts at once."""

import base64
import http.client
import json
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, urlsplit

from kvfold.cli.asking import Documents, Manner, Reply, Show
from kvfold.documents.sources import Image, join_sources
from kvfold.errors import InvalidInput, KVFoldError, first_line
from kvfold.terminal import Trimmed
from kvfold.text.prompts import chat_about

_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE = 10, 600
_LONGEST_LINE = 1 << 20
_TOO_LONG = b"context_length_exceeded"
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class Server:
    """It is reached directly and no redirect is followed, so the key and the text go only where the user said."""

    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = _CONNECTIONS[parts.scheme], parts.netloc
            if not parts.hostname or parts.port == 0 or "@" in parts.netloc or parts.query:
                raise ValueError(url)
        except (ValueError, KeyError) as error:
            raise InvalidInput("--server takes a plain address, such as http://localhost:8000.") from error
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InvalidInput("The API key must be printable ASCII.")
        self._path = quote(parts.path, safe="/%").rstrip("/").removesuffix("/v1") + "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.model, self.context = self._served_model(model)

    def events(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        for line in self._lines("/chat/completions", {"model": self.model, "stream": True, **body}):
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                if (event := json.loads(data)).get("error"):
                    raise KVFoldError(f"The server failed: {_message(data)}")
                yield event

    def misunderstood(self) -> KVFoldError:
        return KVFoldError(f"{self.url} does not answer as kvfold serve does. Check the address.")

    def _served_model(self, wanted: str | None) -> tuple[str, int | None]:
        """With its context. kvfold serve takes any name, so a wrong one would get another model's answer."""
        listing = b"".join(self._lines("/models"))
        try:
            names = {str(each["id"]): each.get("max_model_len") for each in json.loads(listing)["data"]}
            chosen = [*names][0] if wanted is None else wanted  # noqa: RUF015
        except (ValueError, LookupError, TypeError) as error:
            raise self.misunderstood() from error
        if chosen not in names:
            raise InvalidInput(f"The server has {', '.join(names):.200}, and not {wanted}. Leave out --model.")
        return chosen, names[chosen] if isinstance(names[chosen], int) else None

    def _lines(self, path: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
        kind, host = self._address
        # Arguments and terminals pass bytes that are not UTF-8 as lone surrogates.
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode("utf-8", "replace")
        try:
            with closing(kind(host, timeout=_SECONDS_TO_CONNECT)) as connection:
                connection.connect()
                connection.sock.settimeout(_SECONDS_OF_SILENCE)
                with suppress(BrokenPipeError, ConnectionResetError):  # it may refuse before it has read everything
                    connection.request("POST" if data else "GET", self._path + path, data, self._headers)
                with connection.getresponse() as response:
                    if response.status == http.client.UNAUTHORIZED:
                        raise InvalidInput("The server wants its API key. Give it in --api-key or KVFOLD_API_KEY.")
                    if response.status != http.client.OK:
                        cause = _message(problem := response.read(_LONGEST_LINE)) or response.reason
                        cause += " Without --server, --in-parts reads a text of any length." * (_TOO_LONG in problem)
                        raise KVFoldError(f"{self.url} refuses the request ({response.status}): {cause}")
                    while line := response.readline(_LONGEST_LINE):
                        yield line
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise KVFoldError(f"No answer from {self.url}: {cause}. Check that kvfold serve is running.") from error


class RemoteModel:
    def __init__(self, server: Server, manner: Manner, may_store: bool) -> None:
        self._server, self._manner, self._may_store = server, manner, may_store
        self._documents, self.context = Documents([], [], []), server.context

    def read(self, documents: Documents) -> None:
        """The server reads them with the next question."""
        self._documents = documents

    def ask(self, turns: Sequence[str], show: Show, show_reasoning: Show) -> Reply:
        answer, reasoning = Trimmed(show), Trimmed(show_reasoning)
        began, times, usage, ending = time.perf_counter(), list[float](), dict[str, Any](), None
        try:
            with closing(self._server.events(self._body(turns))) as events:
                for event in events:
                    usage = event.get("usage") or usage
                    for choice in event["choices"]:
                        delta, ending = choice.get("delta") or {}, ending or choice.get("finish_reason")
                        thought, text = delta.get("reasoning_content") or "", delta.get("content") or ""
                        reasoning.add(thought)
                        answer.add(text)
                        if thought or text or ending:
                            times.append(time.perf_counter())
            if not ending:
                raise KVFoldError("The server stopped before the answer's end. Ask again.")
            count, read = int(usage["completion_tokens"]), int(usage["prompt_tokens"])
            reused = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        except KVFoldError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._server.misunderstood() from error
        speed = (count - 1) / (times[-1] - times[0]) if count > 1 and times[-1] > times[0] else None
        cache, remark = {"prompt_tokens": read, "reused_tokens": reused}, f"{reused:,} of {read:,} prompt tokens reused"
        figures = times[0] - began, speed, cache, remark, read + count
        return Reply(answer.text, reasoning.text, count, ending == "length", *figures)

    def _body(self, turns: Sequence[str]) -> dict[str, Any]:
        manner, documents = self._manner, self._documents
        images = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in documents.images]
        return {
            "messages": chat_about(join_sources(documents.sources).strip(), images, turns, manner.system),
            "max_tokens": manner.max_new_tokens,
            "chat_template_kwargs": {"enable_thinking": manner.thinking},
            "stream_options": {"include_usage": True},
            **({"metadata": {"kvfold_documents": documents.paths}} if self._may_store else {"store": False}),
            **manner.sampling,
        }


def _data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def _message(body: bytes) -> str:
    try:
        return " ".join(str(json.loads(body)["error"]["message"]).split())[:600]
    except (ValueError, LookupError, TypeError):
        return ""
