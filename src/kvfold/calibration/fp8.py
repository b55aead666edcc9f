"""Measures the range of a model's keys and values, and saves the model with FP8 scales that cover it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvfold.checks import whole_number
from kvfold.documents.corpus import File, choose_corpus
from kvfold.errors import InvalidInput, UnsupportedModel
from kvfold.hf.attaching.watching import LayerTensors, observe
from kvfold.hf.loading import load_model, load_tokenizer
from kvfold.hf.model import architecture, context_length, is_latent, rope_switch, text_config
from kvfold.hf.weights.adapters import find_adapter
from kvfold.hf.weights.checkpoint import model_folder
from kvfold.models.files.sources import find_source
from kvfold.progress import progress_bar
from kvfold.storage.checkpoints.export import copy_with_scales
from kvfold.storage.checkpoints.folders import check_destination, new_folder
from kvfold.storage.checkpoints.reading import read_config, tensor_files
from kvfold.storage.checkpoints.scales import Scales
from kvfold.storage.checkpoints.schemes import COMPRESSED_TENSORS, KV_SCALE, Scheme
from kvfold.storage.checkpoints.servers import NAMES, Support, check_server, scheme_for, support
from kvfold.text.samples import batches, take_samples


@dataclass(frozen=True)
class Calibration:
    output_dir: Path
    scales: Scales  # as read_fp8_scales reads them from there
    source: str  # of the text
    samples: int
    tokens: int
    scheme: str
    servers: dict[str, Support]  # what each does with the folder


def calibrate(
    model_dir: File,
    output_dir: File = "exported_model",
    *,
    files: File | Sequence[File] = (),
    field: str | None = None,
    encoding: str | None = None,
    dataset: str | None = None,
    dataset_config: str | None = None,
    split: str = "train",
    calib_size: int = 512,
    sample_tokens: int = 512,
    batch_size: int = 1,
    scheme: str = "kv_scale",
    per_head: bool = False,
    server: str | None = None,
    weights: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
    report: Callable[[str], object] = len,
) -> Calibration:
    """Writes a copy of a model, from a folder or the Hub, with FP8 KV scales measured on text.

    The arguments are the flags of `kvfold calibrate`. `server` is `--for`: it chooses the scheme, unless `scheme` is
    other than the default. `report` is told which text is used, before the long part. With `weights`, the
    scales are measured on the quantised model; the copy always has the checkpoint's own weights.
    """
    if not isinstance(model_dir, str | os.PathLike) or not isinstance(output_dir, str | os.PathLike):
        raise InvalidInput("calibrate copies a checkpoint: give its folder or Hub name, and a folder to write.")
    name, target = os.fspath(model_dir), Path(os.path.expanduser(output_dir))
    files = [files] if isinstance(files, str | os.PathLike) else list(files)
    check_server(server)
    named = None if server and scheme == KV_SCALE else scheme
    layout = Scheme(named or COMPRESSED_TENSORS, per_head)
    for label, count in (("calib_size", calib_size), ("sample_tokens", sample_tokens), ("batch_size", batch_size)):
        whole_number(label, count, 1)
    if find_adapter(name):
        raise InvalidInput(
            f"{name} is an adapter, which has no checkpoint to copy. Merge it, and save the whole model."
        )
    if find_source(name).gguf:
        raise InvalidInput(f"{name} is a GGUF file, which has no place for FP8 scales. Use the model's safetensors.")
    check_destination(target, model_folder(name), overwrite, map(Path, files))
    corpus = choose_corpus(files, field, encoding, dataset, dataset_config, split, calib_size)

    tokenizer, model = load_tokenizer(name), load_model(name, dtype, device, weights)
    source = model_folder(name)
    if source is None or not (shards := tensor_files(source)):
        raise InvalidInput(f"Cannot find the files of {name}. Download it to a folder, and give that.")
    config = read_config(source)
    if server is not None:
        layout = scheme_for(server, named, per_head, config)
    layout.check(config, shards)
    if per_head and any(map(is_latent, model.modules())):
        raise InvalidInput("This model caches one latent for all of its heads. Leave out --per-head.")

    length = min(sample_tokens, context_length(text_config(model)) or sample_tokens)
    samples = take_samples(tokenizer, corpus.documents, calib_size, length)
    tokens = sum(map(len, samples))
    shortfall = " (all there is)" if len(samples) < calib_size else ""
    report(f"Calibrating on {len(samples):,} samples{shortfall}, {tokens:,} tokens, from {corpus.source}.")
    scales = layout.scales(largest_magnitudes(model, samples, batch_size, progress), config)
    del model  # room for a shard

    if find_source(name).gguf:
        raise InvalidInput(f"{name} is a GGUF file, which has no place for FP8 scales. Use the model's safetensors.")
    check_destination(target, source, overwrite, map(Path, files))
    with new_folder(target, overwrite) as draft:
        copy_with_scales(source, draft, layout.tensors(scales, shards), layout.config(config))
    scales = {layer: (key.float().squeeze(), value.float().squeeze()) for layer, (key, value) in scales.items()}
    servers = {each: support(each, layout, config) for each in NAMES}
    return Calibration(target, scales, corpus.source, len(samples), tokens, layout.name, servers)


def largest_magnitudes(model: Any, samples: Sequence[list[int]], batch_size: int, progress: bool = False) -> Scales:
    """Of the keys and of the values that each layer stores, each float32 [KV heads]."""
    largest: dict[int, torch.Tensor] = {}

    def see(seen: LayerTensors) -> None:
        pair = torch.stack([x.abs().amax((1, 2)).float() for x in (seen.keys, seen.values)]).cpu()
        if not pair.isfinite().all():
            raise InvalidInput(f"Layer {seen.layer} gives keys or values that are not finite. Try --dtype float32.")
        if seen.latent:  # readers disagree on which of the two is the key
            pair = pair.amax(0).expand(2, -1)
        largest[seen.layer] = torch.maximum(pair, largest.get(seen.layer, pair))

    with progress_bar(progress) as bar:
        task = bar.add_task("Measuring samples", total=len(samples))
        for ids, mask in batches(samples, batch_size, rope_switch(text_config(model))):
            observe(model, ids, mask, see)
            bar.advance(task, len(ids))
    layers = list(architecture(model).windows)
    if not largest or set(layers) - set(largest):
        raise UnsupportedModel(
            f"{type(model).__name__} does not cache keys in its attention layers. It needs no scales."
        )
    return {layer: (pair[0], pair[1]) for layer, pair in sorted(largest.items())}
