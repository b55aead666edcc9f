"""A program written against the release keeps working."""

import json
from pathlib import Path

import pytest
from surface import flags, python_surface

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return python_surface() | flags()


def test_nothing_is_gone(today):
    assert sorted(RELEASED.keys() - today.keys()) == []


def test_calls_bind_as_they_did(today):
    for name, released in RELEASED.items():
        if name.startswith("kvfold "):
            continue
        assert (released is None) == (today[name] is None), name
        if released is not None:
            positional = [each for each in released if each[1].startswith("POSITIONAL")]
            assert today[name][: len(positional)] == positional, name
            assert all(each in today[name] for each in released), name
            added = [each for each in today[name] if each not in released]
            assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_flags_mean_what_they_did(today):
    for name, traits in today.items():
        if name.startswith("kvfold ") and name in RELEASED:
            assert traits == RELEASED[name], name
        elif name.startswith("kvfold ") and any(old.startswith(name.rpartition(" ")[0] + " -") for old in RELEASED):
            assert not traits[2], f"{name} is new and required"
