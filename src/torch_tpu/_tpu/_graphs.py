"""Capture and replay, in the spelling of ``torch.cuda``."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.accelerator import Graph
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from torch_tpu import _C

_pool_ids = itertools.count(1)


class TPUGraph(Graph):
    """Ops that are captured once, and then replayed without running their Python again.

    A replay reads the tensors that the capture read, with the values that they have by then, and
    writes the tensors that the capture wrote. It draws fresh random numbers.
    """

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global"
    ) -> None:
        """From here on, this thread's ops go into the graph and do not run."""
        self.graph_pool = pool or self.graph_pool
        super().capture_begin()

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Does nothing: a graph draws fresh numbers from every generator that it uses."""


@contextmanager
def graph(
    tpu_graph: Graph,
    pool: tuple[int, int] | None = None,
    stream: torch.Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Captures the block's ops into a graph. The other arguments make no difference on a TPU."""
    tpu_graph.graph_pool = pool or tpu_graph.graph_pool
    tpu_graph.capture_begin()
    try:
        yield
    except BaseException:
        tpu_graph.reset()
        raise
    tpu_graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    """Returns a label for a memory pool. Graphs keep no memory of their own, so they need none."""
    return 0, next(_pool_ids)


def is_current_stream_capturing() -> bool:
    """Returns whether this thread is capturing a graph."""
    return _C.is_capturing()


class _Graphed:
    """One callable's forward and backward passes, as two graphs."""

    def __init__(
        self, function: Any, samples: Sequence[Any], warm_ups: int, allow_unused: bool
    ) -> None:
        # The graphs get inputs of their own, so that a call never overwrites the samples.
        samples = pytree.tree_map_only(
            Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), samples
        )
        self.inputs = pytree.tree_leaves(samples)
        if not all(map(torch.is_tensor, self.inputs)):
            raise TypeError("make_graphed_callables: sample_args may hold only tensors")
        self.weights = list(function.parameters()) if isinstance(function, nn.Module) else []
        self.allow_unused = allow_unused

        for _ in range(warm_ups):
            outputs = pytree.tree_leaves(function(*samples))
            self._differentiate(outputs, [torch.zeros_like(output) for output in outputs])
        self.forward_graph, self.backward_graph = TPUGraph(), TPUGraph()
        with graph(self.forward_graph):
            self.outputs, self.structure = pytree.tree_flatten(function(*samples))
        self.output_grads = [torch.zeros_like(output) for output in self.outputs]
        with graph(self.backward_graph):
            # Keeping the saved tensors alive makes them outputs of the forward graph.
            self.grads = self._differentiate(self.outputs, self.output_grads)

    def _differentiate(self, outputs: list[Tensor], grads: list[Tensor]) -> list[Tensor | None]:
        """Returns a gradient or None for each input, and then for each weight."""
        sources = [*self.inputs, *self.weights]
        wanted = [source for source in sources if source.requires_grad]
        pairs = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
        if not pairs or not wanted:
            return [None] * len(sources)
        roots, seeds = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(
                roots, wanted, seeds, retain_graph=True, allow_unused=self.allow_unused
            )
        )
        return [next(found) if source.requires_grad else None for source in sources]

    def __call__(self, *arguments: Any) -> Any:
        replay: Callable[..., tuple[Tensor, ...]] = _Replay.apply
        outputs = replay(self, *pytree.tree_leaves(arguments), *self.weights)
        return pytree.tree_unflatten(outputs, self.structure)


class _Replay(torch.autograd.Function):
    # Results are cloned, so that a later replay does not change them. A clone shares its buffer.

    @staticmethod
    def forward(context: Any, graphed: _Graphed, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = tensors[: len(tensors) - len(graphed.weights)]
        expected = [(x.shape, x.dtype) for x in graphed.inputs]
        if (found := [(x.shape, x.dtype) for x in given]) != expected:
            raise ValueError(f"a graphed callable was made for {expected}, but got {found}")
        for static, tensor in zip(graphed.inputs, given, strict=True):
            static.data.copy_(tensor)
        graphed.forward_graph.replay()
        context.graphed = graphed
        outputs = tuple(output.detach().clone() for output in graphed.outputs)
        pairs = zip(outputs, graphed.outputs, strict=True)
        context.mark_non_differentiable(*(new for new, old in pairs if not old.requires_grad))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graphed = context.graphed
        for static, grad in zip(graphed.output_grads, grads, strict=True):
            static.copy_(grad)
        graphed.backward_graph.replay()
        return None, *(None if grad is None else grad.clone() for grad in graphed.grads)


def _graph_module(module: nn.Module, graphed: _Graphed) -> nn.Module:
    eager, captured_mode = module.forward, module.training

    def forward(*arguments: Any) -> Any:
        return (graphed if module.training == captured_mode else eager)(*arguments)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Callable[..., Any] | tuple[Callable[..., Any], ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: tuple[int, int] | None = None,
) -> Any:
    """Returns modules or functions whose forward and backward passes are replayed graphs.

    They take tensors of the shapes and dtypes of `sample_args`, and work within any eager code.
    For a tuple of callables, `sample_args` is a tuple with the arguments of each. As on CUDA, a
    callable keeps what its backward pass needs from its latest call only.
    """
    if torch.is_autocast_enabled("tpu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables needs autocast with cache_enabled=False")
    if isinstance(callables, tuple):
        return tuple(
            make_graphed_callables(one, samples, num_warmup_iters, allow_unused_input)
            for one, samples in zip(callables, sample_args, strict=True)
        )
    graphed = _Graphed(callables, sample_args, num_warmup_iters, allow_unused_input)
    return _graph_module(callables, graphed) if isinstance(callables, nn.Module) else graphed
