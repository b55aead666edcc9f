"""Fits a model's latent projections on text, and saves them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvfold.calibration.fit import fit_projections
from kvfold.calibration.moments import measure_moments
from kvfold.documents.corpus import Corpus
from kvfold.errors import InvalidInput
from kvfold.hf.loading import load_model, load_tokenizer
from kvfold.hf.model import context_length, is_latent, text_config
from kvfold.storage.files import write_file
from kvfold.storage.projections import FILE_NAME, serialise_projections
from kvfold.text.samples import take_samples


@dataclass(frozen=True)
class LatentFit:
    path: str
    ranks: dict[int, tuple[int, int]]  # of each layer's keys and values
    source: str
    samples: int
    tokens: int


def calibrate_latents(
    name: str,
    output_dir: str,
    ratio: float,
    corpus: Corpus,
    calib_size: int,
    sample_tokens: int,
    dtype: str,
    device: str,
    weights: str | None,
    overwrite: bool,
    report: Callable[[str], object],
) -> LatentFit:
    """Adds one file to `output_dir`, and leaves the rest of that folder alone."""
    if not 0 <= ratio < 1:
        raise InvalidInput(f"--latent-ratio is the fraction of channels removed: from 0 to below 1, not {ratio}.")
    path = Path(os.path.expanduser(output_dir), FILE_NAME)
    _check_destination(path, overwrite)
    tokenizer, model = load_tokenizer(name), load_model(name, dtype, device, weights)
    if any(map(is_latent, model.modules())):
        raise InvalidInput("This model caches latents already, so there is nothing to fit. Leave out --latent-ratio.")
    length = min(sample_tokens, context_length(text_config(model)) or sample_tokens)
    samples = take_samples(tokenizer, corpus.documents, calib_size, length)
    tokens = sum(map(len, samples))
    fit_projections(measure_moments(model, [samples[0][:2]]), ratio)  # a ratio out of reach fails now, not at the end
    report(f"Fitting latents on {len(samples):,} samples, {tokens:,} tokens, from {corpus.source}.")
    projections = fit_projections(measure_moments(model, samples, progress=True), ratio)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, [memoryview(serialise_projections(projections))], replace=overwrite)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}. Choose another --output-dir.") from error
    ranks = {layer: (fitted.key_rank, fitted.value_down.shape[2]) for layer, fitted in projections.items()}
    return LatentFit(str(path), ranks, corpus.source, len(samples), tokens)


def _check_destination(path: Path, overwrite: bool) -> None:
    existing = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK) or path.is_dir():
        raise InvalidInput(f"Cannot make the file {path}. Choose an --output-dir that is a folder you can write to.")
    if os.path.lexists(path) and not overwrite:
        raise InvalidInput(f"{path} exists. Choose another folder, or pass --overwrite.")
