import json
import os
import subprocess
import sys

import numpy as np
import pytest
from models import pair, prompt

from kvfold import PrefixStore
from kvfold.errors import InvalidInput
from kvfold.sizes import parse_size
from kvfold.storage.prefixes.choice import choose_store


@pytest.fixture
def folder(tmp_path):
    for tokens, format in ((601, "int8"), (101, "int4")):
        PrefixStore(tmp_path).prefill(pair("llama")[1], prompt(tokens), format=format)
    return tmp_path


def listed(cli, folder):
    return json.loads(cli("store", "list", "--store", folder, "--json")[1])


def test_list_shows_each_prefix_newest_first(cli, folder):
    listing = listed(cli, folder)
    assert [(x["tokens"], x["setting"]) for x in listing["prefixes"]] == [(100, "int4"), (600, "int8")]
    assert listing["nbytes"] == sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    assert cli("store", "--store", folder) == cli("store", "--store", folder, "list")
    assert "600" in cli("store", "--store", folder)[1]
    assert cli("store")[:2] == (0, "")


def test_list_imports_no_torch(folder):
    PrefixStore(folder).prefill(pair("llama")[1], prompt(3, seed=1))  # a file so small that it is read whole
    command = [sys.executable, "-X", "importtime", "-m", "kvfold", "store", "list", "--store", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert len(done.stdout.splitlines()) == 5
    assert " torch" not in done.stderr


def test_verify_names_the_damaged_files(cli, folder):
    assert cli("store", "verify", "--store", folder)[:2] == (0, "")
    path = next(folder.rglob("*.state"))
    path.write_bytes(path.read_bytes()[:-1])
    code, out, err = cli("store", "verify", "--store", folder)
    assert code == 1
    assert f"{path.name} is truncated" in out
    assert "1 of 4 files" in err
    assert cli("store", "verify", "--store", folder, "--remove")[0] == 0
    assert not path.exists()


def test_prune_removes_the_oldest_and_nothing_foreign(cli, folder):
    inner = next(folder.iterdir())
    for name in ("notes.txt", ".old.partial", ".new.partial"):
        (inner / name).write_text("x")
    os.utime(inner / ".old.partial", (0, 0))
    assert "--max-bytes" in cli("store", "prune", "--store", folder)[2]
    cli("store", "prune", "--store", folder, "--max-bytes", listed(cli, folder)["nbytes"] - 1)
    assert [x["tokens"] for x in listed(cli, folder)["prefixes"]] == [100, 528]
    assert cli("store", "prune", "--store", folder, "--max-bytes", 0)[0] == 0
    assert sorted(path.name for path in inner.iterdir()) == [".new.partial", "notes.txt"]


def test_a_file_is_no_store(cli, tmp_path):
    (tmp_path / "file").touch()
    code, _, err = cli("store", "list", "--store", tmp_path / "file")
    assert (code, err.count("\n")) == (1, 1)


def test_sizes(monkeypatch):
    assert [parse_size(text) for text in ("0", "12B", "1.5 kB", "2gib", "3M")] == [0, 12, 1500, 2 << 30, 3_000_000]
    assert [parse_size(size) for size in (0, 2**60 + 1, np.int64(7), " 2Gb ")] == [0, 2**60 + 1, 7, 2 * 10**9]
    for text in ("", "-1", "GB", "1e999", "nan", "2 apples", "2 goats", "1,5GB", -1, 1.5, True, None):
        with pytest.raises(InvalidInput):
            parse_size(text)
    assert choose_store("shared").max_bytes is None
    monkeypatch.setenv("KVFOLD_STORE_LIMIT", "1MB")
    assert choose_store("shared") == ("shared", 1_000_000)
