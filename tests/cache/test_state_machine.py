"""Random use of the store, against dense tensors."""

import gc

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from oracle import FORMATS, assert_no_leaks, dense_attention, relative_error

import kvfold

LAYERS, HEADS, WIDTH = 2, 2, 16
picks = st.integers(0, 1000)
has_sequences = precondition(lambda self: self.dense)


class Store(RuleBasedStateMachine):
    backend = "cpu"

    @initialize(format=st.sampled_from(FORMATS), limit=st.sampled_from([None, 40_000, 150_000]))
    def create(self, format, limit):
        torch.manual_seed(0)
        self.kv = kvfold.PagedKVCache(LAYERS, HEADS, WIDTH, format, max_bytes=limit, backend=self.backend)
        self.rounding = 3e-2 if format == "int4" else 1e-3
        self.loss = {"exact": 0, "int8": 0.02}.get(format, 0.3)
        self.limit, self.dense = limit, {}

    def pick(self, number):
        return list(self.dense)[number % len(self.dense)]

    @rule()
    def allocate(self):
        self.dense[self.kv.allocate_sequence()] = [torch.zeros(2, HEADS, 0, WIDTH)] * LAYERS

    @has_sequences
    @rule(
        number=picks, counts=st.lists(st.sampled_from([0, 1, 2, 15, 16, 17, 63, 64, 65, 130]), min_size=1, max_size=3)
    )
    def append(self, number, counts):
        seq = self.pick(number)
        for layer, count in enumerate(counts):
            data = torch.randn(2, HEADS, count, WIDTH)
            try:
                self.kv.append(layer % LAYERS, seq, *data)
            except kvfold.OutOfPages:
                return
            self.dense[seq][layer % LAYERS] = torch.cat([self.dense[seq][layer % LAYERS], data], 2)

    @has_sequences
    @rule(number=picks)
    def fork(self, number):
        self.dense[self.kv.fork_sequence(self.pick(number))] = list(self.dense[self.pick(number)])

    @has_sequences
    @rule(number=picks, cut=st.sampled_from([0, 1, 5, 64, 65, 1000]))
    def truncate(self, number, cut):
        seq = self.pick(number)
        length = max(0, max(data.shape[2] for data in self.dense[seq]) - cut)
        self.kv.truncate(seq, length)
        self.dense[seq] = [data[:, :, :length] for data in self.dense[seq]]

    @has_sequences
    @rule(number=picks)
    def free(self, number):
        self.kv.free_sequence(seq := self.pick(number))
        del self.dense[seq]

    @has_sequences
    @rule(layer=st.integers(0, LAYERS - 1))
    def attend(self, layer):
        queries = [torch.randn(2 * HEADS, 1 + seq % 3, WIDTH) for seq in self.dense]
        outputs = self.kv.attend(layer, list(self.dense), queries)
        for seq, query, output in zip(self.dense, queries, outputs, strict=True):
            assert relative_error(output, dense_attention(query, *self.kv.get_kv(layer, seq))) < self.rounding

    @invariant()
    def every_token_is_its_own(self):
        for seq, layers in self.dense.items():
            for layer, data in enumerate(layers):
                assert self.kv.seq_len(layer, seq) == data.shape[2]
                difference = torch.stack(self.kv.get_kv(layer, seq)) - data
                assert (difference.norm(dim=-1) <= self.loss * data.norm(dim=-1)).all()

    @invariant()
    def pages_are_accounted_for(self):
        assert_no_leaks(self.kv._pools, self.kv)
        assert self.limit is None or self.kv._pools.budget.used <= self.limit

    def teardown(self):
        for seq in self.dense:
            self.kv.free_sequence(seq)
        assert self.kv.nbytes == self.kv._pools.budget.used == 0


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_store_against_a_dense_model(name):
    gc.disable()  # pages must come back by reference counting alone
    try:
        machine = type("Machine", (Store,), {"backend": name})
        run_state_machine_as_test(machine, settings=settings(max_examples=20, stateful_step_count=30))
    finally:
        gc.enable()
