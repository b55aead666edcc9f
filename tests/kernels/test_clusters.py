"""Clustering, and the attention that reads clusters."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import ALL_FORMATS, DTYPES, dense_attention, relative_error

from kvfold import _native
from kvfold.backends import load_backend
from kvfold.backends.base import Asking, Plan, RowPlan, Softmax
from kvfold.cache.bundling import bundled, readable
from kvfold.cache.history import History
from kvfold.cache.pools import Pools
from kvfold.cache.spec import Geometry, LayerSpec
from kvfold.formats import clusters
from kvfold.formats.codecs import decode
from kvfold.formats.packing import unpack

CPU = torch.device("cpu")


def stored(keys, values, format="int8", latent=False):
    """An ordinary history of [heads, tokens, width], which may be bundled."""
    pair = (format, format) if isinstance(format, str) else format
    spec = LayerSpec.build(Pools("cpu"), Geometry.of(keys[None], values[None]), pair, latent=latent, sparse=True)
    history, slots = History.empty(spec, (0,)).reserve(keys.shape[1])
    spec.body.backend.prepare(Plan([keys.shape[1]], [RowPlan(0, (0,), [], slots)])).run(
        0, keys[None], values[None], True
    )
    return history


def attended(history, queries, keys, values, threshold, backend="cpu", **options):
    """The output [query heads, queries, width], and the keys that each stream skipped."""
    span, count = history.clusters and history.clusters.span(threshold, None), keys.shape[1]
    softmax = Softmax(len(keys), history.spec.latent, queries.shape[-1] ** -0.5, **options)
    output = torch.empty(1, count, len(queries), values.shape[-1])
    step = load_backend(backend, CPU).prepare(Plan([count], [RowPlan(0, (0,), history.spans(), [], (), span)]))
    step.run(0, keys[None], values[None], False, Asking(queries[None], output, None, softmax))
    return output[0].transpose(0, 1), span and span.skipped


def topical(heads, tokens, width, topics=24, noise=0.25):
    """Each token is near one of a few topics, in no order, and the offset drifts as it does under RoPE."""
    centres, drift = torch.randn(heads, topics, width), torch.linspace(0, 1, tokens)[:, None] * torch.randn(width)
    return centres[:, torch.randint(topics, (tokens,))] + drift + noise * torch.randn(heads, tokens, width)


def bundle_of(history):
    spec = history.spec
    pages = spec.body.memory.read(history.body.table.ids[:, :16].ravel())
    return pages, torch.zeros(len(pages) // 16, spec.summaries.allocator.page_bytes, dtype=torch.uint8)


@settings(max_examples=8)
@given(
    format=st.tuples(st.sampled_from(ALL_FORMATS), st.sampled_from(ALL_FORMATS)),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from(DTYPES),
    latent=st.booleans(),
)
def test_clustering_loses_no_bit_and_its_summaries_are_true(backend, format, widths, dtype, latent):
    torch.manual_seed(0)
    keys, values = (topical(1, 1100, width).to(dtype) for width in widths)
    history = stored(keys, values, format, latent)
    spec, (before, summaries) = history.spec, bundle_of(history)
    layout, summary, pages = spec.body.memory.layout, spec.summaries.memory.layout, before.clone()
    load_backend(backend, CPU).cluster(spec.body.memory, spec.summaries.memory, pages, summaries, latent)
    for other in ("cpu", "torch"):
        load_backend(other, CPU).uncluster(spec.body.memory, spec.summaries.memory, back := pages.clone(), summaries)
        assert torch.equal(back, before)

    members, spreads, profile = (x[0] for x in clusters.summary_parts(summary, summaries))
    assert sorted(members.tolist()) == list(range(1024))
    planes = [
        decode(x, unpack(x, before)).flatten(0, 1)[members.long()].view(64, 16, -1) for x in layout_planes(layout)
    ]
    for plane, tokens in zip(layout_planes(summary), planes, strict=True):
        means = decode(plane, unpack(plane, summaries))[0]
        assert relative_error(means, tokens.mean(1)) < (0.15 if plane.codec.is_narrow else 0.01)
    variances = torch.cat([planes[0], planes[1] * latent], -1).var(1, correction=0)
    assert relative_error(spreads, variances.sum(1).sqrt()) < 1e-3
    assert relative_error(profile, variances.sum(0) / variances.sum()) < 1e-3
    assert variances[:, : widths[0]].mean() < 0.7 * planes[0].flatten(0, 1).var(0).mean() or latent


def layout_planes(layout):
    return layout.keys, layout.values


@settings(max_examples=6)
@given(
    format=st.sampled_from([*ALL_FORMATS, ("int4", "int8"), ("exact", "int4")]),
    widths=st.sampled_from([(64, 64), (24, 40), (7, 5)]),
    group=st.sampled_from([1, 3, 4]),
    count=st.sampled_from([1, 2, 9, 25]),
    tokens=st.sampled_from([1200, 5300]),
    options=st.sampled_from(["", "latent", "softcap", "sinks"]),
)
def test_each_build_reads_what_the_reference_reads(build, format, widths, group, count, tokens, options):
    torch.manual_seed(0)
    heads = 1 if tokens > 2000 else 2
    keys, values = (topical(heads, tokens + count, width) for width in widths)
    plain = stored(keys[:, :tokens], values[:, :tokens], format, options == "latent")
    history, fresh = bundled(plain), (keys[:, tokens:], values[:, tokens:])
    queries = 3 * torch.randn(heads * group, count, widths[0] + widths[1] * (options == "latent"))
    given = {"softcap": {"softcap": 5.0}, "sinks": {"sinks": 8 + torch.randn(heads * group)}}.get(options, {})

    whole = [torch.cat(parts, 1) for parts in zip(plain.decode(), fresh, strict=True)]
    whole[0] = torch.cat(whole[::-1], -1) if options == "latent" else whole[0]
    output, skipped = attended(history, queries, *fresh, 0.0, **given)
    assert relative_error(output, dense_attention(queries, *whole, **given)) < 0.03
    assert not skipped.any()
    for threshold in (0.5, 1e30):
        (output, skipped), (expected, fewer) = (
            attended(history, queries, *fresh, threshold, backend, **given) for backend in ("cpu", "torch")
        )
        assert relative_error(output, expected) < 0.05
        assert np.abs(skipped - fewer).max() <= 0.02 * history.clustered
    assert skipped == pytest.approx(history.clustered)


@pytest.mark.parametrize("count", [1, 40])
def test_a_query_finds_its_few_keys_and_reads_little(backend, count):
    keys, values = topical(1, 4300 + count, 64), torch.randn(1, 4300 + count, 64)
    keys[0, 1234] = needle = 1.2 * torch.randn(64)
    plain = stored(keys[:, :4300], values[:, :4300])
    queries, fresh = (1.5 * needle + 0.3 * torch.randn(2, count, 64)), (keys[:, 4300:], values[:, 4300:])
    output, skipped = attended(bundled(plain), queries, *fresh, 0.3, backend)
    assert relative_error(output, attended(plain, queries, *fresh, 0)[0]) < 0.02
    assert relative_error(output[0, 0], values[0, 1234]) < 0.05
    assert skipped[0] > 0.7 * 4096


def test_unread_clusters_keep_their_mass(backend):
    keys, values = 0.01 * torch.randn(1, 2201, 16), torch.ones(1, 2201, 16)
    values[:, 2064:] = 0
    history = bundled(stored(keys[:, :2200], values[:, :2200]))
    output, skipped = attended(history, torch.randn(1, 1, 16), keys[:, 2200:], values[:, 2200:], 0.3, backend)
    assert skipped[0] == 2048
    assert output.mean() == pytest.approx(2064 / 2201, rel=0.01)


def test_results_do_not_depend_on_the_threads():
    keys, values = topical(2, 9300, 32), torch.randn(2, 9300, 32)
    queries, results, threads = 3 * torch.randn(8, 3, 32), [], torch.get_num_threads()
    for count in (1, 2):
        torch.set_num_threads(count)
        results.append(attended(bundled(stored(keys, values, "int4")), queries, keys[:, :3], values[:, :3], 0.3)[0])
    torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize("format", ["exact", "int4"])
def test_what_is_not_finite_shows_in_its_own_head_alone(backend, format):
    keys, values = topical(4, 1201, 16), torch.randn(4, 1201, 16)
    keys[0, 500, 3], values[1, 500, 3], keys[2, 16:1040] = torch.nan, torch.nan, 1.0
    history = bundled(stored(keys[:, :1200], values[:, :1200], format))
    output, _ = attended(history, torch.randn(4, 1, 16), keys[:, 1200:], values[:, 1200:], 0.3, backend)
    assert output.isnan().flatten(1).any(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("format", ["int4", "fp8_e4m3"])
def test_any_bytes_are_harmless(build, format):
    keys = torch.randn(1, 1201, 20)
    history = bundled(stored(keys[:, 1:], keys[:, 1:], format))
    for segment in history.clusters[:2]:
        ids = segment.table.ids.ravel()
        segment.pool.memory.write(ids, torch.randint(256, (len(ids), segment.pool.allocator.page_bytes)).byte())
    assert 0 <= attended(history, keys[:, :1], keys[:, :1], keys[:, :1], 0.3)[1][0] <= 1024
    assert readable(history.crop(1100)).clusters is None
    spec, pages = history.spec, history.clusters.read_bundle(0)[0]
    summaries = torch.zeros(1, spec.summaries.allocator.page_bytes, dtype=torch.uint8)
    spec.body.backend.cluster(spec.body.memory, spec.summaries.memory, pages, summaries, True)
    assert sorted(clusters.summary_parts(spec.summaries.memory.layout, summaries)[0][0].tolist()) == list(range(1024))


def test_wrong_shapes_are_refused():
    keys = torch.randn(1, 1200, 8)
    plain = stored(keys, keys)
    history, (pages, summaries) = bundled(plain), bundle_of(plain)
    pool, summary_pool = history.spec.body.memory.pool, history.spec.summaries.memory.pool
    for arguments in (
        (pool, pool, pages, summaries),
        (pool, summary_pool, pages[:15], summaries),
        (pool, summary_pool, pages, summaries[:, :64].contiguous()),
        (history.spec.precise.memory.pool, summary_pool, pages, summaries),
    ):
        with pytest.raises(ValueError, match="summaries"):
            _native.cluster(*arguments, False)
        with pytest.raises(ValueError, match="summaries"):
            _native.uncluster(*arguments)

    span, one = history.clusters.span(0.3, None), keys[None, :, :1]
    frozen = np.zeros(1, np.float32)
    frozen.flags.writeable = False
    for wrong, window in (
        (span._replace(skipped=np.zeros(0, np.float32)), 0),
        (span._replace(skipped=frozen), 0),
        (span._replace(summaries=span.pages), 0),
        (span._replace(pages=span.pages._replace(stops=np.array([960]))), 0),
        (span._replace(pages=span.pages._replace(starts=np.array([1024]))), 0),
        (span, 8),
    ):
        asking = Asking(one, torch.empty(1, 1, 1, 8), None, Softmax(1, False, 1.0, window=window))
        with pytest.raises(ValueError, match=r"skipped|summaries|whole bundles"):
            history.spec.body.backend.prepare(Plan([1], [RowPlan(0, (0,), [], [], (), wrong)])).run(
                0, one, one, False, asking
            )
