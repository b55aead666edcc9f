"""Opens a GGUF file, in one part or several.

The header is parsed by transformers. The reader of the `gguf` package takes many seconds over a large vocabulary, and
transformers' public `GgufHeader` refuses types such as Q5_0 and MXFP4, so the two functions beneath that one are used.
"""

import math
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.integrations.gguf.reader import _read_metadata, _read_tensor_table

from kvfold.errors import InvalidInput, KVFoldError, UnsupportedModel, first_line
from kvfold.hf.files.gguf_tokenizer import build_tokenizer, end_tokens
from kvfold.models.files.architectures import Header, config_of
from kvfold.models.files.blocks import FLOATS, Blocks, byte_shape
from kvfold.models.files.conversion import original_weights
from kvfold.models.files.stored import Stored, WeightFile, damaged

_LARGEST_HEADER = 48 << 20  # three times that of Gemma 4, with its 262,144 tokens
_MOST_ENTRIES = 100_000
_LISTS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
_NEVER_ZERO = (".attn_norm.weight", ".ffn_norm.weight", ".post_ffw_norm.weight", "output_norm.weight")
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class GgufFile:
    def __init__(self, paths: Sequence[Path], with_tokenizer: bool = False) -> None:
        self.path = paths[0]
        self.metadata, self.tensors = _read_part(self.path, _LISTS if with_tokenizer else _LISTS[:1])
        if (parts := self.metadata.get("split.count") or 1) != len(paths):
            raise InvalidInput(
                f"{self.path} says that the model has {parts} parts, and its name says {len(paths)}. Keep the parts "
                "in one folder, with names that end as in -00001-of-00003.gguf."
            )
        for path in paths[1:]:
            self.tensors |= _read_part(path, None)[1]

    def config(self) -> Any:
        with self._blamed():
            ids = {"bos_token_id": "bos", "eos_token_id": "eos"}
            tokens: dict[str, Any] = {
                ours: self.metadata.get(f"tokenizer.ggml.{name}_token_id") for ours, name in ids.items()
            }
            config = AutoConfig.for_model(**config_of(Header(self.metadata, self.tensors)), **tokens, pad_token_id=None)
        config.name_or_path = str(self.path)
        return config

    def generation_config(self) -> GenerationConfig:
        with self._blamed():
            found = {ours: self.metadata.get(f"general.sampling.{name}") for name, ours in _SAMPLING.items()}
            sampling = {name: round(value, 6) for name, value in found.items() if value is not None and value > 0}
            ends = end_tokens(self.metadata)
            return GenerationConfig(
                bos_token_id=self.metadata.get("tokenizer.ggml.bos_token_id"),
                eos_token_id=ends or None,
                pad_token_id=self.metadata.get("tokenizer.ggml.padding_token_id", ends[0] if ends else None),
                **(sampling | {"do_sample": True} if "temperature" in sampling else {}),
            )

    def tokenizer(self) -> Any:
        with self._blamed():
            return build_tokenizer(self.metadata, str(self.path))

    def weights(self, config: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Stored]:
        with self._blamed():
            return original_weights(self.tensors, self.metadata["general.architecture"], config, shapes)

    def dtype(self, device: torch.device) -> torch.dtype:
        """Of the activations, and of the weights that are not quantised."""
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.kind] += math.prod(tensor.shape)
        half = max(("BF16", "F16"), key=counts.__getitem__)
        if counts[half] < counts.total() / 50:  # so float32 costs little memory
            return torch.float32 if device.type == "cpu" or counts["F32"] == max(counts.values()) else torch.bfloat16
        # Gemma's activations are too large for float16.
        return torch.bfloat16 if self.metadata["general.architecture"].startswith("gemma") else FLOATS[half]

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Any value in the header can be of the wrong type or size."""
        try:
            yield
        except UnsupportedModel as error:
            raise UnsupportedModel(f"Cannot run {self.path}: {error}. Use the model's safetensors.") from error
        except KVFoldError:
            raise
        except KeyError as error:
            raise damaged(self.path, f"it lacks {first_line(error)}") from error
        except Exception as error:
            raise damaged(self.path, first_line(error)) from error


def _read_part(path: Path, lists: Sequence[str] | None) -> tuple[dict[str, Any], dict[str, Blocks]]:
    """`lists` names the lists of strings to read. It is None for any part but the first."""
    file = WeightFile(path)
    start = file.read(0, min(file.size, _LARGEST_HEADER)).numpy().tobytes()
    if not start.startswith(b"GGUF"):
        if start.startswith(b"version https://git-lfs"):
            hint = "It is a pointer of Git LFS: run git lfs pull"
        elif path.suffix.lower() == ".gguf":
            hint = f"It {'does not begin as one' if start else 'is empty'}: copy or download it again"
        else:
            hint = "Give the folder of safetensors weights"
        raise InvalidInput(f"{path} is not a folder or a GGUF file. {hint}.")
    try:
        metadata, entries, end = _parse(start, path, lists)
        data = -(-end // (alignment := metadata.get("general.alignment", 32))) * alignment
    except (struct.error, OverflowError, MemoryError, UnicodeError) as error:
        raise damaged(path, "its header is cut short or damaged") from error
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise damaged(path, f"its header is damaged ({first_line(error):.200})") from error

    tensors = {}
    for name, shape, number, offset in entries:
        kind = _type_name(path, name, number)
        try:
            size = math.prod(in_bytes := byte_shape(shape, kind))
        except (ValueError, IndexError) as error:
            raise damaged(path, f"its tensor {name!r:.80} cannot be {kind} of the shape {shape!r:.80}") from error
        if (needed := data + offset + size) > file.size:
            raise damaged(path, f"it is cut short: it has {file.size:,} bytes, and {name!r:.80} ends at {needed:,}")
        tensors[name] = Blocks(shape, kind, partial(_read, file, name, data + offset, in_bytes))
    return metadata, tensors


def _parse(start: Any, path: Path, lists: Sequence[str] | None) -> tuple[dict[str, Any], list[Any], int]:
    version, tensors, settings = struct.unpack_from("<IQQ", start, 4)
    if version in (2, 3) and max(tensors, settings) > _MOST_ENTRIES:
        raise ValueError(f"it claims {tensors:,} tensors and {settings:,} settings")
    added = b""
    if lists is None:  # transformers insists on an architecture, which only the first part names
        added = struct.pack("<Q20sIB", 20, b"general.architecture", gguf.GGUFValueType.UINT8, 0)
        start = start[:16] + struct.pack("<Q", settings + 1) + added + start[24:]
    metadata, count, position = _read_metadata(start, str(path), lists or ())
    entries, end = _read_tensor_table(start, count, position)
    return metadata, entries, end - len(added)


def _type_name(path: Path, tensor: str, number: int) -> str:
    try:
        kind = gguf.GGMLQuantizationType(number)
        if kind.name not in FLOATS:
            gguf.dequantize(torch.zeros(gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8).numpy(), kind)
    except (ValueError, NotImplementedError) as error:
        raise UnsupportedModel(
            f"Cannot run {path}: its tensor {tensor!r:.80} has the type {number}, which the gguf package cannot "
            "decode. Upgrade that package, or use a file of another type, such as Q4_K_M."
        ) from error
    return kind.name


def _read(file: WeightFile, name: str, offset: int, shape: tuple[int, ...]) -> Tensor:
    """An unfinished download can have its full size, with zeros in the gaps. No working model has these all zero."""
    data = file.read(offset, math.prod(shape)).view(shape)
    if name.endswith(_NEVER_ZERO) and not data.any():
        raise damaged(file.path, f"its tensor {name!r:.80} is all zeros, as after an unfinished download")
    return data
