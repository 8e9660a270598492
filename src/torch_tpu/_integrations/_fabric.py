"""Lightning Fabric chooses its device as Lightning's trainer does, under other names."""

from typing import Any

from torch_tpu._integrations._lightning import adapt_connector, without_device_ids


def adapt(module: Any) -> None:
    def named_precision(connector: Any) -> str:
        return "" if connector._precision_instance else str(connector._precision_input)

    ddp = module.STRATEGY_REGISTRY["ddp"]["strategy"]
    device_ids = without_device_ids(ddp._determine_ddp_device_ids)
    adapt_connector(module, module._Connector, module.ACCELERATOR_REGISTRY, named_precision)
    ddp._determine_ddp_device_ids = device_ids
