"""Measures jobs whose shapes change as real traffic's do, from an empty cache, against the CPU.

Each job runs in new processes: on the CPU, on the device with an empty cache, and on the device
again with that cache and other data. A time includes building the model, but not importing PyTorch.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import report
import torch
import transformers

VOCABULARY = 8192
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
NEW_TOKENS = 12


def build(options: Any, kind: str, **changes: int) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        num_hidden_layers=options.layers,
        pad_token_id=0,
        eos_token_id=None,
        initializer_range=0.1,
        **SIZES | changes,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return model.to(options.device, getattr(torch, options.dtype))


def tokens(shortest: int, longest: int) -> list[int]:
    return random.choices(range(1, VOCABULARY), k=random.randint(shortest, longest))


def sample(options: Any) -> Iterator[None]:
    """Samples from left-padded batches of 1 to 8 prompts, with top-p and a repetition penalty."""
    model = build(options, options.model).eval()
    for _ in range(20):
        prompts = [torch.tensor(tokens(4, 60)) for _ in range(random.randint(1, 8))]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
        model.generate(
            input_ids=ids.to(options.device),
            attention_mask=(ids != 0).long().to(options.device),
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            temperature=0.7,
            top_p=0.9,
            repetition_penalty=1.1,
        ).cpu()
        yield


def batching(options: Any) -> Iterator[None]:
    """Answers 3 to 8 requests at a time with transformers' continuous batching."""
    model = build(options, options.model).eval()
    greedy = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0, eos_token_id=-1
    )
    for _ in range(8):
        engine = transformers.ContinuousBatchingConfig(
            num_blocks=64, page_size=32, max_batch_tokens=128
        )
        requests = [tokens(4, 40) for _ in range(random.randint(3, 8))]
        answers = model.generate_batch(
            requests,
            generation_config=greedy,
            continuous_batching_config=engine,
            progress_bar=False,
        )
        # The engine logs a failure, and returns the requests that it has finished.
        lengths = [len(answer.generated_tokens) for answer in answers.values()]
        if lengths != [NEW_TOKENS] * len(requests):
            raise RuntimeError(f"{len(requests)} requests got answers of the lengths {lengths}")
        yield


def experts(options: Any) -> Iterator[None]:
    """Trains a mixture of 16 experts on one text at a time, of 33 to 128 tokens."""
    counts = {"num_experts": 16, "num_local_experts": 16, "num_experts_per_tok": 2}
    model = build(options, options.mixture, moe_intermediate_size=32, **counts)
    if options.loop:
        model.set_experts_implementation("eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(30):
        ids = torch.tensor([tokens(33, 128)]).to(options.device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        yield


JOBS = {job.__name__: job for job in (sample, batching, experts)}


def run_here(options: Any) -> dict[str, Any]:
    """Returns the job's seconds, and the compilations up to the end of each round."""
    if options.device == "tpu":
        import torch_tpu  # noqa: F401
    random.seed(options.seed)
    start, processor_start = time.perf_counter(), time.process_time()
    compilations = [
        torch.tpu.metrics()["compilations"] if options.device == "tpu" else 0
        for _ in JOBS[options.jobs[0]](options)
    ]
    return {
        "seconds": time.perf_counter() - start,
        "processor_seconds": time.process_time() - processor_start,
        "compilations": compilations,
    }


def run_apart(job: str, device: str, seed: int, cache: str) -> dict[str, Any]:
    # Of two values for one option, the later one holds.
    changes = ["--jobs", job, "--device", device, "--seed", str(seed)]
    output = subprocess.check_output(
        [sys.executable, __file__, *sys.argv[1:], *changes],
        env=os.environ | {"TORCH_TPU_CACHE_DIR": cache},
    )
    return json.loads(output.splitlines()[-1])


def row(job: str, seed: int) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        cpu = run_apart(job, "cpu", seed, cache)
        cold = run_apart(job, "tpu", seed, cache)
        second = run_apart(job, "tpu", seed + 1, cache)
    counts = cold["compilations"]
    return [
        job,
        f"{cpu['seconds']:.1f}",
        f"{cold['seconds'] / cpu['seconds']:.1f}",
        f"{cold['processor_seconds'] / cpu['processor_seconds']:.1f}",
        str(counts[-1]),
        str(counts[-1] - counts[len(counts) // 2 - 1]),
        str(second["compilations"][-1]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--model", default="llama", help="the architecture that generates")
    parser.add_argument("--mixture", default="qwen3_moe", help="the architecture with experts")
    parser.add_argument("--loop", action="store_true", help="over the experts, in Python")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seed", type=int, default=0, help="of the data")
    parser.add_argument("--device", help="runs the first job on this device alone, and prints JSON")
    options = parser.parse_args()
    if options.device:
        print(json.dumps(run_here(options)))
        return
    header = [
        "Job",
        "CPU, s",
        "Time / CPU's",
        "Processor time / CPU's",
        "Compilations",
        "In the second half",
        "In a second process",
    ]
    print(report.table(header, [row(job, options.seed) for job in options.jobs]))


if __name__ == "__main__":
    main()
