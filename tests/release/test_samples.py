"""What the release stored still opens, whole."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from models import assert_close
from safetensors import safe_open
from sample_v2 import outlying_model
from samples import IDS, SAVED, STORED, fixed_model, next_logits, padded_rows, run_batch

import kvfold

DATA = Path(__file__).parents[1] / "data"
LOGITS = {name: torch.tensor(x) for name, x in json.loads((DATA / "samples-logits.json").read_text()).items()}


@pytest.mark.parametrize("name", STORED)
def test_the_prefix_store(name, tmp_path):
    family, options = STORED[name]
    model, store = fixed_model(family), kvfold.PrefixStore(shutil.copytree(DATA / "store-v1", tmp_path / "store"))
    cache = store.prefill(model, IDS, **options)
    assert cache.stats().reused_tokens == 600
    # Attention on 4-bit pages has 8-bit arithmetic, which the release's had not.
    assert_close(next_logits(model, cache), LOGITS[name], 2e-2 if cache.stats().format == "int4" else 2e-3)


def test_the_store_commands(cli, tmp_path):
    store = shutil.copytree(DATA / "store-v1", tmp_path / "store")
    assert cli("store", "verify", "--store", store)[0] == 0
    listed = json.loads(cli("store", "list", "--json", "--store", store)[1])["prefixes"]
    assert [prefix["tokens"] for prefix in listed] == [600] * len(STORED)


@pytest.mark.parametrize("name", SAVED)
def test_a_cache_of_padded_rows(name, tmp_path):
    model, mask = fixed_model(SAVED[name][0]), padded_rows()[1]
    cache = kvfold.Cache.load(DATA / f"cache-v1-{name}.safetensors", model)
    cache.save(tmp_path / "again")
    for each in (cache, kvfold.Cache.load(tmp_path / "again", model)):
        assert_close(next_logits(model, each, attention_mask=mask), LOGITS[name], 2e-3)
    cache.crop(-16)  # to a snapshot, which lies at a column
    assert cache.get_seq_length() == 64


def test_version_2_with_int2_gains_and_biases(tmp_path):
    model, (ids, mask), path = outlying_model(), padded_rows(), DATA / "cache-v2.safetensors"
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == "2"
        assert {"layers.0.key_gains", "layers.0.has_biases", "token_ids"} <= set(file.keys())
    cache = kvfold.Cache.load(path, model)
    assert cache.stats().format == "int4 keys and int2 values"
    assert cache.state.rows.sequences[1].token_ids.tolist() == ids[1, 21:80].tolist()
    cache.save(tmp_path / "again")
    expected = torch.tensor(json.loads((DATA / "cache-v2-logits.json").read_text()))
    for each in (cache, kvfold.Cache.load(tmp_path / "again", model, backend="torch")):
        assert_close(next_logits(model, each, attention_mask=mask), expected, 2e-2)


def test_a_half_finished_batch_output(cli, tmp_path):
    output = Path(shutil.copy(DATA / "batch-v1.jsonl", tmp_path))
    first = output.read_text().splitlines()[0]
    code, summary, _ = run_batch(cli, tmp_path, output)
    assert (code, json.loads(summary)) == (0, {"rows": 3, "answered": 3, "failed": 0, "resumed": 1})
    assert output.read_text().splitlines()[0] == first


@pytest.mark.parametrize("sample", ["batch-v1.jsonl", "batch-v2.csv"])
def test_a_batch_output_named_csv_resumes_as_csv(sample, cli, tmp_path):
    output = Path(shutil.copy(DATA / sample, tmp_path / "answers.csv"))
    code, summary, _ = run_batch(cli, tmp_path, output)
    assert (code, json.loads(summary)) == (0, {"rows": 3, "answered": 3, "failed": 0, "resumed": 1})
    with open(output, encoding="utf-8-sig", newline="") as file:
        first, *others = csv.DictReader(file)
    stored = json.loads((DATA / "batch-v1.jsonl").read_text().splitlines()[0])
    assert (first, len(others)) == (
        {name: str(value) for name, value in stored.items()} | {"finish_reason": "", "error": ""},
        2,
    )
