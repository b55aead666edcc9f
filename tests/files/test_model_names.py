"""Names of models, and downloads. The Hub here is a stand-in for its client's three functions."""

import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import kvfold
from kvfold.cli.options import DEFAULT_MODEL
from kvfold.hf import loading
from kvfold.models.files import room, sources
from kvfold.models.files.sources import find_source

FILES = [
    *("README.md", "config.json", "mmproj-F16.gguf", "m-F16.gguf", "m-BF16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
    *("m.iq4_xs.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
]


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """Maps each file's name to its bytes."""
    files = {}

    def download(name, file, dry_run=False):
        path = tmp_path / "models--owner--repo/snapshots" / ("a" * 40) / file
        if dry_run:
            return SimpleNamespace(file_size=len(files[file]), will_download=not path.exists())
        if not path.exists():
            print(f"<{file}>", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[file])
            (path.parents[2 + file.count("/")] / "refs").mkdir(exist_ok=True)
            (path.parents[2 + file.count("/")] / "refs/main").write_text("a" * 40)
        return str(path)

    def listing(name, **options):
        if not files:
            raise ConnectionError("no route")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=x, size=len(files[x])) for x in files])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", listing)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(sources, "_ask_the_hub", sources._ask_the_hub.__wrapped__)
    return files


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("owner/repo", ["m-Q4_K_M.gguf"]),
        ("owner/repo:latest", ["m-Q4_K_M.gguf"]),
        ("hf.co/owner/repo:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("owner/repo:UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("owner/repo:F16", ["m-F16.gguf"]),
        ("owner/repo:IQ4_XS", ["m.iq4_xs.gguf"]),
        ("owner/repo:Q8_0", FILES[-2:]),
        ("owner/repo/m-BF16.gguf", ["m-BF16.gguf"]),
        ("https://huggingface.co/owner/repo/blob/main/m-BF16.gguf", ["m-BF16.gguf"]),
    ],
)
def test_names_on_the_hub(repository, name, expected):
    repository |= dict.fromkeys(FILES, b"")
    assert list(find_source(name).gguf) == expected
    assert all(path.is_file() for path in loading.weight_files(name))


def test_names_that_say_too_little(repository, tmp_path):
    with pytest.raises(kvfold.InvalidInput, match="owner/repo: no route"):
        find_source("owner/repo:Q4_K_M")
    repository |= dict.fromkeys(FILES, b"")
    with pytest.raises(kvfold.InvalidInput, match=r"Say which.*m-BF16, m-F16"):
        find_source("owner/repo:Q4_K")
    for name in ("one-Q4_K_M.gguf", "another-Q4_K_M.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(kvfold.InvalidInput, match="Say which"):
        find_source(str(tmp_path))
    assert find_source(f"{tmp_path}:one-Q4_K_M").gguf == ("one-Q4_K_M.gguf",)
    for name in ("gone.gguf", "models/gone.gguf", "./gone", "~/gone"):
        with pytest.raises(kvfold.InvalidInput, match="not a folder or a file"):
            find_source(name)


def test_a_download_is_announced_once_and_then_needs_no_connection(repository, ggufs, capsys, monkeypatch):
    repository |= {"m-Q8_0.gguf": (content := (ggufs / "llama.gguf").read_bytes()), "m-F16.gguf": b"x" * 10**6}
    with monkeypatch.context() as patch, pytest.raises(kvfold.InvalidInput, match="of memory"):  # noqa: PT012
        patch.setattr(room, "free_memory", lambda device: 1000)
        kvfold.load("owner/repo:Q8_0")
    assert not capsys.readouterr().err
    kvfold.load("owner/repo:Q8_0")
    notice, fetched = capsys.readouterr().err.splitlines()
    assert notice.startswith(f"Downloading {len(content) / 1000:.1f} kB of owner/repo")
    assert fetched == "<m-Q8_0.gguf>"
    repository.clear()
    assert kvfold.load("owner/repo:Q8_0")[0].config.model_type == "llama"


def test_only_the_weights_that_are_used_are_downloaded(repository, capsys):
    index = b'{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}'
    repository |= {"config.json": b"{}", "model.safetensors.index.json": index, "m-Q4_K_M.gguf": b""}
    repository |= dict.fromkeys(("one.safetensors", "two.safetensors", "consolidated.safetensors"), b"x" * 1000)
    assert [path.name for path in loading.weight_files("owner/repo")] == ["one.safetensors", "two.safetensors"]
    _, notice, *fetched = capsys.readouterr().err.splitlines()
    assert (notice[:18], fetched) == ("Downloading 2.0 kB", ["<one.safetensors>", "<two.safetensors>"])


@pytest.mark.parametrize(("flags", "bits"), [([], 8), (["--weights", "int4"], 4), (["--model", DEFAULT_MODEL], None)])
def test_the_default_model_has_8_bits_on_a_cpu(cli, chat_model, monkeypatch, flags, bits):
    def find(name):
        assert name == DEFAULT_MODEL == "HuggingFaceTB/SmolLM3-3B"
        return find_source(chat_model)

    def attach(model):
        loaded.append(model)
        return kvfold.attach(model)

    loaded = []
    monkeypatch.delenv("KVFOLD_MODEL")
    monkeypatch.setattr(loading, "find_source", find)
    monkeypatch.setattr(loading, "find_adapter", lambda name: None)
    monkeypatch.setattr(loading, "attach", attach)
    assert cli("ask", "-q", "When?", "--max-new-tokens", 1, "--device", "cpu", *flags, stdin="At six.")[0] == 0
    assert getattr(loaded[0].model.layers[0].mlp.up_proj, "bits", None) == bits
    assert Path(loaded[0].name_or_path) == Path(chat_model)
