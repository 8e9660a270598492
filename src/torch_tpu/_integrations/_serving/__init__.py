"""transformers' continuous batching, which is the engine of `transformers serve`.

On its own, that engine would size its cache from the host's memory, copy the cache at every write,
and give the model new shapes at every step. We keep its scheduler, and let it prepare each batch on
the host. The cache and the running of the model are ours.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from torch_tpu import _tpu
from torch_tpu._integrations._serving._attention import probe
from torch_tpu._integrations._serving._cache import Cache, blocks_that_fit
from torch_tpu._integrations._serving._requests import check_request
from torch_tpu._integrations._serving._runner import Runner

# transformers' own defaults are 8,192 and 1,024, and every doubling costs a round of compilations.
BATCH_TOKENS = 512
BATCH_REQUESTS = 128
# The CPU plugin's memory is the host's, which the rest of the machine needs too.
SHARE_OF_HOST_MEMORY = 0.2
# The runner has its own graphs and page tables, and recomputes a request that has lost its pages.
UNUSED_OPTIONS = {
    "use_cuda_graph": (False, False),
    "use_async_batching": False,
    "varlen_compile_config": None,
    "decode_compile_config": None,
    "max_blocks_per_request": 0,
    "cpu_offload_space": 0.0,
}


def _adjust(options: Any, given: Any, device: torch.device) -> None:
    """Replaces transformers' defaults by ours. `given` has the options as the user gave them."""
    vars(options).update(UNUSED_OPTIONS)
    if given.max_batch_tokens is None:
        options.max_batch_tokens = BATCH_TOKENS
    most_requests = given.max_requests_per_batch or BATCH_REQUESTS
    options.max_requests_per_batch = min(most_requests, options.max_batch_tokens)
    if given.max_memory_percent is None and "CPU plugin" in _tpu.get_device_name(device):
        options.max_memory_percent = SHARE_OF_HOST_MEMORY


def _new_cache(manager: Any) -> Cache:
    model, options = manager.model, manager.continuous_batching_config
    layers = probe(model, may_page=options.auto_switch_to_flash)
    if options.num_blocks is None and options.num_sectors is None:
        blocks = torch.tensor(blocks_that_fit(model, layers, options), device="cpu")
        options.num_blocks = int(manager.distributed_helper.tp_all_reduce_min(blocks, on_cpu=True))
    return Cache(model, layers, options)


def _new_processor(api: Any, manager: Any) -> Any:
    cache, options = _new_cache(manager), manager.continuous_batching_config
    config = manager.model.config.get_text_config()
    scheduler_type = api.SCHEDULER_MAPPING.get(options.scheduler_type, api.FIFOScheduler)
    scheduler = scheduler_type(cache, options.safety_margin, options.max_requests_per_batch)
    add_request = scheduler.add_waiting_request

    def add_if_sound(request: Any) -> None:
        check_request(request, config.vocab_size)
        add_request(request)

    scheduler.add_waiting_request = add_if_sound
    processor = api.ContinuousBatchProcessor(
        cache=cache,
        config=cache.config,
        generation_config=manager.generation_config,
        continuous_batching_config=options,
        logit_processor=manager.logit_processor,
        input_queue=manager.input_queue if manager.is_tp_driver else None,
        cancel_queue=manager.cancel_queue if manager.is_tp_driver else None,
        output_router=manager.output_router,
        background_thread_status=manager.background_thread_status,
        model_device=torch.device("cpu"),
        model_dtype=manager.model.dtype,
        scheduler=scheduler,
        distributed_helper=manager.distributed_helper,
    )
    processor.model_runner = Runner(processor)
    return processor


def adapt(api: ModuleType) -> None:
    manager = api.ContinuousBatchingManager
    start, choose_attention = manager.__init__, manager.switch_to_cb_friendly_attn
    get_processor = manager._get_batch_processor

    @functools.wraps(start)
    def init(
        self: Any,
        model: Any,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any = None,
    ) -> None:
        start(self, model, generation_config, continuous_batching_config, workload_hints)
        if model.device.type == "tpu":
            _adjust(self.continuous_batching_config, continuous_batching_config, model.device)

    @functools.wraps(choose_attention)
    def avoid_gpu_kernels(self: Any, model: Any, auto_switch_to_flash: bool = True) -> None:
        choose_attention(self, model, auto_switch_to_flash and model.device.type != "tpu")

    @functools.wraps(get_processor)
    def get_our_processor(self: Any) -> Any:
        if self.model.device.type != "tpu":
            return get_processor(self)
        if self.batch_processor is None:
            return _new_processor(api, self)
        if hasattr(self, "current_batch"):
            # The manager has run before, and the model may have changed since.
            self.batch_processor.cache.graphs.clear()
        return get_processor(self)

    manager.__init__ = init
    manager.switch_to_cb_friendly_attn = avoid_gpu_kernels
    manager._get_batch_processor = get_our_processor
