"""MQBench's name for torch's conversion to synchronized BN."""

from torch import nn

from fxquant.graph.sync.install import live_regions


def replace_bn_to_syncbn(model: nn.Module, process_group: object = None) -> nn.Module:
    """Replace every BN that trains, fused or not, by ``nn.SyncBatchNorm``, in place, and return the model."""
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model, process_group)
    list(live_regions(converted))  # Layers are fused with their new BNs now, rather than at the next call.
    return converted
