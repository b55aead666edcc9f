"""Settings by name, and a model that makes its own caches."""

import pytest
from models import pair, prompt

import kvfold


def test_a_setting_stands_for_the_arguments(tmp_path):
    model, setting, ids = pair("llama")[1], "int8,int4+snapkv:0.5", prompt(200)
    spelled = kvfold.Cache(model, ("int8", "int4"), kvfold.SnapKV(0.5), max_bytes="2MB")
    expected = kvfold.prefill(model, ids[:, :-1], spelled).stats()
    named = kvfold.Cache.from_setting(model, setting, max_bytes="2MB")
    assert kvfold.prefill(model, ids[:, :-1], named).stats() == expected
    assert kvfold.PrefixStore(tmp_path).prefill(model, ids, setting=setting, max_bytes="2MB").stats() == expected


def test_settings_that_are_refused():
    model = pair("llama")[1]
    for setting, options, cause in [(4, {}, "string"), ("int3", {}, "int3"), ("int4", {"format": "int8"}, "format=")]:
        with pytest.raises(kvfold.InvalidInput, match=cause):
            kvfold.Cache.from_setting(model, setting, **options)
    with pytest.raises(kvfold.InvalidInput, match="from_setting"):
        kvfold.Cache(model, "int4+kvzip:0.75")
