"""People can see what a store keeps of their documents, remove it, and bound it."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from models import pair, prompt

import kvfold
from kvfold.hf.identity import store_keys
from kvfold.storage.prefixes.choice import StoreChoice
from kvfold.storage.prefixes.entries import store_prefix
from kvfold.storage.prefixes.locations import open_location
from kvfold.storage.prefixes.tree import Branch


def keep(folder, ids, *documents, format="int8"):
    """Stores all but the last token, as ask does."""
    model = pair("llama")[1]
    cache = kvfold.prefill(model, ids[:, :-1], kvfold.Cache(model, format=format))
    key, [sequence] = store_keys(model, cache.state.settings, 0)[0], cache.state.rows.sequences
    store_prefix(Branch(open_location(folder), key, ids[0, :-1].numpy(), documents), "tiny", sequence, [])


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(cli, folder):
    return sorted(x["name"] for x in json.loads(cli("store", "list", "--store", folder, "--json")[1])["documents"])


@pytest.mark.parametrize("format", ["exact", "int8", "int4", "fp8_e4m3"])
@pytest.mark.parametrize("shared", [7, 40, 600])
@pytest.mark.thinned(2)
def test_nothing_of_a_removed_document_stays_and_the_other_is_whole(cli, tmp_path, format, shared):
    secret = prompt(701)
    other = torch.cat([secret[:, :shared], (secret[:, shared:] + 1) % 97], 1)
    keep(tmp_path, secret, "/a/secret.txt", format=format)
    keep(tmp_path, other, "/a/other.txt", format=format)

    def logits():
        cache = kvfold.PrefixStore(tmp_path).prefill(pair("llama")[1], other, format=format)
        assert cache.stats().reused_tokens == 700
        return pair("llama")[1](other[:, -1:], cache=cache).logits

    before = logits()
    assert names(cli, tmp_path) == ["/a/other.txt", "/a/secret.txt"]
    code, _, errors = cli("store", "remove", "secret.txt", "--store", tmp_path)
    assert (code, f"first {shared} tokens" in errors, names(cli, tmp_path)) == (0, True, ["/a/other.txt"])
    assert torch.equal(logits(), before)
    left = files(tmp_path)
    assert not any(b"secret" in data for data in left.values())
    again = kvfold.PrefixStore(tmp_path).prefill(pair("llama")[1], secret, format=format)
    assert again.stats().reused_tokens <= shared
    if format == "exact":  # the bytes are those of a store whose first document ended where the two part
        keep(clean := tmp_path / "clean", secret[:, : shared + 1], format=format)
        for name, data in files(clean).items():
            assert len(left[name]) == len(data)
            assert abs(left[name].count(0) - data.count(0)) < len(data) // 200


def test_joint_prefixes_converted_text_and_unnamed_prefixes(cli, tmp_path):
    ids, memos = prompt(900), StoreChoice(str(tmp_path), None).memos()
    keep(tmp_path, prompt(80, seed=3))
    unnamed = files(tmp_path)
    keep(tmp_path, ids[:, :300], "/a.pdf")
    for name in ("/a.pdf", "/copy.pdf"):
        memos.about(name).put("text of a", "converted")
    alone = files(tmp_path)
    keep(tmp_path, ids, "/a.pdf", "/b\n.pdf")
    memos.about("/b\n.pdf").put("text of b", "other")
    assert "| /b\\x0a.pdf" in cli("store", "--store", tmp_path)[1]
    assert cli("store", "remove", "/b\\x0a.pdf", "--store", tmp_path)[0] == 0
    assert files(tmp_path) == alone
    assert cli("store", "remove", "/a.pdf", "--store", tmp_path)[0] == 0
    assert memos.get("converted") == "text of a"
    assert cli("store", "remove", "/copy.pdf", "--store", tmp_path)[0] == 0
    assert files(tmp_path) == unnamed
    assert "holds nothing of /a.pdf" in cli("store", "remove", "/a.pdf", "--store", tmp_path)[2]


def test_a_file_takes_its_folder_along_and_a_doubtful_name_nothing(cli, tmp_path):
    store, file = tmp_path / "store", tmp_path / "notes" / "a.txt"
    file.parent.mkdir()
    file.touch()
    for seed, name in enumerate([str(file.parent), "/x/b.txt", "/y/b.txt"]):
        keep(store, prompt(30, seed=seed), name)
    assert "Several documents" in cli("store", "remove", "b.txt", "--store", store)[2]
    assert cli("store", "remove", file.with_name("typo.txt"), "--store", store)[0] == 1
    assert cli("store", "remove", file, "--store", store)[0] == 0
    assert names(cli, store) == ["/x/b.txt", "/y/b.txt"]


@pytest.mark.parametrize("name", ["deleted.pdf", "inner"])
def test_a_deleted_file_or_a_subfolder_takes_its_folder_along(cli, tmp_path, name):
    store, folder = tmp_path / "store", tmp_path / "notes"
    (folder / "inner").mkdir(parents=True)
    keep(store, prompt(30), str(folder))
    assert f"If it was in {folder}" in cli("store", "remove", folder / "deleted.txt", "--store", store)[2]
    if name == "deleted.pdf":
        StoreChoice(str(store), None).memos().about(folder / name).put("its text", "converted")
    assert cli("store", "remove", folder / name, "--store", store)[0] == 0
    assert not files(store)


def test_converted_text_is_under_the_limit_and_in_the_listing(cli, tmp_path):
    memos = StoreChoice(str(tmp_path), 10_000).memos()
    for number, size in enumerate([4000, 4000, 4000, 20_000]):
        memos.about(f"/{number}.pdf").put("x" * size, str(number))
    listing = json.loads(cli("store", "list", "--store", tmp_path, "--json")[1])
    assert 8000 < listing["nbytes"] == sum(map(len, files(tmp_path).values())) <= 10_000
    assert len(listing["documents"]) == 2
    cli("store", "prune", "--store", tmp_path, "--max-bytes", 0)
    assert not files(tmp_path)


def test_a_store_stops_growing_before_its_disk_is_full(tmp_path, monkeypatch):
    store, model = kvfold.PrefixStore(tmp_path), pair("llama")[1]
    store.prefill(model, prompt(100))
    before = files(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**10, free=4 * 10**8))
    with pytest.warns(UserWarning, match="nearly full"):
        store.prefill(model, prompt(100, seed=5))
    assert files(tmp_path) == before
    assert store.prefill(model, prompt(100)).stats().reused_tokens == 99
