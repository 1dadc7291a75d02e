"""Two ranks on a machine that may have only one GPU.

NCCL refuses to share a GPU between ranks of one host, but takes ranks with different `NCCL_HOSTID`s
for different hosts. If that does not work here, the ranks use gloo on the GPU's tensors.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist

PROBE_SECONDS = 60


def environment(rank):
    if torch.cuda.device_count() > 1:
        return {"NCCL_SOCKET_IFNAME": "lo"}
    return {"NCCL_SOCKET_IFNAME": "lo", "NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1"}


@functools.cache
def backend():
    if torch.cuda.device_count() > 1:
        return "nccl"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        probes = []
        for rank in range(2):
            words = [sys.executable, __file__, str(rank), f"file://{folder}/store"]
            variables = os.environ | environment(rank) | {"GLOO_SOCKET_IFNAME": "lo"}
            probes.append(stack.enter_context(subprocess.Popen(words, env=variables)))
            stack.callback(probes[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            if not any(probe.wait(PROBE_SECONDS) for probe in probes):
                return "nccl"
    return "gloo"


if __name__ == "__main__":
    dist.init_process_group("nccl", sys.argv[2], rank=int(sys.argv[1]), world_size=2)
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    assert total.item() == 2
    dist.destroy_process_group()
