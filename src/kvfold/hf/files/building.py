"""Makes a transformers model of stored weights, with no more than one layer ever in memory at another width.

transformers loads every weight that stays a plain tensor. In place of each of the others it gets a stand-in that takes
no memory, and their modules are then replaced one by one.
"""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import logging

from kvfold.backends.matrices import Matrix
from kvfold.errors import InvalidInput
from kvfold.formats.weights import WEIGHT_BITS
from kvfold.hf.weights.quantize import (
    chosen_modules,
    matrix_names,
    quantized_module,
    rounded_matrices,
    swap_modules,
)
from kvfold.models.files.shards import stack
from kvfold.models.files.stored import Stored, gate_and_up
from kvfold.sizes import readable_bytes

_SCALE_BITS = 0.5  # for each value, of the scales of `int8` and `int4`


class _Weight(NamedTuple):
    stored: Stored
    names: list[str]  # in the files


class Blueprint:
    """A model without its weights."""

    def __init__(self, kind: Any, config: Any, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            self.empty = kind.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
        self.dtype, self._entries = dtype, self.empty.state_dict(keep_vars=True)
        self.shapes = {key: tuple(x.shape) for key, x in self._entries.items()}
        self._paths = {module: path for path, module in self.empty.named_modules()}

    def needs(self, tensors: Mapping[str, Stored]) -> dict[str | None, float]:
        """Bytes of memory for each value of `weights`. What `tensors` lacks counts as floats."""
        found, needs = self._match(tensors), {}
        for format in (None, *WEIGHT_BITS):
            bits = {key: 8.0 * x.element_size() for key, x in self._entries.items()}
            for keys, rounded in self._plan(found, format).values():
                bits |= {key: rounded + _SCALE_BITS if rounded else _held_bits(found[key].stored) for key in keys}
            own = {id(x) for key, x in self._entries.items() if key in found}
            sizes = {  # a tied weight counts once
                key if key in found else id(x): x.numel() * bits[key] / 8
                for key, x in self._entries.items()
                if key in found or id(x) not in own
            }
            needs[format] = sum(sizes.values())
        return needs

    @torch.no_grad()
    def build(self, name: str, tensors: Mapping[str, Stored], format: str | None, generation: GenerationConfig) -> Any:
        found = self._match(tensors)
        plan, given = self._plan(found, format), dict[str, Any](tensors)
        sharers = Counter(id(self._entries[key]) for key in found)
        for number, key in enumerate(key for keys, _ in plan.values() for key in keys if key in found):
            # Whether two tied weights are the same, transformers judges by their values.
            if found[key].stored.matrices or sharers[id(self._entries[key])] == 1:
                for each in found[key].names:
                    del given[each]
                given[key] = torch.tensor(number, dtype=self.dtype).expand(self.shapes[key])
        _tell_of_widening(
            name, [found[x].stored for keys, bits in plan.values() for x in keys if not bits and x in found]
        )
        model = self._load(name, given, generation)

        stand_ins = {
            id(model.get_parameter(key)): x.stored for key, x in found.items() if type(given.get(key)) is Tensor
        }
        made: dict[int, list[Matrix]] = {}  # a head may be tied to the embeddings
        replacements = {}
        for path, (_, bits) in plan.items():
            module = model.get_submodule(path)
            replacements[module] = self._replacement(module, path, stand_ins, bits, made)
        if replacements:
            swap_modules(model, replacements)
        return model

    def _replacement(
        self, module: nn.Module, path: str, stand_ins: Mapping[int, Stored], bits: int, made: dict[int, list[Matrix]]
    ) -> nn.Module:
        weights, floats = [getattr(module, name) for name in matrix_names(module)], []
        if (first := id(weights[0])) not in made and bits:
            floats = [stand_ins[id(x)].values() if id(x) in stand_ins else x for x in weights]
            made[first] = rounded_matrices(module, floats, bits)
        elif first not in made:
            made[first] = [x for weight in weights for x in stand_ins[id(weight)].matrices()]  # type: ignore[misc]
        return quantized_module(module, path, made[first], floats)

    def _plan(self, found: Mapping[str, _Weight], format: str | None) -> dict[str, tuple[list[str], int]]:
        """For each module to replace: its weights' names, and the bits to round them to, or 0 to keep the file's."""
        plan = {}
        by_identity = {id(self._entries[key]): key for key in found}
        chosen = chosen_modules(self.empty, format or "int8")
        # The largest go first, while there is the most room for them to be read into.
        for module, bits in sorted(chosen.items(), key=lambda item: -sum(x.numel() for x in item[0].parameters())):
            path = self._paths[module]
            keys = [f"{path}.{name}" for name in matrix_names(module)]
            keys = [key if key in found else by_identity.get(id(self._entries[key]), key) for key in keys]
            packed = [found[key].stored for key in keys if key in found and found[key].stored.matrices]
            if len(packed) == len(keys):
                plan[path] = keys, bits if format and max(map(_held_bits, packed)) > bits + _SCALE_BITS else 0
            elif format:
                plan[path] = keys, bits
        return plan

    def _match(self, tensors: Mapping[str, Stored]) -> dict[str, _Weight]:
        """By the model's own names. It leaves out those that transformers does more to than stack them."""
        rules = get_model_conversion_mapping(self.empty)
        renamings = [x for x in rules if isinstance(x, WeightRenaming)]
        converters = [x for x in rules if isinstance(x, WeightConverter)]
        found, experts = {}, defaultdict[str, dict[str, list[str]]](lambda: defaultdict(list))
        for name in sorted(tensors, key=dot_natural_key):
            key, pattern = rename_source_key(name, renamings, converters, self.empty.base_model_prefix, self._entries)
            if key not in self._entries and name in self._entries:
                key, pattern = name, None
            if key in self._entries and pattern is None:
                found[key] = _Weight(tensors[name], [name])
            elif key in self._entries and pattern:
                experts[key][pattern].append(name)
        for key, groups in experts.items():
            rule = next(x for x in converters if set(x.source_patterns) >= groups.keys())
            steps = [(type(x).__name__, getattr(x, "dim", None)) for x in rule.operations]
            if steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(groups)] and len(groups) <= 2:
                stacks = [stack([tensors[x] for x in groups[each]]) for each in rule.source_patterns if each in groups]
                whole = gate_and_up(*stacks) if len(stacks) == 2 else stacks[0]
                found[key] = _Weight(whole, [name for names in groups.values() for name in names])
        for key, (stored, names) in found.items():
            if stored.shape != self.shapes[key]:
                raise ValueError(
                    f"its {names[0]} has the shape {stored.shape}, and its config needs {self.shapes[key]}"
                )
        return found

    def _load(self, name: str, tensors: dict[str, Any], generation: GenerationConfig) -> Any:
        """Left to itself, transformers would fetch faster kernels from the Hub."""
        options = {"generation_config": generation, "use_kernels": False, "output_loading_info": True}
        previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
        try:
            model, report = type(self.empty).from_pretrained(
                None, config=self.empty.config, state_dict=tensors, dtype=self.dtype, **options
            )
        finally:
            logging.set_tqdm_hook(previous)
        if missing := sorted(report["missing_keys"]):
            raise InvalidInput(
                f"{name} lacks {len(missing)} weights, such as {missing[0]}. Use a whole causal language model."
            )
        model.name_or_path = model.config.name_or_path = name
        return model


def _held_bits(weight: Stored) -> float:
    return 8 + _SCALE_BITS if weight.widened else weight.bits


def _tell_of_widening(name: str, weights: list[Stored]) -> None:
    if widened := list({id(x): x for x in weights if x.widened}.values()):
        before, after = sum(x.count * x.bits for x in widened), sum(x.count * _held_bits(x) for x in widened)
        warnings.warn(
            f"{name} has weights that no kernel takes ({', '.join(sorted({str(x.widened) for x in widened}))}). They "
            f"are widened to 8 bits, and take {readable_bytes(after / 8)} of memory in place of "
            f"{readable_bytes(before / 8)}.",
            stacklevel=2,
        )
