"""How the samples in tests/data were made. Run against a release, it writes that release's: `python samples.py DIR`."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from models import build, save_chat_model

import kvfold

IDS = torch.arange(601)[None] ** 2 % 89 + 1
STORED = {
    "pages": ("llama", {"format": "int4"}),
    "window": ("gemma3_text", {"format": "int8"}),
    "hybrid": ("qwen3_5_text", {"format": "int4", "snapshot_bytes": 0}),
    "evicted": ("llama", {"format": "int8", "evict": kvfold.SnapKV(0.75)}),
}
SAVED = {
    "rows": ("llama", {"format": "int4", "evict": kvfold.H2O(budget=48)}),
    "hybrid-rows": ("qwen3_5_text", {"format": "fp8_e4m3", "snapshot_interval": 32}),
}
JOBS = [{"id": n, "text": "The harbour opens at six.", "question": q} for n, q in enumerate(["When?", "Why?", "Who?"])]


def fixed(model):
    """Weights and buffers that depend on no random generator and no processor."""
    for number, (_, weight) in enumerate(sorted(model.named_parameters())):
        steps = (torch.arange(weight.numel()) + 977 * number) ** 2 % 1021 - 510
        weight.data = (steps / 2048).view(weight.shape)
    return model


def fixed_model(family):
    model = fixed(build(family))
    for name, buffer in model.named_buffers():
        if "inv_freq" in name:
            buffer.copy_(torch.tensor([0.5**n for n in range(len(buffer))]))
    return kvfold.attach(model)


@torch.no_grad()
def next_logits(model, cache, **options):
    return model(IDS[:, -1:].expand(cache.batch_size, 1), cache=cache.fork(), **options).logits.flatten()


def padded_rows():
    """Ids and their mask, with one column more than is cached."""
    return IDS[:, :162].view(2, 81), (torch.arange(81) >= torch.tensor([[0], [21]])).long()


def run_batch(main, folder, output):
    """The output's keys cover the model's name, so it has one that is no path."""
    from kvfold.models.files.sources import find_source

    model = Path(save_chat_model(folder / "model"))
    fixed(hf.AutoModelForCausalLM.from_pretrained(model)).save_pretrained(model)
    (jobs := folder / "jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in JOBS))

    with mock.patch("kvfold.models.files.sources._repository", return_value=find_source(str(model))):
        arguments = ["--model", "sample/chat", "--format", "int4", "--max-new-tokens", "4", "--no-store", "--json"]
        return main("batch", str(jobs), "--output", str(output), *arguments)


def write_samples(data):
    import contextlib
    import tempfile

    from kvfold.cli import main

    logits = {}
    for name, (family, options) in STORED.items():
        model = fixed_model(family)
        logits[name] = next_logits(model, kvfold.PrefixStore(data / "store-v1").prefill(model, IDS, **options))
    for name, (family, options) in SAVED.items():
        model, (ids, mask) = fixed_model(family), padded_rows()
        cache = kvfold.Cache(model, **options)
        for part in (slice(0, 70), slice(70, 80)):
            kvfold.prefill(model, ids[:, part], cache, attention_mask=mask[:, part])
        cache.save(data / f"cache-v1-{name}.safetensors")
        logits[name] = next_logits(model, cache, attention_mask=mask)
    rounded = {name: [round(x, 5) for x in values.tolist()] for name, values in logits.items()}
    (data / "samples-logits.json").write_text(json.dumps(rounded) + "\n")

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SystemExit):
        run_batch(lambda *arguments: main(list(arguments)), Path(folder), output := data / "batch-v1.jsonl")
    (data / ".batch-v1.jsonl.lock").unlink(missing_ok=True)
    first, second, _ = output.read_text().splitlines(keepends=True)
    output.write_text(first + second[:30])  # as a killed job leaves it


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
