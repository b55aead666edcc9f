"""An evaluation as text."""

from kvfold.evaluation.run import Evaluation
from kvfold.sizes import readable_bytes
from kvfold.tables import markdown_table


def table(evaluation: Evaluation) -> str:
    reference, length = evaluation.results[0], evaluation.context_length
    header = ["Setting", "Bytes", "Smaller", "KL", "Top-1", "Perplexity", "Keys in prompt", "Keys after", "Tokens/s"]
    header += [] if length is None else [f"At {length:,} tokens"]
    rows = []
    for result in evaluation.results:
        sizes = [readable_bytes(result.nbytes), f"{reference.nbytes / result.nbytes:.1f}x"]
        quality = [f"{result.kl:.5f}", f"{result.top1_agreement:.1%}", f"{result.perplexity:.2f}"]
        keys = [_found(result.found_in_prompt), _found(result.found_after)]
        projected = [] if result.projected_nbytes is None else [readable_bytes(result.projected_nbytes)]
        rows.append([result.setting, *sizes, *quality, *keys, f"{result.tokens_per_second:.1f}", *projected])
    return markdown_table(header, rows, left=["Setting"])


def remarks(evaluation: Evaluation) -> list[str]:
    """What the table alone does not say."""
    lines = []
    if not any(evaluation.results[0].found_after):
        lines.append("The model finds no key even uncompressed, so those columns say nothing about compression.")
    lines += [f"{x.setting} clipped {x.clipped_values:,} values." for x in evaluation.results if x.clipped_values]
    return lines + [f"{setting} could not run: {reason}" for setting, reason in evaluation.failed.items()]


def recommendation(evaluation: Evaluation, memory_limit: int) -> str:
    goal = f"{evaluation.context_length:,} tokens in {readable_bytes(memory_limit)}"
    sizes = {result.setting: result.projected_nbytes or 0 for result in evaluation.results}
    name = evaluation.best or min(sizes, key=sizes.__getitem__)
    verdict = f"Best for {goal}:" if evaluation.best else f"No measured setting fits {goal}. The smallest is"
    return f"{verdict} {name}, at about {readable_bytes(sizes[name])}."


def _found(found: list[bool]) -> str:
    return f"{sum(found)}/{len(found)} " + "".join("+" if one else "-" for one in found)
