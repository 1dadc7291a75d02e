"""Muon: momentum, made nearly orthogonal one full matrix at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fshard.core.context import is_differentiating
from fshard.core.layout import Layout
from fshard.core.packing import filled, matching_views, slot_shape
from fshard.distributed import host_memory
from fshard.optim import base, narrow_state
from fshard.optim.base import LearningRate, Optimizer, OptimizerState
from fshard.sharding import pytree
from fshard.sharding.autograd import is_transformed
from fshard.sharding.collectives import all_gather, all_to_all
from fshard.sharding.gather import local_shards
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, is_array, local_tensor
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, dtype_name, leaf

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
        >>> new_params, moments = muon.step(params, grads, muon.init(params))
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
        for i, direction in enumerate(_on_full_matrices(orthogonal, directions, params)):
            stepped = descend(ps[i], direction, rate, adjust(*params[i].shape))
            ps[i] = base.laid_out_as(params[i], stepped)
            host_memory.release(
                *(x.local_tensor for x in rows[i] if isinstance(x, Sharded) and x.layout.offload)
            )
        return list(zip(ps, buffers, strict=True))

    def descend(p: Tensor, direction: Tensor, rate: float | Tensor, scale: float) -> Tensor:
        direction = direction.to(p.device, p.dtype)
        # In 16 bits, `alpha` rounds a shard's last elements otherwise than the rest.
        if not isinstance(rate, Tensor) and p.itemsize >= 4:
            return torch.add(p * (1 - rate * weight_decay), direction, alpha=-rate * scale)
        here = rate.to(p.device).reshape(()) if isinstance(rate, Tensor) else rate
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
            for places in _rounds([row[0] for row in rows]):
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


# Work on full matrices, dealt out so that no two ranks do the same.
#
# In a round, each rank of a mesh takes at most one matrix. Every rank runs the same collectives on
# rows of one padded width, whichever matrix is its own.


def _rounds(leaves: Sequence[Tensor | Sharded]) -> Iterator[list[int]]:
    """The positions of the leaves of each round. Like sizes go together, to waste least."""
    groups: dict[tuple[int, object], list[int]] = {}
    for i, x in sorted(enumerate(leaves), key=lambda item: -math.prod(item[1].shape)):
        at = x.layout if isinstance(x, Sharded) else None
        groups.setdefault((at.mesh.size, (at.mesh, at.shards)) if at else (1, None), []).append(i)
    for (ranks, _), places in groups.items():
        yield from (places[i : i + ranks] for i in range(0, len(places), ranks))


def _on_full_matrices(
    fn: Callable[[Tensor], Tensor], parts: Sequence[Tensor], like: Sequence[Tensor | Sharded]
) -> list[Tensor]:
    """The shard of `fn(matrix)` for each shard in `parts`, one round laid out as `like`."""
    leaves = [x for x in like if isinstance(x, Sharded)]
    if not leaves:
        return list(map(fn, parts))
    shards, replicas = leaves[0].layout.shards, leaves[0].layout.replicas
    parts = [x.to(shards.device) for x in parts]
    if shards.size == replicas.size == 1:
        return list(map(fn, parts))

    slots = [slot_shape(x.layout, x.shape) for x in leaves]
    width, first = max(map(math.prod, slots)), replicas.rank * shards.size
    padded = [_padded(x, slot) for x, slot in zip(parts, slots, strict=True)]
    # A replica with nothing to do sends an empty slice of a shard, so that backward reaches it too.
    rows = _rows(padded[first : first + shards.size] or [parts[0][:0]], shards.size, width)
    rows = all_to_all(rows, shards) if shards.size > 1 else rows
    for own in leaves[first + shards.rank :][:1]:
        rows = _through(fn, rows, own.layout, own.shape)
    rows = all_to_all(rows, shards) if shards.size > 1 else rows
    rows = all_gather(rows, replicas) if replicas.size > 1 else rows
    return [
        filled(rows[i, : math.prod(slot)].view(slot), x.shape)
        for i, (x, slot) in enumerate(zip(parts, slots, strict=True))
    ]


def _padded(x: Tensor, shape: Sequence[int]) -> Tensor:
    return pad(x, (0, shape[1] - x.shape[1], 0, shape[0] - x.shape[0]))


def _rows(parts: Sequence[Tensor], count: int, width: int) -> Tensor:
    rows = torch.stack([pad(x.reshape(-1), (0, width - x.numel())) for x in parts])
    return rows if len(parts) == count else pad(rows, (0, 0, 0, count - len(parts)))


def _through(
    fn: Callable[[Tensor], Tensor], rows: Tensor, layout: Layout, shape: Sequence[int]
) -> Tensor:
    """The rows of `fn` of the matrix that `rows` hold."""
    slot = slot_shape(layout, shape)

    def views(full: Tensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        return matching_views(layout, full, rows[:, : math.prod(slot)].unflatten(1, slot))

    full, results = rows.new_empty(shape), torch.zeros_like(rows)
    count = len(views(full, rows))
    # Autograd refuses a write through a view that was taken before an earlier write to its base.
    for i in range(count):
        in_full, in_rows = views(full, rows)[i]
        in_full.copy_(in_rows)
    full = fn(full)
    for i in range(count):
        in_full, in_rows = views(full, results)[i]
        in_rows.copy_(in_full)
    return results
