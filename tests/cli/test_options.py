"""The flags that the commands share."""

import json

import pytest
import transformers as hf

import kvfold
from kvfold.hf.loading import load_model

TEXT = "The harbour opens at six. Boats leave every hour. " * 3


@pytest.fixture
def commands(tmp_path, chat_model):
    (tmp_path / "harbour.txt").write_text(TEXT)
    (tmp_path / "jobs.csv").write_text("file,question\nharbour.txt,When?\n")
    shared = "--model", chat_model, "--max-new-tokens", 16, "--json"
    return {
        "ask": ("ask", tmp_path / "harbour.txt", "-q", "When?", "--no-store", *shared),
        "batch": ("batch", tmp_path / "jobs.csv", "-o", tmp_path / "out.jsonl", *shared),
    }


def test_a_setting_is_its_flags(cli, commands):
    whole, parts = ["-s", "int4+snapkv:0.5"], ["--format", "int4", "--evict", "snapkv", "--compression-ratio", 0.5]
    one, other = (json.loads(cli(*commands["ask"], *flags)[1]) for flags in (whole, parts))
    assert (one["answer"], one["cache"]) == (other["answer"], other["cache"])
    assert one["cache"]["format"] == "int4"
    assert [json.loads(cli(*commands["batch"], *flags)[1])["resumed"] for flags in (whole, parts)] == [0, 1]


@pytest.mark.parametrize("command", ["ask", "batch"])
@pytest.mark.parametrize("flags", [["--format", "int8"], ["--adaptive"]])
def test_a_setting_and_one_of_its_flags_clash(cli, commands, command, flags):
    code, _, err = cli(*commands[command], "--setting", "int4", *flags)
    assert code == 2
    assert f"--setting cannot be combined with {flags[0]}" in err


def test_weights_are_quantised_as_by_the_function(cli, commands, chat_model, tmp_path):
    expected = kvfold.quantize_weights(hf.AutoModelForCausalLM.from_pretrained(chat_model), "int4").state_dict()
    loaded = load_model(chat_model, weights="int4").state_dict()
    assert loaded.keys() == expected.keys()
    assert all(loaded[name].equal(expected[name]) for name in expected)

    plain, quantised = (json.loads(cli(*commands["ask"], *flags)[1]) for flags in ([], ["--weights", "int4"]))
    assert plain["answer"] != quantised["answer"]
    assert cli(*commands["batch"], "--weights", "int4")[0] == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == quantised["answer"]
    assert cli(*commands["batch"])[0] == 1  # other weights give other answers, so it does not resume
    assert "Unknown format 'int3' for weights" in cli(*commands["ask"], "--weights", "int3")[2]


@pytest.mark.parametrize("flags", [[], ["--latent-ratio", 0.5]])
def test_calibrating_with_quantised_weights(cli, chat_model, tmp_path, flags):
    command = "calibrate", "--model", chat_model, "--calib-size", 1, "--sample-tokens", 64, *flags
    for name, more in (("plain", []), ("quantised", ["--weights", "int4"])):
        assert cli(*command, "-o", tmp_path / name, *more)[0] == 0
    plain, quantised = (
        [x.read_bytes() for x in sorted((tmp_path / n).glob("*.safetensors"))] for n in ("plain", "quantised")
    )
    assert plain != quantised
    assert list(map(len, plain)) == list(map(len, quantised))
