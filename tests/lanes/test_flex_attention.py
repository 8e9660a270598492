"""`flex_attention`, against dense attention on the CPU."""

import warnings

import pytest
import torch
from attention_references import modded_attention
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing import assert_close

from support import buckets, new_programs, to, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
eager_and_compiled = pytest.mark.parametrize(
    "prepare", [lambda function: function, torch.compile], ids=["eager", "compiled"]
)


@pytest.fixture(autouse=True)
def forget_graphs():
    """Eager `flex_attention` goes through Dynamo too, which allows a function only eight graphs."""
    torch.compiler.reset()


def operands(queries, keys, batch=2, dtype=torch.float32):
    shapes = (batch, 4, queries, 8), (batch, 2, keys, 8), (batch, 2, keys, 6)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def window(batch, head, query, key):
    return (key <= query) & (query - key < 100)


def mask_for(mask_mod, query, key, batch=None, heads=None, **options):
    """Makes the lists of blocks on the CPU, which is quicker than compiling for each shape."""
    lengths = query.size(2), key.size(2)
    return create_block_mask(mask_mod, batch, heads, *lengths, "cpu", **options).to("tpu")


def check_mask(mask_mod, inputs, tolerance=1e-4, **options):
    mask = mask_for(mask_mod, *inputs[:2], **options)
    flex = with_gradients(lambda *x: flex_attention(*x, block_mask=mask, enable_gqa=True))
    dense = with_gradients(lambda *x: modded_attention(*x, mask_mod=mask_mod)[0])
    actual, expected = flex(*to("tpu", inputs)), dense(*(x.float() for x in inputs))
    assert actual[0].dtype == inputs[0].dtype
    assert_close(to("cpu", actual), expected, atol=tolerance, rtol=tolerance, check_dtype=False)


@eager_and_compiled
def test_captured_tensors_and_the_logsumexp_have_gradients(prepare):
    def loss(attend, query, key, value, slopes, bias, temperature, documents):
        def score_mod(score, batch, head, row, column):
            score = (score * temperature).tanh() + slopes[head] * (column - row) / 50
            return score + bias[head, (row - column).abs() // 8] + bias[0, column % 3]

        def mask_mod(batch, head, row, column):
            return (documents[batch, row] == documents[batch, column]) & (column <= row)

        out, logsumexp = attend(query, key, value, score_mod, mask_mod)
        return out + logsumexp[..., None].sin()

    def flex(query, key, value, score_mod, mask_mod):
        mask = create_block_mask(mask_mod, 2, None, 300, 300, "tpu")
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        out, extra = prepare(flex_attention)(query, key, value, score_mod, mask, **options)
        return out, extra.lse

    documents = torch.arange(300) // torch.tensor([[270], [100]])
    inputs = *operands(300, 300), torch.randn(4), torch.randn(4, 38), torch.tensor(0.7), documents
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_tpu: a compiled graph")
        actual = with_gradients(lambda *x: loss(flex, *x))(*to("tpu", inputs))
    expected = with_gradients(lambda *x: loss(modded_attention, *x))(*inputs)
    assert_close(to("cpu", actual), expected, atol=3e-4, rtol=3e-4)


@pytest.mark.whole_lane
@pytest.mark.parametrize("block_size", [(48, 20), 600])
def test_masks_differ_by_head_and_hide_whole_rows(block_size):
    def mask_mod(batch, head, query, key):
        return (key + 200 * head < query) & (key % 400 < 350)

    check_mask(mask_mod, operands(650, 700, batch=1), heads=4, BLOCK_SIZE=block_size)


@pytest.mark.whole_lane
def test_padding_does_not_reach_the_results():
    with buckets("poisoned"):
        check_mask(window, operands(261, 270, batch=3, dtype=torch.bfloat16), tolerance=6e-2)


def test_only_listed_blocks_are_read_and_a_batch_may_share_its_keys():
    query, (_, key, value) = operands(1, 1)[0], operands(1, 1024, batch=1)
    pages = torch.tensor([[6, 1], [3, 2]], dtype=torch.int32)
    rows = (pages[..., None] * 128 + torch.arange(128)).flatten(1)
    expected = modded_attention(query, *(x[0, :, rows].transpose(0, 1) for x in (key, value)))[0]
    value[:, :, 512:768] = torch.nan
    columns = torch.nn.functional.pad(pages, (0, 6)).view(2, 1, 1, 8)
    mask = BlockMask.from_kv_blocks(torch.full((2, 1, 1), 2).int(), columns, seq_lengths=(1, 1024))
    inputs = to("tpu", (query, key, value))
    assert_close(flex_attention(*inputs, None, mask.to("tpu"), enable_gqa=True).cpu(), expected)


@pytest.mark.whole_lane
@eager_and_compiled
def test_autocast_and_the_greatest_scores(prepare):
    query, key, value = (torch.randn(1, 20, 2, 8).transpose(1, 2) for _ in range(3))
    with torch.autocast("tpu"):
        inputs = to("tpu", (query, key, value))
        out, extra = prepare(flex_attention)(*inputs, return_aux=AuxRequest(max_scores=True))
    assert (out.dtype, out.stride()) == (torch.bfloat16, query.stride())
    expected = modded_attention(query, key, value)[0], (query @ key.mT).amax(-1) / 8**0.5
    assert_close(to("cpu", (out.float(), extra.max_scores)), expected, atol=3e-2, rtol=3e-2)


def test_a_score_function_may_have_its_own_backward_and_custom_ops():
    @torch.library.custom_op("flex_test::shrink", mutates_args=())
    def shrink(x: torch.Tensor) -> torch.Tensor:
        return x.tanh()

    shrink.register_fake(torch.empty_like)

    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return shrink(x)

        @staticmethod
        def backward(ctx, grad):
            return grad

    def score_mod(score, batch, head, row, column):
        return StraightThrough.apply(score) * (head + 1)

    inputs, flex = operands(9, 9), torch.compile(flex_attention)
    actual = with_gradients(lambda *x: flex(*x, score_mod, enable_gqa=True))(*to("tpu", inputs))
    expected = with_gradients(lambda *x: modded_attention(*x, score_mod)[0])(*inputs)
    assert_close(to("cpu", actual), expected)

    x, scale = (torch.ones(shape, device="tpu", requires_grad=True) for shape in ((1, 1, 9, 8), 1))
    with pytest.raises(RuntimeError, match="cannot also capture a tensor that requires grad"):
        flex(x, x, x, lambda *arguments: score_mod(*arguments) * scale[0])


@pytest.mark.whole_lane
def test_transformers_can_choose_it():
    from tiny_models import tiny_decoder

    model, tokens = tiny_decoder(use_cache=False), torch.randint(1, 64, (2, 20))
    mask = torch.arange(20) < torch.tensor([[20], [13]])
    expected = model(tokens, mask).logits[mask]
    model.to("tpu").set_attn_implementation("flex_attention")
    assert_close(model(*to("tpu", (tokens, mask))).logits.cpu()[mask], expected)


def test_bad_indices_and_masks_raise():
    x, table = torch.ones(2, 2, 16, 8).tpu(), torch.ones(15).tpu()
    with pytest.raises(RuntimeError, match="flex_attention: a bad index"):
        flex_attention(x, x, x, lambda score, batch, head, row, column: score + table[row]).cpu()
    with pytest.raises(RuntimeError, match="block mask is for a batch of 3"):
        flex_attention(x, x, x, block_mask=mask_for(window, x, x, batch=3))
    assert_close(flex_attention(x, x, x), x)


@pytest.mark.whole_lane
@pytest.mark.alone
def test_other_lengths_compile_nothing():
    def attend(length):
        inputs = operands(length, length, batch=1)
        mask = mask_for(window, *inputs[:2])
        out = flex_attention(*to("tpu", inputs), block_mask=mask, enable_gqa=True)
        assert_close(out.cpu(), modded_attention(*inputs, mask_mod=window)[0])

    for length in (390, 400, 410, 420):
        attend(length)
    before = new_programs()
    attend(433)
    assert new_programs() == before


@pytest.mark.whole_lane
@pytest.mark.mesh("all", small=True)
def test_on_a_mesh():
    def mask_mod(batch, head, query, key):
        return key <= query + 40 * batch

    check_mask(mask_mod, operands(300, 300, batch=8), batch=8)
