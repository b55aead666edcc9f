from pathlib import Path

from models import assert_same, generate, pair, prompt

import kvfold


def test_the_version_1_file_still_loads():
    """It holds full-rank bases that reverse the channels."""
    (stock, model), path = pair("llama"), Path(__file__).parent.parent / "data/latent-v1.safetensors"
    assert_same(generate(model, prompt(70), kvfold.Cache(model, "exact", latent=path)), generate(stock, prompt(70)))
