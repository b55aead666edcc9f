"""Fits the tokens that a layer kept to stand in for all that it held."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from kvfold.cache.compaction import refit
from kvfold.cache.history import History
from kvfold.cache.pools import Pools
from kvfold.cache.ragged import Mask, first
from kvfold.policies import Policy
from kvfold.policies.fit import Head, References, fit_head, fit_latents, is_better


def fit_layer(
    whole: History, kept: History, keep: Mask, references: References, policy: Policy, sinks: int, pools: Pools
) -> tuple[History, int]:
    """`kept` holds the tokens of `whole` where `keep` is True. Also returns the number of clipped values.

    The fit sees the kept keys as they are stored, so it mends their rounding too. It is judged as it is stored.
    """
    free, device = _free_tokens(kept, policy, sinks), kept.spec.geometry.device
    free &= (kept.held < whole.held)[:, None]
    if not free.any():
        return kept, 0
    before, plain = heads_of(whole), heads_of(kept)
    fit = fit_latents if kept.spec.latent else fit_head
    fitted, held_out = list(plain), {}
    for head in np.flatnonzero(free.any(1)).tolist():
        training, held_out[head] = references.of_head(head).split()
        is_free = torch.from_numpy(free[head, : kept.held[head]]).to(device)
        places = torch.from_numpy(np.flatnonzero(keep[head])).to(device)
        values = before[head].values[places].where(is_free[:, None], plain[head].values)
        found = fit(before[head], plain[head]._replace(values=values), is_free, training)
        if found.biases.isfinite().all() and found.values.isfinite().all():
            fitted[head] = found
        else:
            free[head] = False

    def stored() -> tuple[History, int]:
        chosen = [fitted[head] if free[head].any() else plain[head] for head in range(len(plain))]
        biases = pad_sequence([x.biases for x in chosen], batch_first=True)
        values = pad_sequence([x.values for x in chosen], batch_first=True)
        return refit(kept, pools, biases, values, free)

    result = stored()
    after = heads_of(result[0])
    if worse := [x for x in held_out if not is_better(after[x], plain[x], before[x], held_out[x])]:
        free[worse] = False
        del result
        return stored()
    return result


def _free_tokens(history: History, policy: Policy, sinks: int) -> Mask:
    """[heads, n]. The protected tokens, those at high precision and those with no score stay as they are."""
    positions = history.dense_positions()
    width = positions.shape[1]
    in_body = first(history.held - history.recent.lengths, width) & ~first(history.lead.lengths, width)
    is_protected = (positions < sinks) | (positions >= history.tokens - policy.recent_tokens)
    free: Mask = in_body & ~is_protected & (history.dense_attention() > 0)
    return free


def heads_of(history: History) -> list[Head]:
    """The tokens of one layer, as attention sees them."""
    keys, values = history.decode()
    parts = torch.cat([values, keys], -1) if history.spec.latent else keys, values, history.dense_biases()
    return [Head(*(x[head, :count] for x in parts)) for head, count in enumerate(history.held.tolist())]
