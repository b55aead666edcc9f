"""`kvfold ask`: questions, or a chat, about documents."""

import json
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvfold.cli import options
from kvfold.cli.chat import Keyboard
from kvfold.cli.output import note, show
from kvfold.documents.files import STANDARD_INPUT
from kvfold.errors import InvalidInput, KVFoldError
from kvfold.sizes import readable_bytes
from kvfold.storage.prefixes.choice import store_unless_declined

if TYPE_CHECKING:
    from kvfold.reader import Conversation


def register(app: typer.Typer) -> None:
    app.command()(ask)


def ask(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...", help="Text, PDF, Word or HTML files, or folders; - or a pipe is standard input."
        ),
    ] = None,
    questions: Annotated[
        list[str] | None, typer.Option("--question", "-q", help="Repeat it for more. With none, chat.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    setting_text: options.SettingText = None,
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
    weights: options.Weights = None,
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

    from kvfold.documents.prompts import check_fit
    from kvfold.documents.sources import join_sources, read_sources

    memos = choice.memos() if choice and files else None
    sources = read_sources(files, encoding, note, memos)
    document = join_sources(sources)
    keyboard = None if questions else Keyboard(stdin_is_taken=STANDARD_INPUT in files, keeps_history=not no_store)

    setting = options.chosen_setting(context)

    from kvfold.hf.cache import Cache
    from kvfold.hf.loading import load_context_length, load_model, load_tokenizer, quieten_transformers
    from kvfold.hf.prefix_store import PrefixStore
    from kvfold.reader import Conversation, Reader

    prefixes = PrefixStore(*choice) if choice and document else None
    quieten_transformers()
    tokenizer = load_tokenizer(model)
    check_fit(tokenizer, sources, questions or [], load_context_length(model), memos)
    reader = Reader(load_model(model, dtype, device, weights), tokenizer, document, memos)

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


def _chat(conversation: "Conversation", keyboard: Keyboard, max_new_tokens: int, as_json: bool) -> None:
    for question in keyboard.questions():
        try:
            _answer(conversation, question, max_new_tokens, as_json)
        except (KVFoldError, KeyboardInterrupt) as error:
            if not keyboard.is_terminal:
                raise
            note(f"error: {error}" if isinstance(error, KVFoldError) else "\nStopped; that turn is forgotten.")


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
