"""Fine-tunes a pretrained Llama, and continues prompts with it. `--steps 0` only generates."""

import sys
from collections.abc import Sequence

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from common import language
from common.decoder import Decoder
from common.job import Job, new_parser
from common.pretrained import load_weights, open_model

MODELS = {"small": "HuggingFaceTB/SmolLM2-135M-Instruct", "real": "meta-llama/Llama-3.1-8B"}
PROMPTS = ["In Python, a class is", "The capital of France is"]


def shard_weights(model: Decoder, mesh: DeviceMesh) -> None:
    """FSDP2: each rank has its own batch, and gathers a layer's weights when it needs them."""
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def split_layers(model: Decoder, mesh: DeviceMesh) -> None:
    """Tensor parallelism: the ranks share a batch, and each holds some heads of every layer."""
    if (heads := model.config.num_key_value_heads) % mesh.size():
        sys.exit(f"this model's {heads} key heads cannot be divided among {mesh.size()} ranks")
    columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
    plan = dict.fromkeys(columns.split(), ColwiseParallel())
    plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], RowwiseParallel())
    for layer in model.layers:
        parallelize_module(layer, mesh, plan)


def main(arguments: Sequence[str] | None = None) -> tuple[Job, list[str]]:
    parser = new_parser(__doc__, steps=10, batch_size=2)
    language.add_arguments(parser)
    parser.add_argument(
        "--parallel", choices=["fsdp", "tensor"], default="fsdp", help="under torchrun"
    )
    job = Job(parser, arguments)
    options = job.options

    model, tokenizer, folder = open_model(options.model or MODELS[options.size])
    is_tuned = options.steps > 0 or options.checkpoint is not None
    if not is_tuned:
        model.to(job.dtype)  # Only training needs the weights in float32.
    if job.ranks > 1:
        divide = shard_weights if options.parallel == "fsdp" else split_layers
        divide(model, init_device_mesh(job.device.type, (job.ranks,)))
    load_weights(model, folder, job.device)
    job.prepare(model, replicate=False)

    if is_tuned:
        language.fine_tune(job, model, model, tokenizer, 5e-5, options.parallel == "tensor")
    prompts = options.prompt or PROMPTS
    if not all(tokens := tokenizer(prompts).input_ids):
        sys.exit("a prompt is empty")
    job.print(prompts[0], end="")
    answers = language.generate(job, model, tokenizer, tokens)
    job.finish()
    return job, answers


if __name__ == "__main__":
    main()
