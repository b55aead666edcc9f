"""llama.cpp and OpenVINO GenAI as whole engines, with the model files that their users make.

Each has `generate(prompt, count)`, which gives every new token's seconds. A repeated prompt is not read again.
"""

import ctypes
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

OPENVINO_WEIGHTS = {16: ["fp16"], 8: ["int8"], 4: ["int4", "--group-size", "64"]}
GGUF_WEIGHTS = {16: "f16", 8: "Q8_0", 4: "Q4_0"}


def gguf_file(model: Any, bits: int, folder: Path) -> Path:
    import llama_cpp

    path = folder / f"{GGUF_WEIGHTS[bits]}.gguf"
    if not path.exists() and bits == 16:
        write_gguf(model, path)
    elif not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{GGUF_WEIGHTS[bits]}")
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, 16, folder)), bytes(path), ctypes.byref(options)):
            raise RuntimeError("llama.cpp could not quantise the model")
    return path


def write_gguf(model: Any, path: Path) -> None:
    """With no tokenizer, so llama.cpp can take only token ids."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        dtype = torch.float32 if weight.ndim == 1 else torch.float16
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().to(dtype).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def openvino_folder(name: str, bits: int, folder: Path, environment: Path) -> Path:
    path = folder / f"openvino-{OPENVINO_WEIGHTS[bits][0]}"
    if not (path / "openvino_tokenizer.xml").exists():
        task = ["--task", "text-generation-with-past", "--weight-format", *OPENVINO_WEIGHTS[bits]]
        command = [environment / "bin/optimum-cli", "export", "openvino", "-m", name, *task, path]
        subprocess.run(command, check=True, capture_output=True)
    return path


class LlamaCpp:
    def __init__(self, path: Path, flash: bool, threads: int) -> None:
        import llama_cpp

        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
        self._llama = llama_cpp.Llama(str(path), n_ctx=8192, verbose=False, **options)
        self._get_logits = llama_cpp.llama_get_logits

    def logits(self) -> np.ndarray:
        return np.ctypeslib.as_array(self._get_logits(self._llama.ctx), (self._llama.n_vocab(),))

    def take_cache(self, other: "LlamaCpp") -> None:
        self._llama.load_state(other._llama.save_state())

    def generate(self, prompt: list[int], count: int) -> list[float]:
        llama, times = self._llama, [time.perf_counter()]
        is_repeat = llama.n_tokens >= len(prompt) and llama.input_ids[: len(prompt)].tolist() == prompt
        llama.n_tokens = len(prompt) - 1 if is_repeat else 0
        new = prompt[llama.n_tokens :]
        for _ in range(count):
            llama.eval(new)
            new = [int(self.logits().argmax())]
            times.append(time.perf_counter())
        return np.diff(times).tolist()


class OpenVino:
    def __init__(self, folder: Path, cache_precision: str, threads: int, environment: Path) -> None:
        properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": cache_precision}
        script = Path(__file__).with_name("openvino_worker.py")
        command = [environment / "bin/python", script, folder, json.dumps(properties)]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def generate(self, prompt: list[int], count: int) -> list[float]:
        print(json.dumps([prompt, count]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())
