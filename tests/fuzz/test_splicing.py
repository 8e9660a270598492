"""Random StableHLO modules, through the code that splices them into programs.

`make fuzz` tries many more.
"""

import os
import random

import pytest
import torch

CASES = int(os.environ.get("FUZZ_CASES", "15"))
NOISE = [
    "}", "{", "module {", "func.func @main(", "-> tensor<9xf64>", "@helper", "#here", "//",
    r"\"", r"\\", r"\0A", "tensor<", "attributes {", "д", "a = 1, ", "!vector",
]  # fmt: skip
NAMES = ["helper", "op0", "main_", "a.b", "x$y", "_", '"op0"', '"with space"', '"д}"', '"a\\"b"']


def random_module(choose, factor):
    """Returns a module, in a random spelling, whose main function multiplies by `factor`."""

    def either(*options):
        return choose.choice(options)

    def noise():
        return " ".join(choose.choices(NOISE, k=3))

    def gap():
        return either(" ", "  ", "\n", "\t", "\r\n", f" // {noise()}\n")

    def attributes():
        return either(
            "{}",
            "{a.b}",
            f'{{a.b = "{noise()}"}}',
            "{a.b = {c = [1, {d}]}}",
            "{a.b = dense<1> : tensor<2xi8>}",
            '{"a.b c" = 1}',
        )

    name, kind = either(*NAMES), either("tensor<3xf32>", "tensor<3xf32>", "!vector")
    place = either("", "loc(#here)", f'loc("{noise()}":1:2)')
    result = either(kind, f"({kind})", f"({kind} {attributes()})")
    functions = [
        f"""func.func{gap()}{either("", "public ")}@main(%x:{gap()}{kind}
            {either("", attributes())} {place})
            {gap()}->{gap()}{result} {either("", f"attributes {attributes()}")}{gap()}{{{gap()}
          %y = {either("call", "func.call")} @{name}(%x) : ({kind}) -> {kind} {place}{gap()}
          return %y : {kind}{gap()}}} {place}""",
        f"""func.func {either("", "private ", "public ")}@{name}(%x: {kind}) -> {kind} {{
          %c = stablehlo.constant dense<{factor}.0> : {kind}
          %y = stablehlo.multiply %x, %c {either("", attributes())} : {kind}
          return %y : {kind}{gap()}}}""",
    ]
    choose.shuffle(functions)
    text = "\n".join(functions)
    if either(False, True):
        keyword = either("module", "builtin.module")
        options = either("", f"attributes {attributes()}")
        text = f"{keyword} {either('', '@' + name)} {options}{gap()}{{{text}{gap()}}} {place}"
    location = f'#here = loc("{noise()}":3:4)'
    before, after = either((location, ""), ("", location))
    parts = [gap(), "!vector = tensor<3xf32>", before, text, after]
    return "".join(part + either("\n", " ") for part in parts)


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.usefixtures("exact_shapes")
def test_two_modules_in_one_program_keep_their_meaning(seed):
    choose = random.Random(seed)
    double, triple = (torch.tpu.stablehlo_op(random_module(choose, n)) for n in (2, 3))
    x = torch.tensor([1.0, 2, 3]).tpu()
    assert (triple(double(x + 1)) - 1).tolist() == [11, 17, 23]
    assert torch.tpu.metrics()["executions"] == 1


@pytest.mark.parametrize("seed", range(CASES))
def test_a_damaged_module_is_refused_or_means_what_it_did(seed):
    choose = random.Random(seed)
    intact, x = random_module(choose, 2), torch.tensor([1.0, 2, 3]).tpu()
    for _ in range(10):
        start = choose.randrange(len(intact))
        end = start + choose.choice([0, 1, 5, len(intact)])
        text = intact[:start] + choose.choice(["", "\0", '"', *NOISE]) + intact[end:]
        if "dense<2.0>" not in text:
            continue
        try:
            result = torch.tpu.stablehlo_op(text)(x).tolist()
        except (ValueError, TypeError, RuntimeError):
            continue
        assert result == [2, 4, 6], text
