"""Checks that attention's time follows the visible scores, and that its memory follows the length.

Each figure is a ratio from this one run. A time is the least of several warm calls.
"""

import argparse
import os
import time
import timeit
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import torch_tpu  # noqa: F401

WINDOW, LENGTH = 256, 4096
HEADS, KEY_HEADS, WIDTH = 9, 3, 64
DECODES, PAGE, PAGES = 16, 256, 64


def offsets_of(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int().tpu()


def new_operands(length, dtype):
    """Returns a query, a key and a value of [1, head, token, width]."""
    shapes = [(1, heads, length, WIDTH) for heads in (4, 2, 2)]
    return [torch.randn(shape, dtype=dtype).tpu().requires_grad_() for shape in shapes]


def with_sdpa(length, window):
    return partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def with_flex(length, window):
    def is_near(batch, head, query, key):
        return (key <= query) & (query - key < window)

    mask = create_block_mask(is_near, None, None, length, length, "cpu") if window else None
    flex = torch.compile(flex_attention, dynamic=False)
    return partial(flex, block_mask=mask and mask.to("tpu"), enable_gqa=True)


def with_varlen(length, window):
    offsets, reach = offsets_of(length), (window - 1, 0) if window else (-1, -1)

    def attend(*operands):
        arguments = *(x[0].transpose(0, 1) for x in operands), offsets, offsets, length, length
        return varlen_attn(*arguments, window_size=reach, enable_gqa=True)

    return attend


def train(attend, operands):
    grads = torch.autograd.grad(attend(*operands).square().sum(), operands)
    torch.tpu.synchronize()
    return grads


def seconds_of(step, clock, repeats=2):
    step()
    return min(timeit.repeat(step, timer=clock, number=1, repeat=repeats))


def compare_windows(dtype, clock):
    print(f"Both passes at {LENGTH} tokens, with a window of {WINDOW} and with none:")
    operands = new_operands(LENGTH, dtype)
    for name, prepare in (("flex_attention", with_flex), ("varlen_attn", with_varlen)):
        near, full = (
            seconds_of(partial(train, prepare(LENGTH, window), operands), clock)
            for window in (WINDOW, None)
        )
        print(f"  {name}: {near * 1e3:.0f} ms / {full * 1e3:.0f} ms = {near / full:.2f}")


def decoding_step(pages, stretch, dtype):
    """Returns a step that stores one new token for each sequence, and attends from it."""
    lengths = torch.linspace(50, 200, DECODES).int() * stretch
    table = (torch.arange(DECODES)[:, None] * 4 + torch.arange(32)).int() % PAGES
    last = lengths.long() - 1
    places = table[range(DECODES), last // PAGE].tpu(), (last % PAGE).tpu()
    caches = [torch.zeros(pages, PAGE, KEY_HEADS, WIDTH, dtype=dtype, device="tpu") for _ in "kv"]
    query = torch.randn(DECODES, HEADS, WIDTH, dtype=dtype).tpu()
    arguments = query, *caches, offsets_of(*[1] * DECODES), None, 1, table.size(1) * PAGE
    options = {"seqused_k": lengths.tpu(), "block_table": table.tpu(), "enable_gqa": True}

    def step():
        for cache in caches:
            cache[places] = query[:, :KEY_HEADS]
        return varlen_attn(*arguments, **options).cpu()

    torch.tpu.synchronize()
    return step


def compare_caches(dtype, clock):
    print(f"A write and paged attention for {DECODES} decodes of 50 to 200 tokens:")
    step = decoding_step(PAGES, 1, dtype)
    first, usual = timeit.timeit(step, timer=clock, number=1), seconds_of(step, clock, 50)
    print(f"  {PAGES} pages: {usual * 1e3:.2f} ms, after a first call of {first:.2f} s")
    for name, pages, stretch in (
        ("10 times the cache", 10 * PAGES, 1),
        ("5 times the tokens", PAGES, 5),
    ):
        seconds = seconds_of(decoding_step(pages, stretch, dtype), clock, 50)
        print(f"  {name}: {seconds * 1e3:.2f} ms, or {seconds / usual:.2f} times as long")


def peak_bytes(prepare, length, dtype):
    attend, operands = prepare(length, WINDOW), new_operands(length, dtype)
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    train(attend, operands)
    return torch.tpu.max_memory_reserved() - before


def compare_memory(dtype, clock):
    print(f"Peak memory of both passes, at {2 * LENGTH} tokens and at {LENGTH}:")
    for name, prepare in (
        ("scaled_dot_product_attention", with_sdpa),
        ("flex_attention", with_flex),
        ("varlen_attn", with_varlen),
    ):
        short, long = (peak_bytes(prepare, n, dtype) / 2**20 for n in (LENGTH, 2 * LENGTH))
        print(f"  {name}: {long:.0f} MiB / {short:.0f} MiB = {long / short:.2f}")


def main():
    parts = {"windows": compare_windows, "caches": compare_caches, "memory": compare_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.processor_time else time.perf_counter

    # The first call is to compile, and the sizes are to stay as they are given.
    os.environ.update(TORCH_TPU_CACHE_DIR="off", TORCH_TPU_BUCKETS="off")
    print(torch.tpu.get_device_name(), options.dtype)
    for name in [options.only] if options.only else parts:
        parts[name](getattr(torch, options.dtype), clock)


if __name__ == "__main__":
    main()
