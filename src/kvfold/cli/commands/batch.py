"""`kvfold batch`: a file of questions about documents."""

import json
import os
from dataclasses import replace
from typing import Annotated

import typer

from kvfold.cli import options
from kvfold.cli.output import note, show
from kvfold.errors import InvalidInput
from kvfold.terminal import one_line


def register(app: typer.Typer) -> None:
    app.command()(batch)


def batch(
    context: typer.Context,
    file: Annotated[str, typer.Argument(metavar="JOBS", help="JSON Lines or CSV, with a document and a question.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The JSON Lines or .csv file to write, or to resume.")],
    redo: Annotated[
        bool, typer.Option("--redo", help="Drop the output's answers that match no row, and keep the rest.")
    ] = False,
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
    no_draft: options.NoDraft = False,
    max_new_tokens: options.MaxNewTokens = 256,
    batch_size: Annotated[int, typer.Option("--batch-size", min=1, help="Questions that decode together.")] = 16,
    ray: Annotated[str | None, typer.Option("--ray", metavar="ADDRESS", help="A Ray cluster to run on.")] = None,
    workers: Annotated[
        int | None, typer.Option("--workers", min=1, help="On Ray.", show_default="one for each GPU, or each node")
    ] = None,
    weights: options.Weights = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Answer many questions about many documents. Run it again to resume."""
    from kvfold.batch.jobs import read_jobs
    from kvfold.batch.results import open_results
    from kvfold.batch.stamps import stamp_model
    from kvfold.storage.prefixes.choice import store_unless_declined

    if workers is not None and ray is None:
        raise InvalidInput("--workers needs --ray. Without it, one process uses all the cores.")
    model, setting = _from_anywhere(model), options.chosen_setting(context)
    setting = replace(setting, latent=setting.latent and _from_anywhere(setting.latent))
    choice = store_unless_declined(store, no_store)
    if choice and "://" not in choice.location:
        choice = choice._replace(location=os.path.abspath(os.path.expanduser(choice.location)))
    # Without --weights, a row's key is the one that earlier releases wrote.
    basis = [model, str(setting), dtype, max_new_tokens, *([weights] if weights else [])]
    jobs = read_jobs(file, encoding, basis, note, choice.memos() if choice else None)
    with open_results(output, jobs, redo, stamp_model(model, setting.latent)) as results:
        from kvfold.batch.run import run_jobs
        from kvfold.batch.worker import Recipe
        from kvfold.hf.caching.prefix_store import PrefixStore

        if resumed := len(results.outcomes):
            note(f"Resuming: {resumed:,} of {len(jobs):,} rows have their answers.")
        if results.outdated:
            note(
                f"Dropping the answers ({len(results.outdated):,}) of an earlier model, or of changed or removed rows."
            )
        if choice:
            note(f"Keeping what is read in {one_line(PrefixStore(*choice))}. --no-store turns that off.")
        recipe = Recipe(model, setting, max_new_tokens, dtype, device, choice, weights, not no_draft)
        run_jobs(jobs, results, recipe, batch_size, ray, workers, note)
    errors = [(job.row, error) for job in jobs if (error := results.outcomes[job.key].get("error"))]
    note(f"Wrote {one_line(output)}: {len(jobs) - len(errors):,} answered, {len(errors):,} failed.")
    if cut := sum(results.outcomes[job.key].get("finish_reason") == "length" for job in jobs):
        note(
            f"Some answers ({cut:,}) were cut short by --max-new-tokens or the context. Their finish_reason is length."
        )
    if errors:
        note(f"The first to fail is row {errors[0][0]:,}. {one_line(errors[0][1])}")
    if as_json:
        counts = {"rows": len(jobs), "answered": len(jobs) - len(errors), "failed": len(errors), "resumed": resumed}
        show(json.dumps(counts) + "\n")


def _from_anywhere(name: str) -> str:
    """Workers, and a resumed job, may run in another folder. A name on the Hub stays as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name
