"""An evaluation as text."""

from kvfold.evaluation.measure import ALL_TASKS, Estimate, Measurement
from kvfold.evaluation.run import Evaluation
from kvfold.evaluation.sizing import candidates, needed_bytes
from kvfold.sizes import readable_bytes
from kvfold.tables import markdown_table


def table(evaluation: Evaluation) -> str:
    reference, length = evaluation.results[0], evaluation.context_length
    rows, has_sparse = [], any(map(_is_sparse, evaluation.results))
    for result in evaluation.results:
        row = _names(evaluation, result) | {
            "Bytes": readable_bytes(result.nbytes),
            "Smaller": f"{reference.nbytes / result.nbytes:.1f}x",
            "Peak": readable_bytes(result.peak_nbytes),
            "KL": f"{result.kl:.5f}" + ("" if result.kl_error is None else f" +/-{result.kl_error:.5f}"),
            **({"Read": f"{result.read_fraction:.0%}"} if has_sparse else {}),
            "Top-1": f"{result.top1_agreement:.1%}",
            "Perplexity": f"{result.perplexity:.2f}",
            "Keys in prompt": _found(result.found_in_prompt),
            "Keys after": _found(result.found_after),
        }
        if tasks := result.tasks.get(ALL_TASKS):
            row |= {"Tasks": _percent(tasks.correct), "Same reply": _percent(tasks.agreement)}
        row["Tokens/s"] = f"{result.tokens_per_second:.1f}"
        if result.projected_nbytes is not None:
            row[f"At {length:,} tokens"] = readable_bytes(result.projected_nbytes)
            row["Peak there"] = readable_bytes(needed_bytes(result))
        rows.append(row)
    return _table(rows)


def task_table(evaluation: Evaluation) -> str:
    """Each cell is the share of correct answers, and then the agreement."""
    rows = []
    for result in evaluation.results:
        cells = {name: f"{_percent(x.correct)}, {_percent(x.agreement)}" for name, x in result.tasks.items()}
        del cells[ALL_TASKS]
        rows.append(_names(evaluation, result) | cells)
    return _table(rows)


def remarks(evaluation: Evaluation) -> list[str]:
    """What the table alone does not say."""
    lines = []
    if not any(evaluation.results[0].found_after):
        lines.append("The model finds no key even uncompressed, so those columns say nothing about compression.")
    lines += [
        f"{x.setting} read everything. Sparse attention needs a CPU, and pays with --prompt-tokens of 4,000 or more."
        for x in evaluation.results
        if _is_sparse(x) and x.read_fraction == 1
    ]
    lines += [f"{x.setting} clipped {x.clipped_values:,} values." for x in evaluation.results if x.clipped_values]
    return lines + [f"{setting} could not run: {reason}" for setting, reason in evaluation.failed.items()]


def recommendation(evaluation: Evaluation, memory_limit: int) -> str:
    goal = f"{evaluation.context_length:,} tokens in {readable_bytes(memory_limit)}"
    sizes = {result.setting: needed_bytes(result) for result in candidates(evaluation.results)}
    name = evaluation.best or min(sizes, key=sizes.__getitem__)
    verdict = f"Best for {goal}:" if evaluation.best else f"No measured setting fits {goal}. The smallest is"
    return f"{verdict} {name}, at a peak of about {readable_bytes(sizes[name])}."


def _is_sparse(result: Measurement) -> bool:
    return "+sparse" in result.setting.partition("latent:")[0]


def _names(evaluation: Evaluation, result: Measurement) -> dict[str, str]:
    weights = {"Weights": result.weights or evaluation.dtype} if evaluation.results[-1].weights else {}
    return {"Setting": result.setting} | weights


def _table(rows: list[dict[str, str]]) -> str:
    return markdown_table(list(rows[0]), [list(row.values()) for row in rows], left=["Setting", "Weights"])


def _percent(estimate: Estimate) -> str:
    return f"{estimate.mean:.0%}" + ("" if estimate.error is None else f" +/-{100 * estimate.error:.0f}")


def _found(found: list[bool]) -> str:
    if not found:
        return "not run"
    return f"{sum(found)}/{len(found)} " + "".join("+" if one else "-" for one in found)
