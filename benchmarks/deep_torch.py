"""transformers' Llama, unchanged, and long loops. Each step ends by waiting for the device."""

from typing import Any

import torch
from deep_sizes import NEW_TOKENS, PROMPT_LENGTH, Size, parse
from torch import nn
from torch_backends import Step
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache


def optimize(count: int) -> Step:
    weights = [nn.Parameter(torch.randn(8, 8).to("tpu")) for _ in range(count)]
    optimizer = torch.optim.AdamW(weights)

    def step(_: int) -> float:
        for weight in weights:
            weight.grad = torch.randn(8, 8).to("tpu")
        optimizer.step()
        return weights[-1].sum().item()

    return step


def fill(count: int) -> Step:
    def step(_: int) -> float:
        out, row = torch.zeros(count, 256, device="tpu"), torch.randn(256).to("tpu")
        for i in range(count):
            out[i] = row * i
        return out.sum().item()

    return step


def loop_over_cell(count: int) -> Step:
    cell = nn.GRUCell(8, 8).to("tpu")

    def step(_: int) -> float:
        x, state = torch.randn(count, 2, 8).to("tpu"), torch.zeros(2, 8, device="tpu")
        for time in range(count):
            state = cell(x[time], state)
        state.sum().backward()
        return cell.bias_hh.grad.sum().item()

    return step


def lstm(count: int) -> Step:
    layer = nn.LSTM(8, 8).to("tpu")

    def step(_: int) -> float:
        layer(torch.randn(count, 2, 8).to("tpu"))[0].sum().backward()
        return layer.bias_hh_l0.grad.sum().item()

    return step


def stack(count: int) -> Step:
    return lambda _: torch.stack([torch.randn(4).to("tpu") for _ in range(count)]).sum().item()


LOOPS = {"opt": optimize, "fill": fill, "rnn": loop_over_cell, "lstm": lstm, "stack": stack}


def llama(layers: int, size: Size) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.inner,
        num_hidden_layers=layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


class Deep:
    """The modes are "eager", "compiled" and "replayed" on the device, and "cpu"."""

    def __init__(self, mode: str) -> None:
        import torch_tpu  # noqa: F401

        self.mode, self.device = mode, "cpu" if mode == "cpu" else "tpu"
        if mode == "cpu":
            torch.set_num_threads(1)

    def prepare(self, workload: str) -> Step:
        torch.manual_seed(0)
        kind, _, count = workload.partition("-")
        if kind in LOOPS:
            # The compiler's own start is the same at every size, and would hide the growth.
            (torch.ones(1, device="tpu") + 1).item()
            return LOOPS[kind](int(count))
        job, layers, size = parse(workload)
        model = llama(layers, size).to(self.device)
        if self.mode == "compiled":
            model.forward = torch.compile(model.forward)
        if job == "train":
            return self.train(model, torch.randint(1, size.vocabulary, (size.batch, size.tokens)))
        decode = self.decode_by_replay if self.mode == "replayed" else self.generate
        return decode(model.eval(), torch.randint(1, size.vocabulary, (1, PROMPT_LENGTH)))

    def train(self, model: Any, batch: torch.Tensor) -> Step:
        replays = self.mode == "replayed"
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, capturable=replays, foreach=True)
        ids = batch.to(self.device)
        graph = torch.tpu.TPUGraph()
        losses = []

        def train_once() -> torch.Tensor:
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        def step(index: int) -> float:
            ids.copy_(batch)
            if replays and index == 1:
                with torch.tpu.graph(graph):
                    losses[:] = [train_once()]
            if replays and index > 0:
                graph.replay()
            else:
                losses[:] = [train_once()]
            if self.device == "tpu":
                torch.tpu.synchronize()
            return losses[0].item()

        return step

    def generate(self, model: Any, prompt: torch.Tensor) -> Step:
        def step(_: int) -> Any:
            ids = prompt.to(self.device)
            return model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=NEW_TOKENS,
                do_sample=False,
                cache_implementation="static" if self.mode == "compiled" else None,
            ).tolist()

        return step

    def decode_by_replay(self, model: Any, prompt: torch.Tensor) -> Step:
        """Replays the prompt's graph and then the token's, as JAX calls its two programs."""
        cache = StaticCache(model.config, max_cache_len=PROMPT_LENGTH + NEW_TOKENS)
        ids, token = prompt.to("tpu"), torch.zeros(1, 1, dtype=torch.long, device="tpu")

        @torch.no_grad()
        def advance(inputs: torch.Tensor) -> None:
            token.copy_(model(inputs, cache=cache).logits[:, -1:].argmax(-1))

        prefill, decode = torch.tpu.TPUGraph(), torch.tpu.TPUGraph()

        def step(index: int) -> list[int]:
            if index == 0:
                advance(ids)
                with torch.tpu.graph(prefill):
                    cache.reset()
                    advance(ids)
                with torch.tpu.graph(decode):
                    advance(token)
            ids.copy_(prompt)
            tokens = []
            for graph in [prefill] + [decode] * (NEW_TOKENS - 1):
                graph.replay()
                tokens.append(token.item())
            return tokens

        return step

    def compilations(self) -> int:
        return torch.tpu.metrics()["compilations"]

    def peak_device_bytes(self, step: Step) -> None:
        return None
