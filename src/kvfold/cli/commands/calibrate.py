"""`kvfold calibrate`: a copy of a model with FP8 KV scales. The flags with underscores are those of TGI's utility."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from kvfold.cli import corpus_options, options
from kvfold.cli.output import note, show
from kvfold.errors import InvalidInput

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def register(app: typer.Typer) -> None:
    app.command()(calibrate)


def calibrate(
    context: typer.Context,
    files: corpus_options.Files = None,
    model: Annotated[
        str,
        typer.Option("--model", "--model_dir", "--model-dir", envvar=options.MODEL_VARIABLE, help=options.MODEL_HELP),
    ] = options.DEFAULT_MODEL,
    output_dir: Annotated[
        str, typer.Option("--output-dir", "--output_dir", "-o", help="The model folder to write.")
    ] = "exported_model",
    server: Annotated[
        str | None, typer.Option("--for", help="tgi, vllm or sglang: choose the scheme that this server loads.")
    ] = None,
    scheme: Annotated[str, typer.Option("--scheme", help="kv_scale, separate or compressed-tensors.")] = "kv_scale",
    per_head: Annotated[
        bool, typer.Option("--per-head", help="A scale for each KV head (compressed-tensors).")
    ] = False,
    latent_ratio: Annotated[
        float | None,
        typer.Option("--latent-ratio", help="Fit latents that remove this fraction of channels, in place of scales."),
    ] = None,
    calib_size: Annotated[int, typer.Option("--calib-size", "--calib_size", min=1, help="The most samples.")] = 512,
    sample_tokens: Annotated[int, typer.Option("--sample-tokens", min=1, help="The longest sample.")] = 512,
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch_size", min=1, help="Samples at a time.")] = 1,
    field: corpus_options.Field = None,
    encoding: options.Encoding = None,
    dataset: Annotated[str | None, typer.Option("--dataset", help="A data set on the Hub, in place of files.")] = None,
    dataset_config: Annotated[str | None, typer.Option("--dataset-config", help="The data set's subset.")] = None,
    split: Annotated[str, typer.Option("--split", help="The data set's split.")] = "train",
    weights: options.Weights = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote.")] = False,
    as_json: options.Json = False,
) -> None:
    """Save a copy of a model with FP8 KV scales, or fit latents."""
    from kvfold.calibration.fp8 import calibrate as run
    from kvfold.hf.loading import quieten_transformers

    quieten_transformers()
    dtype = _SHORT_DTYPES.get(dtype, dtype)
    if latent_ratio is not None:
        from kvfold.calibration.latents import calibrate_latents
        from kvfold.documents.corpus import choose_corpus

        if server or scheme != "kv_scale" or per_head or batch_size != 1:
            raise InvalidInput("--for, --scheme, --per-head and --batch-size are for FP8 scales, not for latents.")
        corpus = choose_corpus(files or (), field, encoding, dataset, dataset_config, split, calib_size)
        with _unwinding_on_termination():
            fit = calibrate_latents(
                model,
                output_dir,
                latent_ratio,
                corpus,
                calib_size,
                sample_tokens,
                dtype,
                device,
                weights,
                overwrite,
                note,
            )
        summary = f"Wrote {fit.path}, with latent projections for {len(fit.ranks)} layers. Pass it to --latent."
        show((json.dumps(vars(fit)) if as_json else summary) + "\n")
        return
    if server in ("vllm", "sglang") and scheme == "kv_scale" and options.given_flags(context, "scheme"):
        raise InvalidInput(f"--scheme kv_scale does not suit --for {server}. Leave out one of them.")
    with _unwinding_on_termination():
        result = run(
            model,
            output_dir,
            files=files or (),
            field=field,
            encoding=encoding,
            dataset=dataset,
            dataset_config=dataset_config,
            split=split,
            calib_size=calib_size,
            sample_tokens=sample_tokens,
            batch_size=batch_size,
            scheme=scheme,
            per_head=per_head,
            server=server,
            weights=weights,
            dtype=dtype,
            device=device,
            overwrite=overwrite,
            report=note,
        )
    if as_json:
        scales = {layer: {"k": key.tolist(), "v": value.tolist()} for layer, (key, value) in result.scales.items()}
        servers = {name: found._asdict() for name, found in result.servers.items()}
        plain = {"output_dir": str(result.output_dir), "scales": scales, "servers": servers}
        show(json.dumps(vars(result) | plain) + "\n")
    else:
        show(f"Wrote {result.output_dir}, with FP8 scales ({result.scheme}) for {len(result.scales)} layers.\n")
        show("".join(f"{found.text}\n" for found in result.servers.values()))


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """So that `kill` and a closed terminal remove the unfinished folder, as Ctrl-C does."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores one
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
