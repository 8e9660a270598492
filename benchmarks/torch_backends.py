"""Runs the workloads in PyTorch. `Cpu` has the shared code, and the other backends subclass it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from workloads import BATCHES, COSINE_STEPS, WORKLOADS, Formula, Generation, Training

Step = Callable[[int], Any]


class Cpu:
    device = "cpu"
    compiler = "inductor"

    def __init__(self, mode: str) -> None:
        self.mode = mode

    def prepare(self, name: str) -> Step:
        match WORKLOADS[name]:
            case Formula() as formula:
                return self.evaluate(formula)
            case Training() as training:
                return self.train(training)
            case generation:
                return self.generate(generation)

    def compile(self, function: Any) -> Any:
        is_wanted = self.mode.startswith("compiled")
        return torch.compile(function, backend=self.compiler) if is_wanted else function

    def end_step(self) -> None:
        """Waits for the optimizer, on backends where reading the loss does not wait for it."""

    def compilations(self) -> int | None:
        return None

    def peak_device_bytes(self, step: Step) -> int | None:
        return None

    def evaluate(self, formula: Formula) -> Step:
        function = self.compile(formula.function)
        inputs = [tensor.to(self.device) for tensor in formula.inputs]
        if inputs[0].numel() == 1:
            return lambda _: function(*inputs).item()
        return lambda _: function(*inputs).tolist()

    def train(self, training: Training) -> Step:
        model, batches = training.draw()
        model.to(self.device)
        forward = self.compile(model)
        optimizer = training.optimizer(model.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, COSINE_STEPS)

        def step(index: int) -> float:
            *inputs, targets = (tensor.to(self.device) for tensor in batches[index % BATCHES])
            is_mixed = training.in_bfloat16
            with torch.autocast(self.device, torch.bfloat16) if is_mixed else nullcontext():
                loss = training.loss(forward(*inputs), targets)
            loss.backward()
            if training.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), training.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            if training.has_schedule:
                schedule.step()
            self.end_step()
            return loss.item()

        return step

    def generate(self, generation: Generation) -> Step:
        model: Any = generation.model().to(self.device)
        model.forward = self.compile(model.forward)
        model.generation_config.eos_token_id = None
        prompt = generation.prompt()

        def step(_: int) -> Any:
            ids = prompt.to(self.device)
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=generation.new_tokens,
                do_sample=False,
                cache_implementation=generation.cache,
                # Given a static cache, transformers would compile by itself on some devices.
                disable_compile=True,
            )
            return output.cpu()[:, prompt.shape[1] :].tolist()

        return step


class Ours(Cpu):
    device = "tpu"
    compiler = "tpu"

    def __init__(self, mode: str) -> None:
        super().__init__(mode)
        import torch_tpu  # noqa: F401

    def compilations(self) -> int:
        return torch.tpu.metrics()["compilations"]

    def peak_device_bytes(self, step: Step) -> int:
        torch.tpu.reset_peak_memory_stats()
        step(0)
        return torch.tpu.max_memory_reserved()


class TorchTpu(Cpu):
    """Google's package, which has the same import name as ours."""

    device = "tpu"
    compiler = "tpu"

    def __init__(self, mode: str) -> None:
        super().__init__(mode)
        from torch_tpu import _loader
        from torch_tpu._internal import execution_mode

        # TorchTPU loads itself only where it finds a chip.
        if torch._C._get_privateuse1_backend_name() != "tpu":
            _loader._init_device("tpu")
        if mode.endswith("fused"):
            execution_mode.eager_mode = execution_mode.EagerMode.DEFER_AND_FUSE

    def end_step(self) -> None:
        torch.accelerator.synchronize()

    def compilations(self) -> int:
        return torch.tpu._get_cache_misses()


class TorchXla(Cpu):
    device = "xla"
    compiler = "openxla"

    def __init__(self, mode: str) -> None:
        super().__init__(mode)
        import torch_xla

        self.xla = torch_xla
        torch_xla.experimental.eager_mode(mode == "eager")

    def end_step(self) -> None:
        self.xla.sync(wait=True)

    def compilations(self) -> int:
        from torch_xla.debug import metrics

        found = map(metrics.metric_data, ("CompileTime", "EagerOpCompileTime"))
        return sum(data[0] for data in found if data)
