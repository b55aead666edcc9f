"""Schemas and grammars run in processes that they can end, but that end nothing else."""

import gc
import threading

import psutil
import pytest
import torch
from servers import HARMFUL_SCHEMAS, byte_tokenizer, soon

from kvfold import KVFoldError, Request
from kvfold.serving.grammar import BadGrammar, GrammarCompiler

TOKENIZER = byte_tokenizer()
WORDS = Request([1], grammar='start: "ab" | "cd"')


@pytest.fixture(scope="module")
def compiler():
    compiler = GrammarCompiler(TOKENIZER, len(TOKENIZER), [TOKENIZER.eos_token_id])
    yield compiler
    compiler.close()


def allowed(grammar):
    grammar.mask(scores := torch.zeros(len(TOKENIZER)))
    return TOKENIZER.decode(scores.isfinite().nonzero()[:, 0])


def workers(compiler):
    return psutil.Process(compiler._host[0].pid).children(recursive=True)


def test_choices_go_their_own_ways_in_one_process_that_ends_with_them(compiler):
    first, woken = compiler.compile(WORDS), threading.Event()
    second = first.copy()
    assert soon(lambda: not workers(compiler))
    assert first.is_ready(woken.set) or woken.wait(30)
    assert first.is_ready(woken.set)
    first.accept(TOKENIZER.convert_tokens_to_ids("a"))
    assert (allowed(first), allowed(second), first.is_complete) == ("b", "ac", False)
    first.accept(TOKENIZER.convert_tokens_to_ids("b"))
    assert (first.is_complete, second.is_complete, len(workers(compiler))) == (True, False, 2)
    del first, second
    gc.collect()
    assert soon(lambda: not workers(compiler))


def test_a_grammar_goes_on_from_a_prefill_and_ends_at_a_stop_token(compiler):
    start, [stop] = TOKENIZER.encode("a"), TOKENIZER.encode("<|im_start|>")
    grammar = compiler.compile(Request([1], grammar='start: "ab" "c"*', grammar_start=start, stop_token_ids=[stop]))
    assert allowed(grammar) == "b"
    grammar.accept(*TOKENIZER.encode("b"))
    assert allowed(grammar) == "c<|im_start|><|im_end|>"
    grammar.accept(stop)
    assert grammar.is_complete
    with pytest.raises(BadGrammar, match="does not fit"):
        compiler.compile(Request([1], grammar='start: "b"', grammar_start=start))


@pytest.mark.parametrize(("kind", "cause"), [("deep", "nested too deeply"), ("pattern", "128 MiB|2 seconds")])
def test_a_harmful_schema_is_refused_with_its_cause_and_the_others_go_on(compiler, kind, cause):
    other = compiler.compile(WORDS)
    other.accept(TOKENIZER.convert_tokens_to_ids("c"))
    with pytest.raises(BadGrammar, match=cause):
        compiler.compile(Request([1], json_schema=HARMFUL_SCHEMAS[kind]))
    assert allowed(other) == "d"


def test_a_stopped_process_holds_up_no_caller_and_a_lost_host_is_replaced(compiler):
    assert soon(lambda: gc.collect() is not None and not workers(compiler))
    grammar, woken = compiler.compile(WORDS), threading.Event()
    assert allowed(grammar) == "ac"
    assert soon(lambda: len(workers(compiler)) == 2)
    worker = workers(compiler)[1]
    worker.suspend()
    grammar.accept(TOKENIZER.convert_tokens_to_ids("a"))
    assert not grammar.is_ready(woken.set)
    worker.kill()
    assert woken.wait(30)
    with pytest.raises(KVFoldError, match="SIGKILL"):
        allowed(grammar)
    compiler._host[0].kill()
    compiler._host[0].wait()
    assert allowed(compiler.compile(WORDS)) == "ac"
