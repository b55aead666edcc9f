"""`kvfold ask`: questions, or a chat, about documents."""

import gc
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, NamedTuple

import typer

from kvfold.cli import options
from kvfold.cli.asking import Documents, Manner, Reply, Respondent
from kvfold.cli.chat import Chat, Keyboard
from kvfold.cli.output import note, show
from kvfold.documents.conversion import Memo
from kvfold.documents.files import STANDARD_INPUT, stored_name
from kvfold.documents.folders import Filter
from kvfold.documents.kinds import kind_by_name
from kvfold.documents.sources import is_image, join_sources, read_images, read_sources
from kvfold.errors import InvalidInput
from kvfold.serving.requests import GREEDY_BELOW
from kvfold.storage.prefixes.choice import store_unless_declined
from kvfold.terminal import one_line

_TOKENS_WITH_THINKING = 4096
_LOCAL_FLAGS = "weights", "dtype", "device", "no_draft", "in_parts", "part_tokens"


def register(app: typer.Typer) -> None:
    app.command()(ask)


def ask(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="Documents, images or folders; - or a pipe is standard input."),
    ] = None,
    questions: Annotated[
        list[str] | None, typer.Option("--question", "-q", help="Repeat it for more. With none, chat.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option("--exclude", metavar="GLOB", help="Skip these in folders. Repeat it for more.")
    ] = None,
    no_ignore: Annotated[bool, typer.Option("--no-ignore", help="Also read what .gitignore files exclude.")] = False,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Print the text that the model would get, and load no model.")
    ] = False,
    in_parts: Annotated[
        bool, typer.Option("--in-parts", help="Read a text that is longer than the context in parts.")
    ] = False,
    part_tokens: Annotated[
        int | None, typer.Option("--part-tokens", min=1, help="The most tokens in a part. Implies --in-parts.")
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
    no_draft: options.NoDraft = False,
    weights: options.Weights = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Answer questions about a long text, which is read only once."""
    local_flags = options.given_flags(context, "setting_text", *options.PARTS_OF_A_SETTING, *_LOCAL_FLAGS)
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
    choice, in_parts = store_unless_declined(store, no_store), in_parts or part_tokens is not None
    memos, wanted = choice.memos() if choice else None, Filter(exclude or (), not no_ignore)
    memory = _OnlyRecalled(memos) if show_text and memos else memos

    def gather(paths: Sequence[str]) -> Documents:
        texts, images = [x for x in paths if not is_image(x)], read_images([x for x in paths if is_image(x)])
        if images and in_parts:
            raise InvalidInput("--in-parts reads only text. Leave out the images.")
        sources = read_sources(texts, encoding, note, memory, wanted, by_name=in_parts)
        return Documents(sources, images, list(map(stored_name, paths)))

    if show_text and not files:
        raise InvalidInput("--show-text needs a file, a folder, or text on standard input.")
    documents = gather(files)
    if show_text:
        for image in documents.images:
            note(f"{one_line(image.name)} is an image, which the model would get as it is.")
        show(join_sources(documents.sources) + "\n")
        return
    keyboard = None if questions else Keyboard(STANDARD_INPUT in files, memos)

    with ExitStack() as resources:
        respondent: Respondent
        if server is None:
            with _importing_quickly():
                setting = options.chosen_setting(context)

                from kvfold.cli import local

            kept = choice if files or keyboard else None
            chosen = local.ModelChoice(model, dtype, device, weights, setting, kept, not no_draft)
            parts = local.InParts(part_tokens) if in_parts else None
            respondent = local.LocalModel(chosen, manner, questions or [], parts, resources)
        else:
            from kvfold.cli import client

            key = os.environ.get("KVFOLD_API_KEY") if api_key is None else api_key
            reached = client.Server(server, key, model if options.given_flags(context, "model") else None)
            respondent = client.RemoteModel(reached, manner, may_store=not no_store)
            if choice and any(kind_by_name(source.name) for source in documents.sources):
                note(f"Keeping converted text in {one_line(choice.location)}. --no-store turns that off.")
        respondent.read(documents)
        if keyboard is not None:
            Chat(respondent, documents, gather, lambda turns: _answer(respondent, turns, manner, as_json)).run(keyboard)
        for question in questions or []:
            note(f"\n> {question}")
            _answer(respondent, [question], manner, as_json)


class _OnlyRecalled(NamedTuple):
    """To look at a text keeps nothing of it."""

    memory: Memo

    def get(self, *key: str) -> Any:
        return self.memory.get(*key)

    def put(self, value: Any, *key: str) -> None:
        pass

    def about(self, document: str) -> Memo:
        return self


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


def _answer(respondent: Respondent, turns: Sequence[str], manner: Manner, as_json: bool) -> Reply:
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

    reply = respondent.ask(turns, *((len, len) if as_json else (show_answer, show_reasoning)))
    if as_json:
        record: dict[str, Any] = {"question": turns[-1], "answer": reply.answer}
        record |= {"reasoning": reply.reasoning} if reply.reasoning or manner.thinking else {}
        record |= {} if reply.files is None else {"files": reply.files}
        record |= {"finish_reason": "length" if reply.is_cut_short else "stop", "new_tokens": reply.new_tokens}
        show(json.dumps(record | {"tokens_per_second": reply.tokens_per_second, "cache": reply.cache}))
    elif reply.files:
        show(f"\n\nSources: {', '.join(reply.files)}")
    show("\n")
    if reply.reasoning and not reply.answer:
        note("The model stopped before it had finished thinking. Raise --max-new-tokens to get its answer.")
    elif reply.is_cut_short and reply.new_tokens < manner.max_new_tokens:
        note("The answer was cut short, because the model's context is full.")
    elif reply.is_cut_short:
        note("The answer was cut short. Raise --max-new-tokens to get the rest.")
    rate = "" if reply.tokens_per_second is None else f" at {reply.tokens_per_second:.1f} tokens/s"
    note(f"[{reply.new_tokens} tokens{rate}, the first after {reply.first_token_seconds:.2f} s; {reply.cache_remark}]")
    return reply
