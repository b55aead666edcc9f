"""torch.compile traces a decoding step as one graph, which serves a history of any length."""

import copy

import pytest
import torch
from models import assert_close, assert_same, build, generate, logits, pair, prompt

import kvfold


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def recording():
    """kvfold's operators in each graph, and a backend that lists them."""

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "kvfold" in str(node.target)])
        return graph

    graphs = []
    return graphs, backend


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_generate_compiles_one_graph_for_any_history(family):
    model, (graphs, backend) = copy.deepcopy(pair(family)[1]), recording()
    if family == "deepseek_v3":
        model = kvfold.attach(build(family, first_k_dense_replace=2))  # its experts are not kvfold's to trace
    ids, mask = prompt(76, 2), torch.ones(2, 76, dtype=torch.long)
    mask[1, :9] = 0
    cases = [(ids, mask, 8), (ids[:, :13], mask[:, :13], 5)]
    expected = [generate(model, x, kvfold.Cache(model, "exact"), real, new) for x, real, new in cases]
    model.compile(backend=backend, fullgraph=True)
    for (x, real, new), wanted in zip(cases, expected, strict=True):
        assert_same(generate(model, x, cache := kvfold.Cache(model, "exact"), real, new), wanted)
        assert cache.stats().runner == "transformers"
    assert graphs == [["kvfold.attend", "kvfold.append"] * 2]
    assert not hasattr(kvfold.detach(model)._compiled_call_impl, "tracer")


def test_a_wrapped_model_decodes_in_one_graph_while_a_policy_evicts():
    model, (graphs, backend), parts = pair("llama")[1], recording(), prompt(70).split([58, *[1] * 12], 1)
    results = []
    for each in (model, torch.compile(model, backend=backend)):
        cache = kvfold.Cache(model, "exact", evict=kvfold.H2O(budget=64))
        results.append(torch.cat([logits(each, part, cache) for part in parts], 1))
        assert cache.stats().tokens_held < 66
    assert_close(*results)
    assert graphs == [["kvfold.attend", "kvfold.append"] * 2]


def test_the_operators_pass_opcheck():
    model, checked = kvfold.attach(build("llama", num_hidden_layers=1)), []
    logits(model, prompt(20), cache := kvfold.Cache(model))

    def check(*_):
        queries, keys, values = torch.randn(1, 1, 8, 16).transpose(1, 2).split([4, 2, 2], 1)
        arguments = queries, keys.clone(), values.clone(), torch.randn(4), 0, False, 0.25, 0.0
        checked.extend(torch.library.opcheck(torch.ops.kvfold.attend.default, arguments).values())
        checked.extend(torch.library.opcheck(torch.ops.kvfold.append.default, (torch.zeros(()), *arguments)).values())

    model.model.embed_tokens.register_forward_hook(check)
    logits(model, prompt(1), cache)
    assert checked == ["SUCCESS"] * 8
    with pytest.raises(kvfold.InvalidInput, match="only in a pass"):
        torch.ops.kvfold.attend(*torch.zeros(3, 1, 2, 1, 16), None, 0, False, 1.0, 0.0)
