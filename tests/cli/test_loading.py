"""What the commands load: quantised weights, adapters and multimodal wrappers."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from models import assert_close, logits, prompt, save_chat_model, save_wrapper

import kvfold
from kvfold.hf.loading import load_model, load_tokenizer
from kvfold.text.tokens import encode_chat


def everything(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize(
    ("family", "stored", "dtype"),
    [
        ("gemma3_text", torch.bfloat16, "float32"),  # a buffer that is made in the model's dtype
        ("gpt2", torch.float32, "bfloat16"),
        ("deepseek_v3", torch.float32, "float16"),  # layers that are not quantised, and some kept in float32
        ("llama", torch.float16, "auto"),  # its config goes on saying float32
    ],
)
@pytest.mark.filterwarnings("ignore:.*in no linear layer")
def test_weights_are_quantised_as_if_converted_first(tmp_path, family, stored, dtype):
    config = Path(folder := save_chat_model(tmp_path, family), "config.json").read_text()
    hf.AutoModelForCausalLM.from_pretrained(folder, dtype=stored).save_pretrained(tmp_path / "stored")
    (tmp_path / "stored/config.json").write_text(config)
    loaded = everything(load_model(str(tmp_path / "stored"), dtype, "cpu", "int4"))
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "stored", dtype=dtype)
    torch.testing.assert_close(loaded, everything(kvfold.quantize_weights(plain, "int4")), rtol=0, atol=0)


def save_adapter(folder, base, kind=hf.AutoModelForCausalLM, **options):
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "lora_dropout": 0.5} | options
    model = peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(**options)).eval()
    model.save_pretrained(folder)
    return model


def test_an_adapter_is_applied(cli, chat_model, tmp_path):
    stock, ids = save_adapter(tmp_path / "lora", chat_model), prompt(12)
    assert_close(logits(load_model(str(tmp_path / "lora")), ids), logits(stock, ids))
    merged = kvfold.quantize_weights(stock.merge_and_unload(), "int8")
    assert_close(logits(load_model(str(tmp_path / "lora"), weights="int8"), ids), logits(merged, ids))

    command = "ask", "-q", "When?", "--max-new-tokens", 6, "--json", "--model"
    plain, tuned = (json.loads(cli(*command, name, stdin="At six.")[1]) for name in (chat_model, tmp_path / "lora"))
    assert (tuned["cache"]["reused_tokens"], tuned["answer"] != plain["answer"]) == (0, True)
    assert "is an adapter" in cli("calibrate", "--model", tmp_path / "lora", "-o", tmp_path / "out")[2]


def test_an_adapter_with_new_tokens(chat_model, tmp_path):
    tokenizer, base = load_tokenizer(chat_model), hf.AutoModelForCausalLM.from_pretrained(chat_model)
    tokenizer.add_tokens(["<new>"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    stock = peft.get_peft_model(base, peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]))
    stock.save_pretrained(tmp_path, save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path)
    ids = load_tokenizer(str(tmp_path))("a<new>", return_tensors="pt").input_ids
    assert ids.shape == (1, 2)
    assert_close(logits(load_model(str(tmp_path)), ids), logits(stock, ids))


def test_adapters_that_cannot_be_used(chat_model, tmp_path):
    def refusal(weights=None, **changes):
        path = tmp_path / "lora/adapter_config.json"
        path.write_text(json.dumps(config | changes))
        with pytest.raises(kvfold.KVFoldError) as caught:
            load_model(str(path.parent), weights=weights)
        return str(caught.value)

    save_adapter(tmp_path / "lora", chat_model)
    config = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert "names no model" in refusal(base_model_name_or_path=None)
    assert "not a folder" in refusal(base_model_name_or_path=str(tmp_path / "gone"))
    assert "does not fit" in refusal(base_model_name_or_path=save_chat_model(tmp_path / "deep", num_hidden_layers=3))
    assert "depends on it" in refusal(alora_invocation_tokens=[1], task_type="CAUSAL_LM")
    shutil.move(tmp_path / "lora/adapter_model.safetensors", tmp_path / "lora/adapter_model.bin")
    assert "pickles are never read" in refusal()


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_every_command_loads_a_multimodal_wrapper(cli, tmp_path, family):
    folder = save_wrapper(tmp_path / "model", family)
    tokenizer, stock = load_tokenizer(folder), hf.AutoModelForImageTextToText.from_pretrained(folder)
    ids = torch.tensor(
        [encode_chat(tokenizer, [{"role": "user", "content": "At six.\n\n--- End of the documents ---\n\nWhen?"}])]
    )
    expected = tokenizer.decode(stock.generate(ids, max_new_tokens=4)[0, ids.shape[1] :], skip_special_tokens=True)
    short = "--model", folder, "-s", "exact", "--max-new-tokens", 4
    assert json.loads(cli("ask", *short, "-q", "When?", "--json", stdin="At six.")[1])["answer"] == expected.strip()
    if family == "mistral3":  # the commands share one loader
        return
    (tmp_path / "jobs.csv").write_text("text,question\nAt six.,When?\n")
    cli("batch", tmp_path / "jobs.csv", "-o", tmp_path / "out", *short, "--weights", "int8", "--dtype", "bfloat16")
    assert "answer" in json.loads((tmp_path / "out").read_text())
    assert cli("eval", *short[:4], "--trials", 1, "--prompt-tokens", 200, "--scored-tokens", 1)[0] == 0
    assert cli("calibrate", *short[:2], "-o", tmp_path / "fp8", "--calib-size", 1, "--sample-tokens", 8)[0] == 0


def test_a_template_that_only_a_processor_has_and_that_wants_parts(chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}.{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.decode(encode_chat(tokenizer, [{"role": "user", "content": "Hello"}])) == "Hello."
