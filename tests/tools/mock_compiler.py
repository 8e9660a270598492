"""Takes libtpu's place in the tests of plans, with estimates that follow from a program's text."""

import math
import re

TENSOR = re.compile(r"tensor<((?:\d+x)*)[a-z]+(\d+)>")
PRODUCT = re.compile(r"dot_general.*lhs_contracting_dimensions = \[(\d+)\].* : (.*)")
TILE = (8, 128)


def arrays_in(text):
    """Yields the shape of each tensor type, and the bytes of one of its elements."""
    for sizes, bits in TENSOR.findall(text):
        yield [int(size) for size in sizes.split("x")[:-1]], math.ceil(int(bits) / 8)


def stored_bytes(shape, itemsize):
    """As on a TPU, the last two dimensions are stored in whole tiles."""
    if len(shape) >= 2:
        tiled = [math.ceil(size / tile) * tile for size, tile in zip(shape[-2:], TILE, strict=True)]
        shape = [*shape[:-2], *tiled]
    return math.prod(shape) * itemsize


def bytes_in(text):
    return [stored_bytes(*array) for array in arrays_in(text)]


def flops_of(name, stablehlo):
    """Counts the products of a function, and of the functions that it calls."""
    body = stablehlo.partition(f"@{name}(")[2].partition("func.func")[0]
    flops = sum(flops_of(callee, stablehlo) for callee in re.findall(r"callee = @(\w+)", body))
    for dimension, types in PRODUCT.findall(body):
        left, _, result = (shape for shape, _ in arrays_in(types))
        flops += 2 * math.prod(result) * left[int(dimension)]
    return flops


class MockCompiler:
    """Gives every chip the memory of a v5e. A program that fits needs no temporaries."""

    memory_bytes = 16 << 30

    def __init__(self, topology):
        self.topology = topology

    def compile(self, stablehlo, device_ids, optimization_level):
        # The mock cannot partition, so it takes an equal share of the whole program.
        chips = len(device_ids) or 1
        assert (f"mhlo.num_partitions = {chips} " in stablehlo) == (chips > 1)
        signature = stablehlo.partition("\n")[0]
        arguments, _, results = signature.partition("->")
        argument_bytes, result_bytes = sum(bytes_in(arguments)), sum(bytes_in(results))
        largest = max(bytes_in(stablehlo.removeprefix(signature)), default=0)
        needed = (argument_bytes + largest) / chips
        if needed > self.memory_bytes:
            raise RuntimeError(f"The program ({needed / 2**30:.2f}G) exceeds available HBM")
        return {
            "argument bytes": argument_bytes / chips,
            "temporary bytes": 0,
            "code bytes": 0,
            "flops": flops_of("main", stablehlo) / chips,
            "bytes accessed": (argument_bytes + result_bytes) / chips,
        }

    def optimized_hlo(self):
        return None

    def close(self):
        pass
