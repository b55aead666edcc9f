import json

import pytest
import torch
from models import logits, prompt, save_chat_model

import kvfold
from kvfold.hf.loading import load_model


@pytest.fixture
def calibrate(cli, chat_model, tmp_path):
    usual = "--model", chat_model, "-o", tmp_path / "fit", "--calib-size", 3, "--sample-tokens", 80
    return lambda ratio, *options: cli("calibrate", *usual, "--latent-ratio", ratio, *options)


def test_calibrate_writes_one_file_that_ask_uses(cli, calibrate, chat_model, tmp_path):
    code, out, _ = calibrate(0.5, "--json")
    assert (code, [path.name for path in (tmp_path / "fit").iterdir()]) == (0, ["latent.safetensors"])
    assert sum(map(sum, json.loads(out)["ranks"].values())) == 32

    def ask(*options):
        usual = "--model", chat_model, "--format", "exact", "--no-store", "--max-new-tokens", 8, "--json", "-q", "When?"
        return json.loads(cli("ask", *usual, *options, stdin="The harbour opens at six. " * 40)[1])

    whole = ask()
    assert ask("--latent", tmp_path / "fit")["cache"]["nbytes"] < 0.6 * whole["cache"]["nbytes"]
    assert "--overwrite" in calibrate(0)[2]
    (tmp_path / "fit/notes").write_text("Mine")
    assert calibrate(0, "--overwrite")[0] == 0
    assert (tmp_path / "fit/notes").read_text() == "Mine"
    assert ask("--latent", tmp_path / "fit/latent.safetensors")["answer"] == whole["answer"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_saved_latent_cache_resumes_bit_for_bit(calibrate, chat_model, tmp_path, dtype):
    assert calibrate(0.25, "--dtype", dtype)[0] == 0
    model = load_model(chat_model, dtype)
    cache = kvfold.prefill(model, prompt(200), kvfold.Cache(model, latent=tmp_path / "fit"), chunk_size=90)
    cache.save(tmp_path / "cache")
    loaded = kvfold.Cache.load(tmp_path / "cache", model)
    assert torch.equal(logits(model, prompt(3), loaded), logits(model, prompt(3), cache))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((1,), "below 1"), (("nan",), "below 1"), ((0.9,), "at most 0.75"), ((0.5, "--per-head"), "for FP8 scales")],
)
def test_bad_options_give_one_line_and_no_file(calibrate, tmp_path, arguments, message):
    code, _, err = calibrate(*arguments)
    assert (code, err.count("\n"), message in err, (tmp_path / "fit").exists()) == (1, 1, True, False)


def test_a_model_with_real_latents_is_refused(calibrate, tmp_path):
    assert "latents already" in calibrate(0.5, "--model", save_chat_model(tmp_path / "mla", "deepseek_v3"))[2]
