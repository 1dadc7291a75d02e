"""How long a plan's steps and collectives take on a cluster of GPUs, or on CPUs. It is a model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fshard.core.mesh import Axes, members
from fshard.distributed.connections import GPUS_PER_HOST
from fshard.plan.analysis.summary import FROM_HOST, TO_HOST, TRANSFERS, Collective, Step


class Gpu(NamedTuple):
    """An SXM card in a host of eight. Rates are per second, and the first six are its maker's."""

    half_flops: float
    float_flops: float
    memory_bytes: float
    nvlink_bytes: float
    """In one direction."""
    network_bytes: float
    """Of the one adapter that each GPU has."""
    host_bytes: float
    """Over PCIe, in each direction."""
    product_share: float
    """What large matrix products sustain of the peak."""
    attention_share: float
    """The same for attention: FlashAttention-2's, though an H100 mostly runs cuDNN's kernel."""


GPUS = {
    "a100": Gpu(312e12, 19.5e12, 2.04e12, 300e9, 25e9, 32e9, 0.8, 0.6),
    "h100": Gpu(989e12, 67e12, 3.35e12, 450e9, 50e9, 64e9, 0.7, 0.35),
    "h200": Gpu(989e12, 67e12, 4.8e12, 450e9, 50e9, 64e9, 0.7, 0.35),
}

_MEMORY_SHARE = 0.8
_STRIDED_MEMORY_SHARE = 0.45
NCCL_SHARE = 16 / 132
"""What NCCL's kernels take of a GPU's multiprocessors while they run."""
_LAUNCH_SECONDS = 5e-6
_NVLINK_SHARE = 390 / 450
"""Eight H100s gather at about 390 GB/s."""
_HOST_SHARE = 0.8
"""A round figure for copies to and from pinned memory."""
_NETWORK_SHARE = 0.78
"""A ring that crosses hosts reaches 0.68 to 0.87 of its slowest link."""


class _Protocol(NamedTuple):
    """One of NCCL's: its latencies, from its tuning tables, and how much of a link is payload."""

    base: float
    nvlink_hop: float
    network_hop: float
    payload: float


_PROTOCOLS = (
    _Protocol(6.6e-6, 0.6e-6, 2.7e-6, 1 / 2),  # LL
    _Protocol(14e-6, 1.9e-6, 4e-6, 120 / 128),  # LL128
    _Protocol(8.4e-6, 3.4e-6, 14e-6, 1),  # Simple
)


@dataclass(frozen=True)
class Cluster:
    """GPUs for a mesh, filled host by host. A rate that is given replaces the model's."""

    gpu: Gpu
    axes: Axes
    flops: float | None = None
    bandwidth: float | None = None
    latency: float | None = None

    def product_flops(self, *, half: bool) -> float:
        peak = self.gpu.half_flops if half else self.gpu.float_flops
        return self.flops or peak * self.gpu.product_share

    def computing(self, step: Step) -> float:
        """A kernel is bound by its arithmetic, by its memory traffic or by being launched."""
        work, rate = step.work, self.product_flops(half=step.work.half)
        if work.attention:
            rate *= self.gpu.attention_share / self.gpu.product_share
        share = _STRIDED_MEMORY_SHARE if work.strided else _MEMORY_SHARE
        moving = work.nbytes / (self.gpu.memory_bytes * share)
        return max(work.flops / rate, moving, _LAUNCH_SECONDS) if work.nbytes else 0

    def link(self, comm: Collective) -> object:
        """The host's link carries both directions at once."""
        return next((way for way in (TO_HOST, FROM_HOST) if comm.kind in way), comm.axes)

    def sending(self, comm: Collective) -> float:
        if comm.kind in TRANSFERS:
            return _LAUNCH_SECONDS + comm.sent_bytes / (self.gpu.host_bytes * _HOST_SHARE)
        rounds = 2 if comm.kind == "all_reduce" else 1
        return min(delay + comm.sent_bytes / rate for delay, rate in self.rings(comm.axes, rounds))

    def rings(self, names: tuple[str, ...], rounds: int = 1) -> list[tuple[float, float]]:
        """The latency and the rate of a ring over some axes, under each of NCCL's protocols."""
        ranks = members(self.axes, frozenset(names), 0)
        hosts = len({rank // GPUS_PER_HOST for rank in ranks})
        rate = self.gpu.nvlink_bytes * _NVLINK_SHARE
        if hosts > 1:  # The ranks of one host pool their adapters.
            adapters = math.ceil(len(ranks) / hosts)
            rate = min(rate, adapters * self.gpu.network_bytes) * _NETWORK_SHARE

        def latency(p: _Protocol) -> float:
            hops = (len(ranks) - hosts) * p.nvlink_hop + (hosts - 1) * p.network_hop
            return p.base + rounds * hops if self.latency is None else self.latency

        return [(latency(p), self.bandwidth or rate * p.payload) for p in _PROTOCOLS]


class Cores:
    """A rank on a CPU, in round figures. Only their ratios matter to a choice between plans."""

    CROWDING = 0.5
    """Sending is largely copying, on the cores that compute."""

    def computing(self, step: Step) -> float:
        return step.work.flops / 1e11 + step.work.nbytes / 1e10

    def sending(self, comm: Collective) -> float:
        return 1e-4 + comm.sent_bytes / 2e9

    def link(self, comm: Collective) -> object:
        return comm.axes
