"""How what earlier releases stored is read today. Each function says what its old format lacks.

Prefix stores need nothing: their labels are new files beside the old ones. Two migrations need a model or a job's
documents, and lie with them: the token ids of a version 1 cache file, and the rows that version 0.1 of batch misread.
"""

from collections.abc import Callable, Mapping
from typing import Any

ROW_KEY_CHARACTERS = 24  # a batch record's key goes on with the stamp of its model
UNKNOWN_MODEL = "0" * 8


def saved_model(
    saved: Mapping[str, Any], version: int, now: Mapping[str, Any], with_idle_adapters: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    """A cache file's description of its model, in the terms of that of the model that loads it.

    Version 1 counted idle adapters and knew no arithmetic, and hooks came later still. What a file cannot say is taken
    to be as it is now.
    """
    upgraded = {"hooks": now["hooks"], **saved}
    if version == 1:
        upgraded["arithmetic"] = now.get("arithmetic")
        if saved["weights"] != now["weights"]:
            then = with_idle_adapters()
            upgraded |= {name: now[name] for name in ("weights", "adapters") if saved[name] == then[name]}
    return upgraded


def has_checksum(projections: Mapping[str, str]) -> bool:
    """From the metadata of a file of latent projections. Version 1 has none."""
    return projections["version"] != "1" or "checksum" in projections


def batch_record(record: dict[str, Any], written: float, stamp: str, changed: float | None) -> dict[str, Any]:
    """Keys used to say nothing of the model's contents. Such a record is taken for this model's, unless its files
    were `changed` after the output was `written`. A model on the Hub has no such time, so its records stay as they
    are.
    """
    if len(record["key"]) > ROW_KEY_CHARACTERS or changed is None:
        return record
    return record | {"key": record["key"] + (stamp if changed <= written else UNKNOWN_MODEL)}


def batch_outcome(record: dict[str, Any]) -> dict[str, Any]:
    """A `finish_reason` before the answer is a field that an earlier release copied from the job file."""
    outcome = {"answer": record["answer"], "new_tokens": record.get("new_tokens")}
    own = list(record)[list(record).index("answer") :]
    return outcome | {"finish_reason": record["finish_reason"]} if "finish_reason" in own else outcome
