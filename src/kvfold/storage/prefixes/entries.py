"""Reads the longest stored prefix of one prompt as a sequence, and stores the rest of a sequence."""

from collections.abc import Iterable
from contextlib import suppress

from kvfold.cache.bundling import bundled
from kvfold.cache.history import History
from kvfold.cache.recurrent import Recurrent
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.cache.settings import Settings
from kvfold.cache.sharing import needs_state, paged_layers
from kvfold.storage.cache_file import Devices, Rows, add_rows, read_rows
from kvfold.storage.container import Contents, require
from kvfold.storage.histories import read_clipped, read_geometry
from kvfold.storage.policies import policy_name
from kvfold.storage.prefixes.blocks import blank_history, copy_block, make_block
from kvfold.storage.prefixes.tree import Branch, Lost, Tokens

_ATTEMPTS = 8


def load_prefix(branch: Branch, tokens: Tokens, settings: Settings, devices: Devices, shortest: int) -> Sequence | None:
    for _ in range(_ATTEMPTS):
        branch.steps.clear()
        branch.follow()
        length = (
            next(branch.state_lengths(), 0) if needs_state(settings) and branch.length >= shortest else branch.length
        )
        if length < shortest:
            break
        ids, reach = encode_ids(tokens[:length]), len(tokens)
        with suppress(Lost):
            histories, clipped = _load_pages(branch, settings, devices, length)
            if not (needs_state(settings) or branch.has_state(length)):
                found = Sequence(settings, ids=ids, reach=reach, clipped=clipped).grouped(histories.values())
                return found._replace(histories=tuple(bundled(history, length) for history in found.histories))
            with branch.state(length) as contents:
                rows = read_rows(contents, settings, devices, histories)
                require([x.length for x in rows.sequences] == [length] == [rows.columns], "it holds other tokens")
            return rows.sequences[0]._replace(ids=ids, reach=reach)
    return None


def store_prefix(branch: Branch, model_name: str, sequence: Sequence, earlier: Iterable[Sequence]) -> bool:
    """`earlier` are prefixes of `sequence` to resume from. Returns whether anything was new."""
    settings, layers = sequence.settings, paged_layers(sequence.settings)
    histories = [history for history in sequence.histories if history.layers[0] in layers]

    def block(start: int) -> tuple[Contents, int]:
        contents, stop = make_block(histories, start, sequence.length, sequence.clipped)
        contents.manifest |= {"model": model_name, "setting": _label(settings)}
        return contents, stop

    branch.follow()  # another process may have stored it meanwhile
    is_new = branch.extend(block)
    if needs_state(settings) or sequence.shifts or any(history.recent.longest for history in sequence.histories):
        for point in (*earlier, sequence):
            if not branch.has_state(point.length):
                add_rows(contents := Contents(), settings, Rows([_without_past(point)], point.length), layers)
                branch.add_state(point.length, contents)
                is_new = True
    branch.touch()
    return is_new or branch.written_bytes > 0


def _load_pages(branch: Branch, settings: Settings, devices: Devices, length: int) -> tuple[dict[int, History], int]:
    """Also returns the number of clipped values."""
    layers, histories, clipped = paged_layers(settings), dict[int, History](), dict[int, int]()

    def take(contents: Contents, start: int, stop: int) -> None:
        for layer in layers:
            description = contents.manifest["layers"][str(layer)]
            if not start:
                empty = settings.empty_history((layer,), read_geometry(description, devices[layer]))
                histories[layer] = blank_history(contents, layer, empty, length)
            clipped[layer] = read_clipped(description)
        copy_block(contents, histories, start, stop)

    if layers:
        branch.read_blocks(length, take)
    return histories, sum(clipped.values())


def _without_past(sequence: Sequence) -> Sequence:
    """Each earlier snapshot is a state of its own in the store."""
    if (state := sequence.recurrent) is None:
        return sequence
    regular = tuple(snapshot for snapshot in state.regular if snapshot.mark == state.now.mark)
    return sequence._replace(recurrent=Recurrent(state.now, regular, state.turn and (state.now,)))


def _label(settings: Settings) -> str:
    parts = [",".join(dict.fromkeys(settings.format))]
    if evict := settings.evict:
        parts.append(f"{policy_name(evict)}:{evict.budget or evict.compression_ratio}")
    if settings.prune:
        parts.append(f"think:{settings.prune.compression_ratio}")
    if settings.sparse is not None:
        parts.append(f"sparse:{settings.sparse}")
    return "+".join([*parts, "latent"] if settings.projections else parts)
