"""A transformers `ep_plan`: each rank runs the model's own code on a block of the experts."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.interop.hf.parallel.tensor import Forward, block_of
from fshard.sharding.collectives import all_gather, all_to_all, psum
from fshard.sharding.ragged import ragged_all_to_all
from fshard.utils import torch_compat

STYLES = ("grouped_gemm", "ep_dispatch_experts", "moe_tp_experts", "ep_router")
"""The first marks the weights. The others say how transformers would move tokens."""


def shared_batch(
    mesh: Mesh, module: Any, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For ranks that have the same tokens: each adds what its experts make of them."""
    count = module.num_experts
    routes = routes - count * mesh.rank
    elsewhere = (routes < 0) | (routes >= count)
    # Experts skip a route to `count`. The first token's are run, with no weight, so that backward
    # reaches the collectives even on a rank whose experts nobody chose.
    skipped = torch.where(torch.arange(x.shape[0], device=x.device) > 0, count, 0).unsqueeze(-1)
    part = forward(x, routes.where(~elsewhere, skipped), weights.masked_fill(elsewhere, 0))
    total: Tensor = psum(part, mesh)
    return total


def own_batches(
    mesh: Mesh, module: Any, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For ranks that have tokens of their own: each goes to the ranks of its experts, and back."""
    chosen, order = routes.flatten().sort(stable=True)
    counts = chosen.new_zeros(mesh.size * module.num_experts)
    counts = counts.index_add(0, chosen, torch.ones_like(chosen)).view(mesh.size, -1)
    rows, sizes = ragged_all_to_all(
        x.index_select(0, order // routes.shape[-1]), counts.sum(1), mesh
    )
    # A row of zeros is added, since no rank's experts may run on nothing.
    arrived, rows = rows.shape[0], torch.cat([rows, x.new_zeros(1, x.shape[-1])])
    repeats = nn.functional.pad(all_to_all(counts, mesh).flatten(), (0, 1), value=1)
    experts = torch.repeat_interleave(repeats, output_size=rows.shape[0]) % module.num_experts
    experts = experts.unsqueeze(-1)
    made = forward(rows, experts, torch.ones_like(experts, dtype=rows.dtype))
    returned, _ = ragged_all_to_all(made.narrow(0, 0, arrived), sizes, mesh)
    outputs = returned.index_select(0, order.argsort()).view(*routes.shape, -1)
    return (outputs * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def split_tokens(
    mesh: Mesh, module: nn.Module, forward: Forward, x: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    """For ranks that have the same tokens and the same experts: each takes some of the tokens."""
    start, step = block_of(x.shape[0], mesh)
    rows = (torch.arange(step, device=x.device) + start).clamp(max=x.shape[0] - 1)
    part = forward(*(y.index_select(0, rows) for y in (x, routes, weights)))
    joined: Tensor = all_gather(part, mesh)
    return joined.narrow(0, 0, x.shape[0])


def own_adapters(mesh: Mesh, module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """peft interleaves the experts in the columns of B, so a rank gets all and picks its own."""
    tables = [torch_compat.module_tables(factor)[0] for factor in module.lora_B.values()]
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.callback(table.update, weight=table["weight"])
            by_rank = table["weight"].unflatten(1, (-1, mesh.size, module.num_experts))
            table["weight"] = by_rank[:, :, mesh.rank].flatten(1)
        return forward(*args, **kwargs)
