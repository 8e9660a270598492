"""A variant of the test plugin that only counts launches, so that a job of any size can run."""

import ctypes
from collections import Counter
from dataclasses import dataclass
from typing import Any

import pjrt_header
from gloo_plugin import STATELESS, Buffer, Plugin, words


@dataclass
class Program:
    stablehlo: str
    result_count: int


class IdlePlugin(Plugin):
    """It compiles nothing and runs nothing, and every value that the host reads is zero."""

    def __init__(self, coordinator: str, node: int, nodes: int) -> None:
        super().__init__(coordinator, node, nodes)
        self.launched: Counter[str] = Counter()

    def Client_Compile(self, args: Any) -> None:
        program = pjrt_header.struct("Program").from_address(args.program)
        stablehlo = ctypes.string_at(program.code, program.code_size).decode()
        results = stablehlo.partition("\n")[0].rpartition("->")[2]
        args.executable = self._hold(Program(stablehlo, results.count("tensor<")))

    def LoadedExecutable_Execute(self, args: Any) -> None:
        program = self._objects[args.executable]
        self.launched[program.stablehlo] += 1
        results = [self._hold(Buffer(self._ready)) for _ in range(program.result_count)]
        words(words(args.output_lists, 1)[0], len(results))[:] = results
        words(args.device_complete_events, 1)[0] = STATELESS

    def Buffer_ToHostBuffer(self, args: Any) -> None:
        ctypes.memset(args.dst, 0, args.dst_size)
        args.event = STATELESS
