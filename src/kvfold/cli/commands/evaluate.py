"""`kvfold eval`: what each cache setting costs on the user's model and text."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvfold.cli import corpus_options, options
from kvfold.cli.output import note, show
from kvfold.documents.corpus import evaluation_corpus, read_corpus
from kvfold.errors import InvalidInput
from kvfold.evaluation.plot import plot, require_matplotlib
from kvfold.sizes import parse_size


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)


def evaluate(
    files: corpus_options.Files = None,
    model: options.Model = options.DEFAULT_MODEL,
    specs: Annotated[
        list[str] | None,
        typer.Option("--setting", "-s", help="Such as int4+kvzip:0.75. Repeatable.", show_default="a selection"),
    ] = None,
    format: Annotated[str | None, typer.Option("--format", help="With the next six flags, one more setting.")] = None,
    evict: options.Evict = None,
    compression_ratio: options.CompressionRatio = None,
    budget: options.Budget = None,
    adaptive: options.Adaptive = False,
    prune: options.Prune = None,
    latent: options.Latent = None,
    prompt_tokens: Annotated[
        int | None, typer.Option("--prompt-tokens", min=1, help="The length that is compressed.", show_default="1024")
    ] = None,
    scored_tokens: Annotated[int, typer.Option("--scored-tokens", min=1, help="Scored after each prompt.")] = 32,
    trials: Annotated[
        int, typer.Option("--trials", min=1, max=1000, help="Passages, each with a key at another depth.")
    ] = 5,
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", help="A RULER task, such as vt, or none. Repeatable.", show_default="all six"),
    ] = None,
    task_trials: Annotated[int, typer.Option("--task-trials", min=1, max=1000, help="Texts for each task.")] = 1,
    memory_limit: Annotated[
        str | None, typer.Option("--memory-limit", help="Such as 500MB: name the best setting whose peak fits.")
    ] = None,
    context_length: Annotated[
        int | None, typer.Option("--context-length", min=1, help="Estimate each cache's size at this many tokens.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the results here as JSON.")] = None,
    picture: Annotated[Path | None, typer.Option("--plot", help="Draw quality against size in this PNG file.")] = None,
    field: corpus_options.Field = None,
    encoding: options.Encoding = None,
    weights: options.Weights = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compare cache settings: size, quality, retrieval and speed."""
    limit = None if memory_limit is None else parse_size(memory_limit, "--memory-limit")
    if limit == 0:
        raise InvalidInput("No cache fits in 0 bytes. Give --memory-limit a size such as 500MB.")
    if limit is not None and context_length is None:
        raise InvalidInput("--memory-limit needs --context-length, the number of tokens that must fit.")
    _check_outputs([path for path in (output, picture) if path is not None], files or [])
    if picture is not None:
        if picture.suffix.lower() != ".png":
            raise InvalidInput(f"The plot is a PNG, so {picture} needs to end in .png.")
        require_matplotlib()
    corpus = read_corpus(files or [], field, encoding) if files or field else evaluation_corpus()

    from kvfold.setting import Setting

    named = [Setting.parse(spec) for spec in specs or []]
    flagged = Setting(format or "int8", evict, compression_ratio, budget, adaptive, prune, latent)
    if format is not None or flagged != Setting():
        named.append(flagged)

    from kvfold.evaluation import run
    from kvfold.evaluation.table import recommendation, remarks, table, task_table
    from kvfold.evaluation.tasks import SHORT_TOKENS, TASKS, make_cases
    from kvfold.evaluation.trials import make_trials
    from kvfold.hf.loading import load_model, load_tokenizer, quieten_transformers
    from kvfold.hf.model import context_length as context_of
    from kvfold.hf.model import text_config
    from kvfold.hf.weights.quantize import check_weights

    own_weights, weights = (weights, None) if weights == "auto" else (None, weights)  # the default model, as it runs
    if weights is not None:
        check_weights(weights)
    quieten_transformers()
    tokenizer, loaded = load_tokenizer(model), load_model(model, dtype, device, own_weights)
    longest = context_of(text_config(loaded))
    passages = make_trials(tokenizer, corpus.documents, trials, prompt_tokens, scored_tokens, longest)
    lengths = f"{len(passages[0].prompt):,} tokens, and {scored_tokens} more after each"
    note(f"Measuring {trials} prompts of {lengths}, from {corpus.source}.")
    names = [name for name in tasks or TASKS if name != "none"]
    cases = make_cases(tokenizer, names, task_trials, prompt_tokens or SHORT_TOKENS, longest)
    if too_long := [name for name in names if all(case.task != name for case in cases)]:
        note(f"Leaving out {', '.join(too_long)}: such short prompts have no room for that. Raise --prompt-tokens.")
    quantized = run.Quantized(weights, lambda: load_model(model, dtype, device, weights)) if weights else None
    settings = named or [Setting.parse(spec) for spec in run.DEFAULT_SETTINGS]
    result = run.evaluate(
        loaded, tokenizer, corpus.source, passages, settings, context_length, limit, cases, quantized, not named
    )

    document = json.dumps(asdict(result), indent=2) + "\n"
    show(document if as_json else table(result))
    if not as_json:
        note("\nKeys are found (+) or missed (-), from the start of the passage to its end.")
        if cases:
            note(f"\nCorrect answers and agreement, on tasks of up to {result.task_tokens:,} tokens:\n")
            note(task_table(result))
    for remark in remarks(result):
        note(remark)
    if limit is not None and not as_json:
        show(f"\n{recommendation(result, limit)}\n")
    if output is not None:
        output.write_text(document, encoding="utf-8")
    if picture is not None:
        picture.write_bytes(plot(result))
    if named and result.failed:
        raise typer.Exit(1)


def _check_outputs(paths: list[Path], inputs: list[str]) -> None:
    """Before the run, so that a mistyped name does not cost its results."""
    taken = set(map(os.path.realpath, inputs))
    for path in paths:
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InvalidInput(f"Cannot write {path}. Name a file in a folder that exists and can be written to.")
        if os.path.realpath(path) in taken:
            raise InvalidInput(f"{path} is also given as another file. Choose another name for it.")
        taken.add(os.path.realpath(path))
