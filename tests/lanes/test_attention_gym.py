"""attention-gym's masks and score functions. `make test-attention` installs the package.

Each is built once for each device, and the CPU applies it to all scores at once.
"""

import warnings
from functools import partial

import pytest
import torch
from attention_references import offsets_of, softmax_attention
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.testing import assert_close

from support import to, with_gradients

pytestmark = [
    pytest.mark.whole_lane,
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]
eager_and_compiled = pytest.mark.parametrize(
    "prepare", [lambda function: function, torch.compile], ids=["eager", "compiled"]
)

BATCH, HEADS, KEY_HEADS, WIDTH = 2, 4, 2, 8
# This makes more than one tile, and a last block that is not whole.
LENGTH = 320


def integers(limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(limit))


def numbers(*shape):
    return integers(1000, *shape) / 500 - 1


def causal(batch, head, query, key):
    return key <= query


DOCUMENTS = offsets_of([100, 3, 190, 27])
# For each of attention-gym's functions, its arguments.
MASKS = {
    "batchify_mask_mod": (causal, 100),
    "generate_block_diffusion_mask": (LENGTH // 2, 16),
    "generate_dilated_sliding_window": (40, 3),
    "generate_doc_mask_mod": (causal, DOCUMENTS),
    "generate_global_sliding_window": (20, integers(50, LENGTH) == 0),
    "generate_jetspec_training_mask_mod": (30, 16),
    "generate_jetspec_tree_causal_mask_mod": (10, integers(2, LENGTH, LENGTH).bool().tril()),
    "generate_morton_natten": (16, 16, 5, 5),
    "generate_natten": (16, 20, 5, 3),
    "generate_packed_causal_doc_mask_mod": (DOCUMENTS,),
    "generate_prefix_lm_mask": (140,),
    "generate_shared_prefix_mask_mod": (DOCUMENTS, torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": (50,),
    "generate_spatial_head_mask_mod": (20, 5, 60, 2, True, 16),
    "generate_sta_mask_mod_2d": ((16, 16), (12, 12), (4, 4), 40),
    "generate_sta_mask_mod_3d": ((4, 8, 8), (2, 4, 6), (2, 2, 2), 40),
    "generate_temporal_head_mask_mod": (20, 5, 60, 1),
    "generate_tiled_natten": (16, 20, 5, 3, 4, 4),
    "generate_vision_cross_attention_mask_mod": (torch.tensor([[5, 90], [150, 300]]), LENGTH // 2),
    "generate_vsa_mask_mod": (integers(10, BATCH, HEADS, 10, 3), 32, integers(32, 10)),
}
PAIRS = BATCH, LENGTH, LENGTH
SCORES = [
    ("generate_activation_score_mod", ()),
    ("generate_alibi_bias", (HEADS,)),
    (
        "generate_graphormer_edge_bias",
        (numbers(HEADS, 2, 5), integers(5, *PAIRS, 2), integers(3, *PAIRS)),
    ),
    ("generate_graphormer_spatial_bias", (numbers(HEADS, 7), integers(7, *PAIRS))),
    (
        "generate_mla_rope_score_mod",
        (numbers(BATCH, HEADS, LENGTH, 4), numbers(BATCH, 1, LENGTH, 4), HEADS),
    ),
    ("generate_sandwich_bias", (HEADS, LENGTH, 16, torch.device)),
    ("generate_tanh_softcap", (2,)),
]


@pytest.fixture
def gym():
    import attn_gym

    # Dynamo allows `flex_attention` only eight graphs.
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_tpu: a compiled graph")
        yield attn_gym


def operands():
    return [torch.randn(BATCH, heads, LENGTH, WIDTH) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]


def on_all_scores(score_mod, scores):
    for dim in reversed(range(4)):
        score_mod = torch.vmap(score_mod, (0, *(0 if i == dim else None for i in range(4))))
    return score_mod(scores, *map(torch.arange, scores.shape))


def dense_attention(query, key, value, score_mod=None, mask_mod=None):
    key, value = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (key, value))
    scores = query @ key.mT * WIDTH**-0.5
    if score_mod:
        scores = on_all_scores(score_mod, scores)
    if mask_mod:
        scores = scores.where(create_mask(mask_mod, *scores.shape, "cpu"), -torch.inf)
    return softmax_attention(scores, value)[0]


def check_mask(attend, block_mask, mask_mod):
    inputs = operands()
    flex = with_gradients(partial(attend, block_mask=block_mask, enable_gqa=True))
    expected = with_gradients(partial(dense_attention, mask_mod=mask_mod))(*inputs)
    assert_close(to("cpu", flex(*to("tpu", inputs))), expected, atol=1e-4, rtol=1e-4)


def test_no_function_is_left_out(gym):
    offered = {name for name in (*dir(gym.masks), *dir(gym.mods)) if name.startswith("generate")}
    assert offered <= {*MASKS, *dict(SCORES)}


@eager_and_compiled
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_matches_dense_attention(gym, name, prepare):
    on_device, on_cpu = (getattr(gym.masks, name)(*to(d, MASKS[name])) for d in ("tpu", "cpu"))
    block_mask = prepare(create_block_mask)(on_device, BATCH, HEADS, LENGTH, LENGTH, "tpu")
    check_mask(prepare(flex_attention), block_mask, on_cpu)


@eager_and_compiled
def test_a_block_mask_of_chosen_blocks_matches_dense_attention(gym, prepare):
    chosen = torch.rand(BATCH, HEADS, 10, 10).topk(3).indices
    sizes = torch.tensor([32, 5] * 5)
    block_mask = gym.masks.create_vsa_block_mask(chosen.tpu(), 32, 10, sizes.tpu())
    mask_mod = gym.masks.generate_vsa_mask_mod(chosen, 32, sizes)
    check_mask(prepare(flex_attention), block_mask, mask_mod)


def test_the_approximate_softcap_matches_the_exact_one(gym):
    """It calls a custom op within an `autograd.Function`, which needs `torch.compile`."""
    inputs, softcap = operands(), gym.mods.generate_tanh_softcap
    flex = partial(torch.compile(flex_attention), score_mod=softcap(2, True), enable_gqa=True)
    expected = with_gradients(partial(dense_attention, score_mod=softcap(2)))(*inputs)
    assert_close(
        to("cpu", with_gradients(flex)(*to("tpu", inputs))), expected, atol=1e-4, rtol=1e-4
    )


@eager_and_compiled
@pytest.mark.parametrize(("name", "arguments"), SCORES, ids=[name for name, _ in SCORES])
def test_a_score_function_matches_dense_attention(gym, name, arguments, prepare):
    def results_of(attend, device):
        def run(query, key, value, *arguments):
            arguments = [device if x is torch.device else x for x in arguments]
            return attend(query, key, value, getattr(gym.mods, name)(*arguments))

        return to("cpu", with_gradients(run)(*to(device, (*inputs, *arguments))))

    inputs = operands()
    actual = results_of(partial(prepare(flex_attention), enable_gqa=True), "tpu")
    assert_close(actual, results_of(dense_attention, "cpu"), atol=3e-4, rtol=3e-4)
