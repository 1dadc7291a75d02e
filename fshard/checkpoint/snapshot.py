"""The shards that this rank writes, copied so that training can go on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fshard.distributed import host_memory, pinned
from fshard.sharding import Sharded, local_tensor


def snapshot(leaves: Mapping[str, Any]) -> Callable[[], dict[str, Tensor]]:
    """A function that gives the copies. A GPU makes them in its turn, and the host goes on."""
    with torch.inference_mode(False), torch.no_grad():
        copies = {name: _copied(x) for name, x in leaves.items()}
    gpus = {x.device for x in map(local_tensor, leaves.values()) if x.is_cuda}
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def finished() -> dict[str, Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return finished


def _copied(leaf: Any) -> Tensor:
    x = local_tensor(leaf).detach()
    if isinstance(leaf, Sharded) and leaf.layout.offload and leaf.layout.offload.directory:
        return host_memory.duplicate(x, leaf.layout)
    if x.is_cuda:
        return pinned.empty(x, x.device, for_download=True).copy_(x, non_blocking=True)
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
