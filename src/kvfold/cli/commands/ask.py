"""`kvfold ask`: questions, or a chat, about text files."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from kvfold.cli import options
from kvfold.cli.output import note, show
from kvfold.documents.files import STANDARD_INPUT, read_text
from kvfold.errors import InvalidInput, KVFoldError
from kvfold.sizes import readable_bytes
from kvfold.storage.prefixes.choice import store_unless_declined

if TYPE_CHECKING:
    from kvfold.reader import Conversation


def register(app: typer.Typer) -> None:
    app.command()(ask)


def ask(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE...", help="Text files; - or a pipe is standard input.")
    ] = None,
    questions: Annotated[
        list[str] | None, typer.Option("--question", "-q", help="Repeat it for more. With none, chat.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    format: options.Format = "int8",
    evict: options.Evict = None,
    compression_ratio: options.CompressionRatio = None,
    budget: options.Budget = None,
    adaptive: options.Adaptive = False,
    prune: options.Prune = None,
    latent: options.Latent = None,
    store: options.Store = None,
    no_store: options.NoStore = False,
    max_new_tokens: options.MaxNewTokens = 256,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Answer questions about a long text, which is read only once."""
    files = files or ([] if sys.stdin and sys.stdin.isatty() else [STANDARD_INPUT])
    if any(not question.strip() for question in questions or []):
        raise InvalidInput("A question is empty. Give some text after -q.")
    choice = store_unless_declined(store, no_store)
    document = _read_document(files, encoding)
    keyboard = None if questions else _keyboard(stdin_is_taken=STANDARD_INPUT in files)

    from kvfold.setting import Setting

    setting = Setting(format, evict, compression_ratio, budget, adaptive, prune, latent)

    from kvfold.hf.cache import Cache
    from kvfold.hf.loading import load_model, load_tokenizer, quieten_transformers
    from kvfold.hf.prefix_store import PrefixStore
    from kvfold.reader import Conversation, Reader

    prefixes = PrefixStore(*choice) if choice and document else None
    quieten_transformers()
    tokenizer = load_tokenizer(model)
    reader = Reader(load_model(model, dtype, device), tokenizer, document)
    for question in questions or []:
        reader.room_after(reader.prompts.conversation([question]))

    began, cache_options = time.perf_counter(), setting.cache_options(tokenizer)
    cache = Cache(reader.model, **cache_options)
    if choice and prefixes:
        limit = "" if choice.max_bytes is None else f", up to {readable_bytes(choice.max_bytes)}"
        note(f"Keeping what is read in {prefixes}{limit}. --no-store turns that off.")
        cache = reader.read_stored(prefixes, cache_options)
    else:
        reader.read(cache)
    if document:
        seconds = time.perf_counter() - began
        note(f"Read the text in {seconds:.1f} s ({len(reader.prefix) / seconds:,.0f} tokens/s): {cache.stats()}")
    if keyboard is not None:
        _chat(Conversation(reader, cache), keyboard, max_new_tokens, as_json)
    for question in questions or []:
        note(f"\n> {question}")
        _answer(Conversation(reader, cache), question, max_new_tokens, as_json)


def _read_document(files: list[str], encoding: str | None) -> str:
    texts = [read_text(file, encoding).strip() for file in files]
    if len(texts) > 1:
        texts = [f"File: {Path(file).name}\n\n{text}" for file, text in zip(files, texts, strict=True)]
    return "\n\n".join(texts)


def _keyboard(stdin_is_taken: bool) -> TextIO:
    if not stdin_is_taken and sys.stdin:
        return sys.stdin
    try:
        return open("/dev/tty", errors="replace")
    except OSError as error:
        raise InvalidInput("There is no terminal to chat on. Ask with -q, or give the text as a file.") from error


def _chat(conversation: "Conversation", keyboard: TextIO, max_new_tokens: int, as_json: bool) -> None:
    for question in _typed_lines(keyboard):
        try:
            _answer(conversation, question, max_new_tokens, as_json)
        except (KVFoldError, KeyboardInterrupt) as error:
            if not keyboard.isatty():
                raise
            note(f"error: {error}" if isinstance(error, KVFoldError) else "\nStopped; that turn is forgotten.")


def _typed_lines(keyboard: TextIO) -> Iterator[str]:
    if keyboard.isatty():
        note("Ask a question. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        if keyboard.isatty():
            note("\n> ", end="")
        try:
            line = keyboard.readline()
        except UnicodeError as error:
            raise InvalidInput(f"A question is not valid {keyboard.encoding}. Send it as UTF-8 text.") from error
        if not line:
            return
        if line.strip():
            yield line.strip()


def _answer(conversation: "Conversation", question: str, max_new_tokens: int, as_json: bool) -> None:
    answer = conversation.ask(question, max_new_tokens, len if as_json else show)
    stats, speed = conversation.cache.stats(), answer.tokens_per_second
    if as_json:
        figures = {"new_tokens": len(answer.token_ids), "tokens_per_second": speed, "cache": asdict(stats)}
        show(json.dumps({"question": question, "answer": answer.text, **figures}))
    show("\n")
    rate = "" if speed is None else f" at {speed:.1f} tokens/s"
    note(
        f"[{len(answer.token_ids)} tokens{rate}, the first after {answer.first_token_seconds:.2f} s; "
        f"{readable_bytes(stats.nbytes)} held]"
    )
