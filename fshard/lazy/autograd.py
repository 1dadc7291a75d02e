"""The autograd nodes of a lazy call.

    shards -> _Enter -> token -> _Weight, for each leaf -> the function -> _Exit -> results

A weight's node hands its gradient to the call, which reduces it with its bucket. `_Enter` runs last
in backward and gives the shards their gradients. Every result is tied to the token, so a rank
arrives there even if it used no weight.
"""

from typing import Any

import torch
from torch import Tensor

from fshard.lazy.call import LazyCall
from fshard.lazy.weight import LazyWeight, Meta, Recipe, gathered
from fshard.sharding.autograd import dense
from fshard.sharding.gather import Gathered
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, dtype_name


def weights(call: LazyCall) -> Gathered:
    """A lazy weight for each leaf of `call`, and its token if any needs a gradient."""
    torch_compat.hide_from_dynamo(LazyWeight.__torch_dispatch__.__code__)
    tracked = set(call.tracked)
    shards = [call.leaves[i].local_tensor for i in call.tracked]
    token = _Enter.apply(call, *shards) if shards else None
    made = [
        _Weight.apply(call, i, token) if i in tracked else _weight(call, i)
        for i in range(len(call.leaves))
    ]
    for i in tracked:
        torch_compat.run_when_ready(made[i].grad_fn)
    return made, [] if token is None else [token]


def leaving(call: LazyCall, x: Tensor, token: Tensor | None) -> Any:
    """A floating result of the call, tied to it."""
    needed = call.differentiable and (token is not None or x.requires_grad)
    return _Exit.apply(call, x, token) if needed else x


def _weight(call: LazyCall, place: int) -> LazyWeight:
    dtype = call.leaves[place].dtype
    with torch.inference_mode(False):
        meta = Meta.dense(tuple(call.shapes[place]), dtype)
        recipe = Recipe.gathering(call, (place, dtype_name(dtype)))
        return LazyWeight.of(call, meta, recipe, writable=False)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LazyCall, *shards: Tensor) -> Tensor:
        ctx.call = call
        return torch.empty(0, dtype=torch.float32, device=call.mesh.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise FshardError(
                "backward has create_graph=True, and a lazy call does not differentiate its "
                "reductions. Nest fshard.grad or torch.func.grad, or leave out lazy=True."
            )
        return None, *ctx.call.gradients()


class _Weight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LazyCall, place: int, token: Tensor) -> Tensor:
        ctx.call, ctx.place = call, place
        ctx.set_materialize_grads(False)
        return _weight(call, place)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[None, None, None]:
        if cotangent is not None:
            ctx.call.add_gradient(ctx.place, dense(gathered(cotangent.detach())))
        return None, None, None


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LazyCall, x: Tensor, token: Tensor | None) -> Tensor:
        ctx.call, ctx.links_constant = call, not x.requires_grad
        ctx.save_for_backward(token)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor, None]:
        ctx.saved_tensors  # noqa: B018 (under `remat`, this makes every rank run the call again)
        ctx.call.end_with_backward()
        return None, cotangent, None
