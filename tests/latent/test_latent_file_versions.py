from pathlib import Path

import pytest
import torch
from models import assert_same, generate, pair, prompt

import kvfold
from kvfold.storage.projections import load_projections, serialise_projections

DATA = Path(__file__).parent.parent / "data"


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_loads(version):
    """The samples hold full-rank bases that reverse the channels."""
    (stock, model), path = pair("llama"), DATA / f"latent-v{version}.safetensors"
    assert_same(generate(model, prompt(70), kvfold.Cache(model, "exact", latent=path)), generate(stock, prompt(70)))


def test_a_flipped_bit_is_refused(tmp_path):
    data = serialise_projections(load_projections(DATA / "latent-v1.safetensors"))
    header = 8 + int.from_bytes(data[:8], "little")
    for position in [*range(0, header, 3), *torch.randint(header, len(data), (100,)).tolist()]:
        damaged = bytearray(data)
        damaged[position] ^= 1
        (tmp_path / "file").write_bytes(damaged)
        with pytest.raises(kvfold.InvalidInput, match="checksum" if position >= header else "Cannot read latent"):
            load_projections(tmp_path / "file")
