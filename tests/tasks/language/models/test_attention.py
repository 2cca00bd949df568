import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from pimm.models.sequence import (
    StreamPadding,
    TransformerShape,
    bucket_length,
    get_padding_stats,
    packed_attention,
    two_stream_attention,
)
from pimm.tasks.language.models import attention
from pimm.utils.packed import PackedSeqParams

SETTINGS = [
    pytest.param("cpu", torch.float32, 1e-5, id="cpu"),
    pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu, id="cuda"),
    pytest.param("cuda", torch.bfloat16, 1e-1, marks=pytest.mark.gpu, id="cuda flash"),
]


def inputs(rows, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, heads, 8, generator=generator).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]


def dense(query, key, value, mask):
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    return scaled_dot_product_attention(*heads_first, mask.to(query.device), enable_gqa=True).transpose(0, 1)


def assert_same(output, expected, leaves, tolerance):
    torch.testing.assert_close(output, expected, atol=tolerance, rtol=tolerance)
    ours, theirs = (torch.autograd.grad(x.sin().sum(), leaves) for x in (output, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def segments(lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))


@pytest.mark.parametrize(("device", "dtype", "tolerance"), SETTINGS)
@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, None), (True, 4)])
def test_equals_a_block_diagonal_mask(causal, window, device, dtype, tolerance):
    params = PackedSeqParams.from_lengths([5, 40, 1, 38, 16], [8, 40, 8, 40, 16])
    owner = segments([5, 3, 40, 1, 7, 38, 2, 16, 6])
    mask = owner[:, None] == owner
    if causal:
        mask = mask.tril().triu(1 - (window or len(owner)))
    qkv = inputs(len(owner), device, dtype)
    assert_same(packed_attention(*qkv, params, causal, window=window), dense(*qkv, mask), qkv, tolerance)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), SETTINGS)
@pytest.mark.parametrize(("und", "gen"), [([3, 0, 20, 4], [5, 6, 0, 30]), ([0], [4]), ([4], [0])])
@pytest.mark.parametrize("padding", [0, 3])
def test_two_streams_equal_their_rule_as_a_mask(und, gen, padding, device, dtype, tolerance):
    und_owner, gen_owner = segments([*und, padding]), segments([*gen, 0, padding])
    owner, split = torch.cat([und_owner, gen_owner]), len(und_owner)
    is_gen = torch.arange(len(owner)) >= split
    mask = (owner[:, None] == owner) & (is_gen[:, None] | torch.ones(len(owner), len(owner), dtype=torch.bool).tril())
    qkv = inputs(len(owner), device, dtype)
    outputs = two_stream_attention([x[:split] for x in qkv], [x[split:] for x in qkv], und, gen)
    assert_same(torch.cat(outputs), dense(*qkv, mask), qkv, tolerance)


def test_the_flash_kernel_is_called_with_the_same_rule(monkeypatch):
    """Stands in for the kernel by its documented meaning, since it exists on CUDA only."""

    def kernel(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size):
        assert cu_q.dtype == cu_k.dtype == torch.int32
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        mask = segments(cu_q.diff().tolist())[:, None] == segments(cu_k.diff().tolist())
        mask = mask if window_size[1] < 0 else mask.tril(window_size[1])
        return dense(query, key, value, mask if window_size[0] < 0 else mask.triu(-window_size[0]))

    def results():
        und, gen = inputs(12), inputs(9)
        return packed_attention(*und, [5, 6], window=3), *two_stream_attention(und, gen, [5, 6], [2, 4])

    expected = results()
    monkeypatch.setattr("pimm.utils.torch_compat.varlen_attn", lambda: kernel)
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    torch.testing.assert_close(results(), expected)


def test_costs_the_sum_of_squared_lengths(monkeypatch):
    pairs = []

    def counting(query, key, *args, **options):
        pairs.append(query.shape[0] * query.shape[2] * key.shape[2])
        return scaled_dot_product_attention(query, key, *args, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counting)
    lengths = [300, *range(16, 90)]
    packed_attention(*inputs(sum(lengths)), lengths)
    assert sum(pairs) < 1.3 * sum(length**2 for length in lengths) and len(pairs) < 12


@pytest.mark.parametrize("window", [None, 7])
def test_uneven_head_sizes_and_long_windows_build_no_attention_matrix(window, monkeypatch):
    monkeypatch.setattr(attention, "_WINDOW_QUERIES", 16)
    query, key, value = inputs(60)
    mask = torch.ones(60, 60, dtype=torch.bool).tril().triu(1 - (window or 60))
    with torch.profiler.profile(record_shapes=True) as profile:
        output = packed_attention(query, key, value[..., :5], [60], window=window)
    assert not [shape for event in profile.events() for shape in event.input_shapes if shape[-2:] == [60, 60]]
    assert_same(output, dense(query, key, value[..., :5], mask), [query, key, value], 1e-5)


def test_not_even_a_nan_crosses_between_samples():
    query, key, value = (x.detach() for x in inputs(12))
    key[7:] = value[7:] = torch.nan
    assert packed_attention(query, key, value, [3, 4, 5], causal=False)[:7].isfinite().all()


def test_lengths_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="take 13 positions"):
        packed_attention(*inputs(12), [6, 7])


def test_buckets():
    lengths = [0, 1, 2048, 2049, 4096, 4097, 8193, 16384, 16385]
    assert list(map(bucket_length, lengths)) == [0, 128, 2048, 2304, 4096, 4608, 9216, 16384, 18432]


def test_marks_belong_to_the_model_and_move_only_in_training():
    padding = StreamPadding()
    assert [padding(130, 5, True), padding(1, 300, True), padding(1, 1)] == [(256, 128), (256, 384), (128, 128)]
    assert padding.eval()(999, 1, True) == (1024, 384)
    marks = get_padding_stats()
    assert marks == dict(
        MAX_CAUSAL_LEN_IMAGE_BATCH=256,
        MAX_FULL_LEN_IMAGE_BATCH=384,
        MAX_CAUSAL_LEN_VIDEO_BATCH=128,
        MAX_FULL_LEN_VIDEO_BATCH=128,
    )
    fresh = StreamPadding(pad_to_longest=False)
    assert not any(get_padding_stats().values())
    fresh.load_state_dict(padding.state_dict())
    assert get_padding_stats(fresh) == marks and fresh(1, 1, True) == (128, 128)


def test_flops_equal_those_that_torch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    from pimm.tasks.language.models.blocks import TransformerLayer, rotary_angles

    shape = TransformerShape(layers=1, width=32, heads=4, kv_heads=2, head_size=8, mlp_width=48)
    layer, x = TransformerLayer(shape), torch.ones(12, 32)
    with FlopCounterMode(display=False) as counter:
        query, key, value = (
            x.repeat_interleave(4 // x.shape[1], 1) for x in layer.project(x, rotary_angles(x[:, 0], 8))
        )
        for queries, keys in ((5, 5), (7, 12)):
            scores = query[:queries].transpose(0, 1) @ key[:keys].permute(1, 2, 0)
            scores @ value[:keys].transpose(0, 1)
        layer.finish(x, query)
    assert shape.forward_flops([5], [7]) == counter.get_total_flops()
