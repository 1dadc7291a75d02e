"""Muon: momentum, made nearly orthogonal one full matrix at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.distributed import host_memory
from fshard.optim import base, narrow_state, round_robin
from fshard.optim.base import LearningRate, Optimizer, OptimizerState
from fshard.sharding import Sharded, Tree, is_array, is_transformed, local_tensor, pytree
from fshard.sharding.gather import local_shards
from fshard.transforms._common import is_differentiating
from fshard.utils import FshardError, dtype_name, leaf, torch_compat

_BUFFER = "momentum_buffer"
_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def muon(
    lr: LearningRate = 1e-3,
    *,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    state_dtype: torch.dtype | None = None,
) -> Optimizer:
    """`torch.optim.Muon`, for a tree of matrices. One rank orthogonalises each, in full.

    Args:
        lr, state_dtype: As for `adamw`.
        weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn: As in torch.

    Returns:
        An optimizer, like that of `adamw`.

    Example:
        >>> muon = fshard.optim.muon(0.02)
        >>> new_params, state = muon.step(params, grads, muon.init(params))
    """
    settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
    for name, value in settings.items():
        base.require(name, value)
    narrow_state.check_state_dtype(state_dtype)
    if type(ns_steps) is not int or not 0 <= ns_steps < 100 or len(ns_coefficients) != 3:
        raise FshardError(
            f"Cannot run {ns_steps!r} Newton-Schulz steps with coefficients {ns_coefficients!r}. "
            "Pass a whole number below 100 as ns_steps, and three numbers as ns_coefficients."
        )
    adjust = _ADJUSTMENTS.get("original" if adjust_lr_fn is None else adjust_lr_fn)
    if adjust is None:
        raise FshardError(f"adjust_lr_fn is {adjust_lr_fn!r}. Pass one of {list(_ADJUSTMENTS)}.")

    def orthogonal(matrix: Tensor) -> Tensor:
        with torch_compat.no_autocast():
            return _newton_schulz(matrix, ns_coefficients, ns_steps, eps)

    def update(rows: Sequence[Sequence[Any]], rate: Any, number: Tensor) -> list[tuple[Any, Any]]:
        """The new parameter and buffer of each row of one round."""
        params, _, olds = columns = list(zip(*rows, strict=True))
        ps, gs, buffers = map(local_shards, columns)
        directions = []
        for i, g in enumerate(gs):
            g = (narrow_state.widened(g) if state_dtype else g).to(buffers[i].device)
            buffer = buffers[i].to(g.dtype).lerp(g, 1 - momentum)
            directions.append((g.lerp(buffer, momentum) if nesterov else buffer).bfloat16())
            kept = narrow_state.rounded(buffer, state_dtype, number) if state_dtype else buffer
            buffers[i] = base.laid_out_as(olds[i], kept)
        for i, direction in enumerate(round_robin.on_full_matrices(orthogonal, directions, params)):
            stepped = descend(ps[i], direction, rate, adjust(*params[i].shape))
            ps[i] = base.laid_out_as(params[i], stepped)
            host_memory.release(
                *(x.local_tensor for x in rows[i] if isinstance(x, Sharded) and x.layout.offload)
            )
        return list(zip(ps, buffers, strict=True))

    def descend(p: Tensor, direction: Tensor, rate: float | Tensor, scale: float) -> Tensor:
        direction = direction.to(p.device, p.dtype)
        if not isinstance(rate, Tensor):
            return torch.add(p * (1 - rate * weight_decay), direction, alpha=-rate * scale)
        here = rate.to(p.device).reshape(())
        return p * (1 - here * weight_decay) - here * scale * direction

    def init(params: Tree) -> OptimizerState:
        _check_matrices(params)
        return base.initial(params, [_BUFFER], state_dtype)

    def step(params: Tree, grads: Tree, moments: OptimizerState) -> tuple[Tree, OptimizerState]:
        _check_matrices(params)
        rows, structure = base.aligned(params, grads, moments, [_BUFFER], state_dtype)
        number = moments["step"] + 1
        rate, done = base.lr_at(lr, moments["step"]), dict[int, tuple[Any, Any]]()
        wanted = is_transformed() or is_differentiating() or getattr(rate, "requires_grad", False)
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            for places in round_robin.rounds([row[0] for row in rows]):
                updated = update([rows[i] for i in places], rate, number)
                done.update(zip(places, updated, strict=True))
        params, buffers = (structure.unflatten(done[i][k] for i in sorted(done)) for k in (0, 1))
        return params, {"step": number, _BUFFER: buffers}

    return Optimizer(init, step)


def _newton_schulz(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Pushes each singular value of `x` towards 1, by an odd polynomial of degree five."""
    if x.shape[0] > x.shape[1]:  # The Gram matrix of the short side is the smaller.
        return _newton_schulz(x.T, coefficients, steps, eps).T
    linear, cubic, quintic = coefficients
    x = x / torch.linalg.vector_norm(x).clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _check_matrices(params: Tree) -> None:
    for path, x in pytree.items(params):
        if is_array(x) and (x.ndim != 2 or local_tensor(x).is_complex()):
            raise FshardError(
                f"Muon updates real matrices, but {leaf(path)} is {dtype_name(x.dtype)} of shape "
                f'{tuple(x.shape)}. Give it another optimizer: optim.partition({{"muon": muon, '
                '"rest": adamw}, lambda path, x: "muon" if x.ndim == 2 else "rest").'
            )
