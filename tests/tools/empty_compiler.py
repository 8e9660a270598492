"""Takes libtpu's place in the tests of what a plan does besides its estimates."""


class EmptyCompiler:
    """To it, every array and program is free."""

    memory_bytes = 1 << 34

    def __init__(self, topology):
        self.topology = topology

    def compile(self, stablehlo, optimization_level):
        return dict.fromkeys(["argument bytes", "temporary bytes", "code bytes"], 0)

    def close(self):
        pass
