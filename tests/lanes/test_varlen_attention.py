"""`varlen_attn` over packed documents and over a paged cache."""

import random
import warnings

import pytest
import torch
from attention_references import offsets_of, packed_attention
from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out
from torch.testing import assert_close

from support import buckets, counted, hidden, new_programs, to, with_gradients
from torch_tpu import _C

CAUSAL = (-1, 0)
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 6e-2, torch.float16: 1e-2}


def tokens(count, heads=2, width=8):
    return torch.randn(count, heads, width)


def attend(query, key, value, query_offsets, key_offsets, window=CAUSAL, longest=0, **options):
    operands = query, key, value, query_offsets, key_offsets, longest, longest
    return varlen_attn(*operands, window_size=window, enable_gqa=True, **options)


def assert_near(actual, expected, dtype=torch.float32):
    tolerance = TOLERANCES[dtype]
    assert_close(to("cpu", actual), expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def check_documents(queries, keys, window=CAUSAL, dtype=torch.float32, function=attend):
    operands = tokens(sum(queries), 4), tokens(sum(keys)), tokens(sum(keys))
    operands = [x.to(dtype) for x in operands]
    offsets = offsets_of(queries), offsets_of(keys)
    expected = with_gradients(lambda *x: packed_attention(*x, *offsets, window=window)[0])
    actual = with_gradients(lambda *x: function(*x, window, max(keys)))
    results = actual(*to("tpu", (*operands, *offsets)))
    assert results[0].dtype == dtype
    assert_near(results, expected(*(x.float() for x in operands)), dtype)


@pytest.mark.parametrize(
    ("window", "dtype"),
    [((-1, -1), torch.float32), (CAUSAL, torch.bfloat16), ((70, 3), torch.float16)],
)
def test_documents_match_dense_attention(window, dtype):
    lengths = [1, 300, 0, 64, 129, 65, 7]
    check_documents(lengths, lengths, window, dtype)


@pytest.mark.whole_lane
def test_the_last_query_is_at_the_last_key():
    check_documents([1, 140, 5, 9, 1], [200, 300, 2, 0, 1], (130, 0))


@pytest.mark.whole_lane
def test_padding_does_not_reach_the_results():
    with buckets("poisoned"):
        check_documents([3, 131, 1], [3, 131, 1])
        check_pages([1, 5, 1], [130, 9, 2])


@pytest.mark.whole_lane
def test_a_document_does_not_depend_on_its_neighbours():
    x = tokens(200)
    x[:30] = x[170:] = torch.nan
    offsets = torch.tensor([0, 30, 170, 190])
    together = with_gradients(attend)(*to("tpu", (x, x, x, offsets, offsets)))
    alone = attend(*to("tpu", (x[30:170],) * 3 + (offsets_of([140]),) * 2))
    out, grads = to("cpu", together)
    assert out[30:170].equal(alone.cpu())
    assert all(grad[30:170].isfinite().all() for grad in grads)
    # No document has the last tokens.
    assert all(result[190:].eq(0).all() for result in (out, *grads))


@pytest.mark.whole_lane
@pytest.mark.alone
def test_other_lengths_compile_nothing():
    def step(seed):
        generator = random.Random(seed)
        cuts = sorted(generator.sample(range(1, 390), generator.randint(4, 6)))
        lengths = torch.tensor([0, *cuts, 400 + seed]).diff().tolist()
        check_documents(lengths, lengths)

    for seed in range(5):
        step(seed)
    before = new_programs()
    for seed in range(5, 10):
        step(seed)
    assert new_programs() == before


@pytest.mark.whole_lane
@pytest.mark.usefixtures("exact_shapes")
def test_compiled_attention_is_one_program_whatever_the_longest_length():
    compiled = torch.compile(lambda q, *rest: attend(q * 1, *rest) * 1, fullgraph=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for lengths in ([10, 30], [15, 25]):
            check_documents(lengths, lengths, function=compiled)
        before = new_programs(), counted("executions")
        check_documents([38, 2], [38, 2], function=compiled)
    assert (new_programs(), counted("executions")) <= (before[0], before[1] + 3)


def paged(queries, keys, page_size=16, dtype=torch.float32):
    """Returns packed operands, and a cache of them in which all else is NaN, with its table."""
    needed = [-(-count // page_size) for count in keys]
    query, key, value = (tokens(sum(n), h).to(dtype) for n, h in ((queries, 4), *[(keys, 2)] * 2))
    table = torch.full((len(keys), max(needed) + 2), -1, dtype=torch.int32)
    slots = []
    pages = torch.randperm(sum(needed) + 3).split([*needed, 3])
    for row, own, count in zip(table, pages, keys, strict=False):
        row[: len(own)] = own
        slots.append((own[:, None] * page_size + torch.arange(page_size)).flatten()[:count])
    caches = torch.full((2, sum(needed) + 3, page_size, 2, 8), torch.nan, dtype=dtype)
    caches.flatten(1, 2)[:, torch.cat(slots)] = torch.stack([key, value])
    return (query, key, value), [cache.clone() for cache in caches], table


def check_pages(queries, keys, window=CAUSAL, page_size=16, dtype=torch.float32):
    operands, caches, table = paged(queries, keys, page_size, dtype)
    offsets = offsets_of(queries), offsets_of(keys)
    expected = packed_attention(*(x.float() for x in operands), *offsets, window=window)
    options = to("tpu", {"seqused_k": torch.tensor(keys).int(), "block_table": table})
    arguments = to("tpu", (operands[0], *caches, offsets[0]))
    actual = attend(*arguments, None, window, return_aux=AuxRequest(lse=True), **options)
    assert_near(actual, expected, dtype)


@pytest.mark.parametrize(
    ("window", "page_size", "dtype"),
    [(CAUSAL, 16, torch.float32), ((140, 0), 256, torch.bfloat16), ((-1, -1), 5, torch.float32)],
)
def test_a_paged_batch_mixes_prefills_and_decodes(window, page_size, dtype):
    queries = [1, 150, 1, 0, 1, 3, 1, 1, 1, 1]
    keys = [300, 150, 1, 40, 128, 270, 129, 17, 0, 500]
    check_pages(queries, keys, window, page_size, dtype)


@pytest.mark.whole_lane
def test_a_cache_without_pages_uses_the_start_of_each_slot():
    query, key, value = tokens(4), tokens(300), tokens(300)
    used = torch.tensor([140, 20])
    is_used = (torch.arange(150) < used[:, None]).flatten()
    key[~is_used] = value[~is_used] = torch.nan
    offsets = offsets_of([1, 3])
    out = torch.empty_like(query).tpu()
    arguments = to("tpu", (query, key, value, offsets, offsets_of([150, 150])))
    varlen_attn_out(out, *arguments, 3, 150, scale=0.2, seqused_k=used.tpu())
    expected = packed_attention(
        query, key[is_used], value[is_used], offsets, offsets_of(used.tolist()), scale=0.2
    )
    assert_near(out, expected[0])


def peak_of(step):
    """Returns how many bytes the step's second run takes."""
    step()
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    step()
    return torch.tpu.max_memory_reserved() - before


@pytest.mark.usefixtures("no_garbage", "exact_shapes")
@pytest.mark.parametrize("prepare", [lambda step: step, torch.compile], ids=["eager", "compiled"])
def test_a_step_writes_and_reads_the_cache_without_a_copy(prepare):
    keys, values = (torch.zeros(8192, 16, 2, 8, device="tpu") for _ in range(2))
    x, offsets = tokens(3), offsets_of([3])
    expected = packed_attention(x, x, x, offsets, offsets, window=CAUSAL)[0]

    @prepare
    def step(x, offsets, slots, table):
        keys.view(-1, 2, 8).index_copy_(0, slots, x)
        values.index_put_((slots // 16, slots % 16), x)
        return attend(x, keys, values, offsets, None, seqused_k=offsets[1:], block_table=table)

    inputs = to("tpu", (x, offsets, 8000 * 16 + torch.arange(3), torch.tensor([[8000, 3]])))
    assert peak_of(lambda: assert_near(step(*inputs), expected)) < keys.nbytes / 8


def test_a_step_reads_what_it_has_written_to_a_bfloat16_cache():
    cache = torch.zeros(12, 16, 2, 8, dtype=torch.bfloat16, device="tpu")
    x, offsets, table = to("tpu", (tokens(1).bfloat16(), offsets_of([1]), torch.tensor([[9]])))
    cache[table[0], offsets[:1]] = x
    cache[8, :2] = x
    out = attend(x, cache, cache, offsets, None, seqused_k=offsets[1:], block_table=table)
    assert out.equal(x) and cache[8, 1:2].equal(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": [0, 3, 2]}, "cu_seq_q must not decrease.* -1"),
        ({"offsets": [0, 1, 9]}, "cu_seq_q has the offset 9"),
        ({"used": [5, 9]}, "seqused_k has the length 9"),
        ({"used": [-2, 3]}, "seqused_k has the length -2"),
        ({"used": [5]}, "for 2 sequences, seqused_k must have 2 elements"),
        ({"table": [[0, 3], [2, -1]]}, "block_table names page 3"),
        ({"table": [[0, -1], [2, -1]]}, "block_table names page -1"),
    ],
)
@pytest.mark.parametrize(
    "upload", [lambda x: torch.tensor(x).tpu(), hidden], ids=["host", "device"]
)
def test_bad_lengths_and_tables_raise(change, message, upload):
    def run(offsets=(0, 1, 3), used=(5, 3), table=((0, 1), (2, -1))):
        query, cache = torch.ones(3, 2, 8).tpu(), torch.ones(3, 4, 2, 8).tpu()
        options = {"seqused_k": upload(used), "block_table": upload(table)}
        return attend(query, cache, cache, upload(offsets), None, **options).cpu()

    with pytest.raises((RuntimeError, IndexError), match=message):
        run(**change)
    assert_close(run(), torch.ones(3, 2, 8))


@pytest.mark.whole_lane
def test_the_flash_op_also_takes_a_batch_without_offsets():
    def flash(*operands):
        forward = torch.ops.aten._flash_attention_forward
        return forward(*operands, None, None, 5, 5, 0.0, True, False)[0]

    def dense(*operands):
        flat = [x.flatten(0, 1) for x in operands]
        return packed_attention(*flat, *[offsets_of([5] * 3)] * 2, window=CAUSAL)[0].unflatten(
            0, (3, 5)
        )

    operands = [torch.randn(3, 5, 2, 8) for _ in range(3)]
    assert_near(with_gradients(flash)(*to("tpu", operands)), with_gradients(dense)(*operands))


@pytest.mark.whole_lane
@pytest.mark.mesh("all", small=True)
def test_on_a_mesh():
    check_documents([200, 56], [200, 56], dtype=torch.bfloat16)
    check_pages([1, 6, 1], [130, 30, 32])


@pytest.mark.parametrize("count", [3, 200])
def test_a_write_into_a_bfloat16_cache_keeps_the_other_elements_and_all_if_it_fails(count):
    cache, x = torch.randn(300, 4, 2, 128).bfloat16(), torch.randn(count, 4, 128).bfloat16()
    slots, heads = torch.randperm(300)[:count], torch.randint(2, [count])
    on_device = cache.tpu()
    on_device[slots.tpu(), :, heads.tpu()] = x.tpu()
    cache[slots, :, heads] = x
    with pytest.raises((RuntimeError, IndexError), match="300"):
        on_device[hidden([300] * count), :, heads.tpu()] = -x.tpu()
        torch.tpu.synchronize()
    for array in (on_device, cache):
        array[:, 1:] = array[:, :-1].clone()
    assert on_device.cpu().equal(cache)


@pytest.mark.whole_lane
@pytest.mark.mesh("all")
@pytest.mark.usefixtures("exact_shapes")
@pytest.mark.parametrize(("heads", "dim"), [(8, 2), (3, 3)], ids=["by heads", "by width"])
def test_a_mesh_neither_gathers_nor_copies_a_split_cache(heads, dim):
    x, offsets = tokens(4, heads, 64), offsets_of([1, 3])
    expected = packed_attention(x, x, x, offsets, offsets, window=CAUSAL)[0]
    x, offsets, table = to("tpu", (x, offsets, torch.tensor([[200, 0], [7, 0]])))
    places = to("tpu", (torch.tensor([200, 7, 7, 7]), torch.tensor([0, 0, 1, 2])))

    def step(keys, values):
        keys[places] = values[places] = x
        options = {"seqused_k": offsets.diff(), "block_table": table}
        assert_near(attend(x, keys, values, offsets, None, **options), expected)

    def peak_with(pages):
        zeros = torch.zeros(pages, 16, heads, 64, device="tpu")
        caches = [_C.shard(zeros, [dim] * len(_C.mesh_sub_axes())) for _ in range(2)]
        return peak_of(lambda: step(*caches))

    small, large = peak_with(256), peak_with(2560)
    assert large <= small, (small, large)
