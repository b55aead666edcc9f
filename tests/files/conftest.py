import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def ggufs(tmp_path_factory):
    """The folder of the files that tests/data/make_gguf.py had llama.cpp write."""
    folder = tmp_path_factory.mktemp("gguf")
    with tarfile.open(Path(__file__).parents[1] / "data" / "gguf.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder
