"""Gives one head's kept tokens the biases and values with which they answer queries as all of its tokens did.

Both fits are ridge regressions towards what the tokens were, so a token that no query attends to stays as it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_RIDGE = 0.3  # times the mean diagonal of the normal equations
_LATENT_RIDGE = 1.0  # all of a layer's heads share a latent, so each has fewer reference queries
_LATENT_DAMPING = 0.25
_ITERATIONS = 4
_LARGEST_BIAS = 3.0
_HELD_OUT = 8  # one query in so many judges the fit, and has no part in it
_BLOCK_LOGITS = 1 << 20
_LEAST_EXPONENT = -30.0  # subnormal weights would be slow


class Queries(NamedTuple):
    """Queries of one KV head, like those that will come."""

    vectors: Tensor  # [count, width] float32, times the softmax scale
    outside: Tensor  # [count]: the log-sum-exp of each query's logits on all that is not in the cache
    softcap: float

    def split(self) -> tuple["Queries", "Queries"]:
        """Those to fit, and those held out."""
        is_out = torch.arange(len(self.vectors), device=self.vectors.device) % _HELD_OUT == 0
        rest, held_out = (Queries(self.vectors[x], self.outside[x], self.softcap) for x in (~is_out, is_out))
        return rest, held_out


class References(NamedTuple):
    """The `Queries` of a layer's heads, in 8 bits. A rounded query is as good an example as the one it came from."""

    codes: Tensor  # [heads, count, width] int8
    units: Tensor  # [heads, count, 1]
    outside: Tensor
    softcap: float
    bonuses: Tensor | None = None  # [heads, held tokens]: what such queries add to the scores, for this fit only

    @staticmethod
    def join(parts: Sequence["References"], bonuses: Tensor | None = None) -> "References":
        codes, units, outside, softcaps, _ = zip(*parts, strict=True)
        return References(torch.cat(codes, 1), torch.cat(units, 1), torch.cat(outside, 1), softcaps[0], bonuses)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self if isinstance(x, Tensor))

    def of_head(self, head: int) -> Queries:
        return Queries(self.codes[head] * self.units[head], self.outside[head], self.softcap)


class Head(NamedTuple):
    """The tokens of one KV head, in float32."""

    keys: Tensor  # [n, key width]
    values: Tensor  # [n, value width]
    biases: Tensor  # [n]


class Answers(NamedTuple):
    """What a head's tokens give to each query."""

    outputs: Tensor  # [count, value width]: their values, by their weights
    masses: Tensor  # [count, 1]: the sum of their weights
    log_totals: Tensor  # [count, 1]: of the softmax's denominator


def logits_of(queries: Tensor, keys: Tensor, softcap: float) -> Tensor:
    logits = queries @ keys.mT
    return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def answers_of(head: Head, references: Queries) -> Answers:
    parts, size = [], max(_BLOCK_LOGITS // len(head.keys), 64)
    # The outside is one more token, so that one softmax does all the work.
    keys, values = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (head.keys, head.values))
    is_biased = bool(head.biases.any())
    for queries, outside in zip(references.vectors.split(size), references.outside.split(size), strict=True):
        logits = logits_of(queries, keys, references.softcap)
        if is_biased:
            logits[:, :-1] += head.biases
        logits[:, -1] = outside
        peaks = logits.amax(1, True)
        weights = logits.sub_(peaks).clamp_(min=_LEAST_EXPONENT).exp_()
        inside = weights[:, :-1].sum(1, True)
        totals = inside + weights[:, -1:]
        parts.append((weights @ values / totals, inside / totals, totals.log() + peaks))
    return Answers(*map(torch.cat, zip(*parts, strict=True)))


def fit_head(whole: Head, kept: Head, free: Tensor, references: Queries) -> Head:
    """`kept`, with new biases and values where `free` [n] is True."""
    return _bounded(_fit(kept, free, references, answers_of(whole, references), _RIDGE), whole)


def fit_latents(whole: Head, kept: Head, free: Tensor, references: Queries) -> Head:
    """The same where each key begins with its value, so that a new value moves the logits too.

    The change is damped in the directions that the queries read, and the biases are then fitted to the keys it gives.
    """
    target, width = answers_of(whole, references), kept.values.shape[1]
    change = _fit(kept, free, references, target, _LATENT_RIDGE).values - kept.values
    queries = references.vectors[:, :width]
    cost = queries.T @ queries * (_LATENT_DAMPING * whole.values.square().sum(1).mean() / len(queries))
    cost.diagonal().add_(1)
    values = _bounded(kept._replace(values=kept.values + torch.linalg.solve_ex(cost, change.T).result.T), whole).values
    moved = Head(torch.cat([values, kept.keys[:, width:]], 1), values, kept.biases)
    return moved._replace(biases=_fit(moved, free, references, target, _LATENT_RIDGE, fits_values=False).biases)


def _fit(
    kept: Head, free: Tensor, references: Queries, target: Answers, ridge: float, fits_values: bool = True
) -> Head:
    order = (~free).to(torch.uint8).argsort(stable=True)
    keys, values, biases = (x[order] for x in kept)
    count = int(free.sum())
    weights = logits_of(references.vectors, keys, references.softcap).add_(biases).sub_(target.log_totals)
    weights.clamp_(_LEAST_EXPONENT, -_LEAST_EXPONENT).exp_()
    own = weights[:, :count]

    gains = 1 + _regress(own, target.masses - weights.sum(1, True), ridge)[:, 0]
    fitted = (biases[:count] + gains.clamp(min=1e-3).log()).clamp(-_LARGEST_BIAS, _LARGEST_BIAS)
    own *= (fitted - biases[:count]).exp()
    biases[:count] = fitted

    if fits_values:
        weights /= weights.sum(1, True) + (1 - target.masses).clamp(min=0)
        values[:count] += _regress(own, target.outputs - weights @ values, ridge)
    back = order.argsort()
    return Head(kept.keys, values[back], biases[back])


def _bounded(fitted: Head, whole: Head) -> Head:
    """By the head's own values, so that the new ones fit every dtype that those did."""
    largest = whole.values.abs().amax()
    return fitted._replace(values=fitted.values.clamp(-largest, largest))


def is_better(fitted: Head, plain: Head, whole: Head, references: Queries) -> bool:
    """Whether `fitted` answers more like `whole` than `plain` does. False if anything is not finite."""
    target, value_energy = answers_of(whole, references), whole.values.square().sum(1).mean()

    def error(head: Head) -> Tensor:
        # Weight that moves to or from the outside counts as if it lay on a typical value.
        found = answers_of(head, references)
        misplaced = (found.masses - target.masses).square().sum()
        return (found.outputs - target.outputs).square().sum() + value_energy * misplaced

    return bool(error(fitted) < error(plain))


def _regress(matrix: Tensor, targets: Tensor, strength: float) -> Tensor:
    """Regularised least squares for each column of `targets`, by preconditioned conjugate gradients.

    The normal equations are never formed, so time and memory are linear in the number of tokens.
    """
    tiny = torch.finfo(matrix.dtype).tiny
    diagonal = matrix.square().sum(0)[:, None]
    ridge = strength * diagonal.mean() + 1e-12
    residual = matrix.T @ targets
    solution, direction = torch.zeros_like(residual), residual / (diagonal + ridge)
    progress = (residual * direction).sum(0)
    for left in reversed(range(_ITERATIONS)):
        image = matrix @ direction
        step = progress / (image.square().sum(0) + ridge * direction.square().sum(0) + tiny)
        solution += step * direction
        if left:
            residual -= step * (matrix.T @ image + ridge * direction)
            preconditioned = residual / (diagonal + ridge)
            before, progress = progress, (residual * preconditioned).sum(0)
            direction = preconditioned + progress / (before + tiny) * direction
    return solution
