"""`kvfold ask`: questions, or a chat, about documents."""

import gc
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from kvfold.cli import options
from kvfold.cli.asking import Dialogue, Manner
from kvfold.cli.chat import Keyboard
from kvfold.cli.output import note, show
from kvfold.documents.files import STANDARD_INPUT
from kvfold.errors import InvalidInput, KVFoldError
from kvfold.serving.requests import GREEDY_BELOW
from kvfold.storage.prefixes.choice import store_unless_declined

if TYPE_CHECKING:
    from kvfold.cli.client import Server
    from kvfold.cli.local import LocalModel

_TOKENS_WITH_THINKING = 4096


def register(app: typer.Typer) -> None:
    app.command()(ask)


def ask(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...", help="Text, PDF, Word, HTML or image files, or folders; - or a pipe is standard input."
        ),
    ] = None,
    questions: Annotated[
        list[str] | None, typer.Option("--question", "-q", help="Repeat it for more. With none, chat.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    server: Annotated[
        str | None, typer.Option("--server", metavar="URL", help="Ask a running kvfold serve, and load no model.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option("--api-key", help="The server's.", show_default="KVFOLD_API_KEY")
    ] = None,
    system: Annotated[str | None, typer.Option("--system", help="Instructions that come before the text.")] = None,
    thinking: Annotated[
        bool, typer.Option("--thinking/--no-thinking", help="Let the model reason first, on standard error.")
    ] = False,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: Annotated[
        float | None, typer.Option("--temperature", min=0, help="Above 0, tokens are sampled.", show_default="0")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option("--top-k", min=0, help="Sample from so many of the likeliest tokens; 0 is all.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option("--top-p", max=1, help="Sample from the likeliest tokens that add up to this.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option("--min-p", min=0, max=1, help="Drop tokens below this share of the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option("--repetition-penalty", help="Above 1, tokens that have occurred are less likely.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option("--seed", min=0, max=2**32 - 1, help="Makes sampled answers repeatable.")
    ] = None,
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
    weights: options.Weights = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Answer questions about a long text, which is read only once."""
    local_flags = options.given_flags(
        context, "setting_text", *options.PARTS_OF_A_SETTING, "weights", "dtype", "device"
    )
    if server is not None and local_flags:
        context.fail(f"{local_flags[0]} cannot be combined with --server, which runs the model its own way.")
    if server is None and api_key is not None:
        context.fail("--api-key needs --server.")
    if thinking and not options.given_flags(context, "max_new_tokens"):
        max_new_tokens = _TOKENS_WITH_THINKING
    manner = Manner(system, thinking, max_new_tokens, _sampling(context))
    files = files or ([] if sys.stdin and sys.stdin.isatty() else [STANDARD_INPUT])
    if any(not question.strip() for question in questions or []):
        raise InvalidInput("A question is empty. Give some text after -q.")
    choice = store_unless_declined(store, no_store)

    from kvfold.documents.sources import is_image, read_images, read_sources

    texts, images = [x for x in files if not is_image(x)], read_images([x for x in files if is_image(x)])
    sources = read_sources(texts, encoding, note, choice.memos() if choice and texts else None)
    keyboard = None if questions else Keyboard(stdin_is_taken=STANDARD_INPUT in files, keeps_history=not no_store)

    answerer: LocalModel | Server
    if server is None:
        with _importing_quickly():
            setting = options.chosen_setting(context)

            from kvfold.cli import local

        answerer = local.LocalModel(model, dtype, device, weights, setting, choice)
    else:
        from kvfold.cli import client

        key = os.environ.get("KVFOLD_API_KEY") if api_key is None else api_key
        answerer = client.Server(server, key, model if options.given_flags(context, "model") else None)
    new_dialogue = answerer.read(sources, images, questions or [], manner)
    if keyboard is not None:
        _chat(new_dialogue(), keyboard, manner, as_json)
    for question in questions or []:
        note(f"\n> {question}")
        _answer(new_dialogue(), question, manner, as_json)


@contextmanager
def _importing_quickly() -> Iterator[None]:
    """The libraries make many objects that stay. The garbage collector would go through them again and again."""
    if "torch" in sys.modules or not gc.isenabled():  # another program has called this command
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _sampling(context: typer.Context) -> dict[str, float]:
    """A flag that narrows the choice asks for sampling, so it is never ignored in silence."""
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"
    given = {name: value for name in names if (value := context.params[name]) is not None}
    for name, value in given.items():
        if not abs(value) < math.inf or (name in ("top_p", "repetition_penalty") and value <= 0):
            context.fail(f"--{name.replace('_', '-')} must be a finite number above 0, not {value}.")
    temperature = given.get("temperature", 1.0 if given.keys() & {"top_k", "top_p", "min_p"} else 0.0)
    return given | {"temperature": temperature if temperature >= GREEDY_BELOW else 0.0}


def _chat(dialogue: Dialogue, keyboard: Keyboard, manner: Manner, as_json: bool) -> None:
    for question in keyboard.questions():
        try:
            _answer(dialogue, question, manner, as_json)
        except (KVFoldError, KeyboardInterrupt) as error:
            if not keyboard.is_terminal:
                raise
            note(f"error: {error}" if isinstance(error, KVFoldError) else "\nStopped; that turn is forgotten.")


def _answer(dialogue: Dialogue, question: str, manner: Manner, as_json: bool) -> None:
    is_reasoning = False

    def show_reasoning(text: str) -> None:
        nonlocal is_reasoning
        note(text if is_reasoning else f"Thinking: {text}", end="")
        is_reasoning = True

    def show_answer(text: str) -> None:
        nonlocal is_reasoning
        if is_reasoning:
            note("\n")
        is_reasoning = False
        show(text)

    reply = dialogue.ask(question, *((len, len) if as_json else (show_answer, show_reasoning)))
    if as_json:
        reasoning = {"reasoning": reply.reasoning} if reply.reasoning or manner.thinking else {}
        figures = {"new_tokens": reply.new_tokens, "tokens_per_second": reply.tokens_per_second, "cache": reply.cache}
        show(json.dumps({"question": question, "answer": reply.answer, **reasoning, **figures}))
    show("\n")
    if reply.reasoning and not reply.answer:
        note("The model stopped before it had finished thinking. Raise --max-new-tokens to get its answer.")
    rate = "" if reply.tokens_per_second is None else f" at {reply.tokens_per_second:.1f} tokens/s"
    note(f"[{reply.new_tokens} tokens{rate}, the first after {reply.first_token_seconds:.2f} s; {reply.cache_remark}]")
