"""`accumulate`: the value and gradient of a loss, one microbatch at a time."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fshard.core import Layout, Mesh, recorder
from fshard.distributed import host_memory
from fshard.distributed.failure import spreading
from fshard.sharding import Sharded, Tree, local_tensor, pmean, with_local
from fshard.sharding.autograd import apply, cotangent_filter, dense, is_traced
from fshard.sharding.blocks import shared_blocks
from fshard.sharding.gather import gather_mode, offload_shards
from fshard.sharding.primitives import Scatter
from fshard.transforms._common import Constants, is_differentiating, named_after
from fshard.transforms._microbatches import Weight, scales, split
from fshard.transforms._unreduced import MicrobatchMode, mask_nonfinite
from fshard.transforms.grad import differentiable_leaves, gradients, mesh_of, zeros_like
from fshard.utils import FshardError
from fshard.utils.context_vars import set_context_var


def accumulate(
    f: Callable[..., Any],
    microbatches: int,
    *,
    weight: Weight | None = None,
    has_aux: bool = False,
    reduce: Literal["each", "once"] = "each",
) -> Callable[..., Any]:
    """Gradient accumulation: `value_and_grad`, one microbatch at a time.

    Args:
        f: A loss `f(params, batch, *rest)`.
        microbatches: How many pieces `batch` is split into, on dim 0.
        weight: `weight(microbatch)` weighs it, say by its count of tokens. Without it, ranks count
            equally and a microbatch by its rows.
        has_aux: Whether `f` returns `(scalar, aux)`. The result then has one `aux` for each
            microbatch.
        reduce: "each" reduces gradients after every microbatch. "once" keeps them in full until the
            last.

    Returns:
        A function like that of `value_and_grad`, for the weighted mean over microbatches and ranks.

    Example:
        >>> value, grads = fshard.accumulate(fshard.fsdp(loss), 2)(params, x)
    """
    if type(microbatches) is not int or microbatches < 1:
        raise FshardError(f"microbatches is {microbatches!r}. Pass a whole number, 1 or more.")
    if reduce not in ("each", "once"):
        raise FshardError(f'reduce is {reduce!r}. Pass "each" or "once".')

    @named_after(f)
    def transformed(params: Tree, batch: Tree, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = differentiable_leaves(params)
        with spreading(mesh := mesh_of(leaves)):
            return accumulated(leaves, structure, mesh, batch, args, kwargs)

    def accumulated(
        leaves: list[Any], structure: Any, mesh: Mesh | None, batch: Tree, args: Any, kwargs: Any
    ) -> Any:
        pieces, constants = split(batch, microbatches), Constants()
        factors = scales(pieces, weight, mesh)
        sums = _Sums(leaves, once=reduce == "once", count=microbatches)

        def one(row: tuple[Tree, Tensor]) -> tuple[Tensor, Tree]:
            piece, factor = row
            alive = None if weight is None else factor > 0

            def loss(*xs: Tensor) -> Any:
                sinks = zip(sums.deferred, xs[len(leaves) :], strict=True)
                mode.divert((xs[i], layout.mesh, sink) for (i, layout), sink in sinks)
                return f(structure.unflatten(map(with_local, leaves, xs)), piece, *args, **kwargs)

            mode = MicrobatchMode(alive)
            with set_context_var(gather_mode, mode), set_context_var(cotangent_filter, mode.masked):
                value, aux, grads = gradients(loss, sums.inputs(), has_aux, constants, factor)
            sums.add(grads, alive, mode.diverted)
            value = value.to(torch.promote_types(value.dtype, torch.float32))
            return mask_nonfinite(value, alive) * factor.to(value.dtype), aux

        rows, active = list(zip(pieces, factors, strict=True)), recorder.get()
        repeats = active is not None and sums.in_place and microbatches > 1
        results = active.repeat(one, rows) if active and repeats else map(one, rows)
        values, aux = zip(*results, strict=True)
        value = torch.stack(values).mean()
        grads = structure.unflatten(sums.means())
        value = value if mesh is None else pmean(value, mesh)
        return constants.severing(((value, aux) if has_aux else value, grads))

    return transformed


class _Sums:
    """The running sums of one call's gradients, in the stored dtype.

    To reduce once, each sharded leaf is given a sink: an input of the global shape that takes the
    gradient of its gathered tensor. So is each block that `local=` could make of it. What does not
    come through a gather is reduced as it comes.
    """

    def __init__(self, leaves: Sequence[Any], *, once: bool, count: int) -> None:
        self._leaves, self._count = leaves, count
        self.in_place = not is_differentiating() and not is_traced(list(map(local_tensor, leaves)))
        # A sink would hide the parameters from an outer derivative.
        defers = once and self.in_place
        self.deferred = [
            (i, layout)
            for i, x in enumerate(leaves)
            if defers and isinstance(x, Sharded)
            for layout in shared_blocks(x.layout)
        ]
        self._diverted: set[int] = set()
        self._used: set[int] = set()
        self._totals: dict[int, Tensor] = {}
        if recorder.get() is not None and self.in_place:
            # A recorded microbatch is repeated, so its sums must exist before the first.
            self._totals = {i: self._zeros(i) for i in range(len(leaves) + len(self.deferred))}

    def inputs(self) -> list[Tensor]:
        return [
            *map(local_tensor, self._leaves),
            *(self._full(i, ()).expand(self._shape(i, at)) for i, at in self.deferred),
        ]

    def add(self, grads: Sequence[Tensor | None], alive: Tensor | None, diverted: set[int]) -> None:
        self._diverted |= diverted
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            grad = dense(grad)
            if i < len(self._leaves) and isinstance(self._leaves[i], Tensor):
                grad = mask_nonfinite(grad, alive)
            self._used.add(i)
            if not self.in_place:
                self._totals[i] = self._totals[i] + grad if i in self._totals else grad
                continue
            if i not in self._totals:
                self._totals[i] = self._zeros(i)
            self._totals[i].add_(grad)
            host_memory.release(self._totals[i], grad)

    def means(self) -> list[Any]:
        totals = {i: self._totals[i] for i in self._used}
        # Eagerly, ranks may have used different leaves. A recording is the same on all.
        first = len(self._leaves)
        sinks = [
            (i, layout, self._totals[j] if j in self._used else self._zeros(j))
            for j, (i, layout) in enumerate(self.deferred, first)
            if j in self._used or (recorder.get() is None and j - first in self._diverted)
        ]
        means = apply(Scatter, [at for _, at, _ in sinks], [total for *_, total in sinks])
        parts = offload_shards([self._leaves[i].layout for i, *_ in sinks], means)
        for (i, *_), part in zip(sinks, parts, strict=True):
            totals[i] = totals[i].add_(part.local_tensor) if i in totals else part.local_tensor
        return [
            with_local(x, self._divided(totals[i])) if i in totals else zeros_like(x)
            for i, x in enumerate(self._leaves)
        ]

    def _divided(self, total: Tensor) -> Tensor:
        if not self.in_place:
            return total / self._count
        host_memory.release(total.div_(self._count))
        return total

    def _zeros(self, i: int) -> Tensor:
        if i < len(self._leaves):
            return local_tensor(zeros_like(self._leaves[i]))
        i, layout = self.deferred[i - len(self._leaves)]
        return self._full(i, self._shape(i, layout))

    def _shape(self, i: int, layout: Layout) -> tuple[int, ...]:
        return layout.global_shape(self._leaves[i].local_tensor.shape)

    def _full(self, i: int, shape: Sequence[int]) -> Tensor:
        x = self._leaves[i]
        return torch.zeros(shape, dtype=x.dtype, device=x.layout.mesh.device)
