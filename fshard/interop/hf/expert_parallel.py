"""A transformers `ep_plan`: each rank runs the model's own code on a block of the experts."""

from typing import Any

import torch
from torch import Tensor, nn

from fshard.core import Mesh
from fshard.interop.hf.tensor_parallel import Forward, block_of
from fshard.sharding.collectives import all_gather, psum, psum_scatter

STYLES = ("grouped_gemm", "ep_dispatch_experts", "moe_tp_experts", "ep_router")
"""The first marks the weights. The others say how transformers would move tokens."""


def shared_batch(
    mesh: Mesh, module: nn.Module, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For ranks that have the same tokens: each adds what its experts make of them."""
    total: Tensor = psum(_own_part(mesh, module, forward, x, routes, weights), mesh)
    return total


def own_batches(
    mesh: Mesh, module: nn.Module, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For ranks that have tokens of their own."""
    everyones = [all_gather(y, mesh) for y in (x, routes, weights)]
    return psum_scatter(_own_part(mesh, module, forward, *everyones), mesh)


def split_tokens(
    mesh: Mesh, module: nn.Module, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For ranks that have the same tokens and the same experts: each takes some of the tokens."""
    start, step = block_of(x.shape[0], mesh)
    rows = (torch.arange(step, device=x.device) + start).clamp(max=x.shape[0] - 1)
    part = forward(*(y.index_select(0, rows) for y in (x, routes, weights)))
    return all_gather(part, mesh).narrow(0, 0, x.shape[0])


def _own_part(
    mesh: Mesh, module: Any, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    count = module.num_experts
    routes = routes - count * mesh.rank
    elsewhere = (routes < 0) | (routes >= count)
    # Experts skip a route to `count`. The first token's are run, with no weight, so that backward
    # reaches the collectives even on a rank whose experts nobody chose.
    skipped = (torch.arange(x.shape[0], device=x.device) > 0).unsqueeze(-1) * count
    part: Tensor = forward(x, routes.where(~elsewhere, skipped), weights.masked_fill(elsewhere, 0))
    return part
