"""`ragged_all_to_all`: an exchange of rows, whose counts may depend on data."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.context import TensorMeta, effect, recorder
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import spreading
from fshard.distributed.eager import Agreement, run_or_trace_one, usual_agreement
from fshard.sharding.autograd import apply_plain, is_inexact
from fshard.sharding.operands import check_mesh, plain_layout
from fshard.sharding.primitives import CollectiveOp
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError

_NAME = "ragged_all_to_all"


def ragged_all_to_all(
    x: Tensor, sizes: Sequence[int] | Tensor, mesh: Mesh
) -> tuple[Tensor, Tensor]:
    """Sends the next `sizes[i]` rows of a tensor to rank `i`, differentiably.

    Passing the results in again sends the rows back. The host waits to learn how many will arrive.

    Args:
        x: A plain tensor. Only its number of rows may differ between ranks.
        sizes: A count for each rank, which add up to the rows of `x`. They may depend on data,
            under `jit` too.
        mesh: The ranks to exchange among.

    Returns:
        The rows that arrive, in rank order, and an int64 tensor of how many each rank sent.

    Example:
        >>> sizes = [len(x)] + [0] * (mesh.size - 1)
        >>> rows, received = fshard.ragged_all_to_all(x, sizes, mesh)
        >>> torch.equal(fshard.ragged_all_to_all(rows, received, mesh)[0], x)
        True
    """
    check_mesh(_NAME, mesh)
    with spreading(mesh), torch_compat.no_transforms():
        if not isinstance(x, Tensor) or not x.ndim:
            raise FshardError(f"{_NAME} takes a plain tensor with rows, not {x!r}.")
        sent = _sizes(sizes, mesh)
        (received,) = CollectiveOp("all_to_all").run([plain_layout(mesh, -1)], [sent])
        counts = torch.stack([sent, received.clamp(min=0)]).cpu()
        effect(_check_sizes, counts, torch.full((), x.shape[0], device="cpu"))
        total = counts[1].sum().item()
        torch_compat.assume(total >= 0)
    if (active := recorder.get()) is not None:
        active.estimate(total, x.shape[0])
    op = _Ragged(counts, (x.shape[0], total))
    return apply_plain(op, plain_layout(mesh, -x.ndim), x.to(mesh.device)), received


@dataclasses.dataclass(frozen=True, eq=False)
class _Ragged:
    """`counts` has the rows sent to each rank, and those received, on the host. `totals` sum them.

    The adjoint sends the rows `back`.
    """

    counts: Tensor
    totals: tuple[Any, Any]
    back: bool = False

    def run(
        self,
        layouts: Sequence[Layout],
        xs: Sequence[Tensor],
        agreement: Agreement = usual_agreement,
    ) -> list[Tensor]:
        (layout,), (x,) = layouts, xs
        counts, shape = self.counts.flip(0) if self.back else self.counts, list(x.shape)
        shape[layout.placements[0][1]] = self.totals[0] if self.back else self.totals[1]
        comm = CommOp("ragged_all_to_all", layout.mesh, (layout, layout), x.dtype)
        rows = TensorMeta(tuple(shape), x.dtype, x.device)
        results = rows, TensorMeta(counts.shape, counts.dtype, counts.device)
        return run_or_trace_one(comm, [x, counts], results, agreement)[:1]

    def adjoint(self) -> "_Ragged":
        return dataclasses.replace(self, back=not self.back)


def _sizes(sizes: Any, mesh: Mesh) -> Tensor:
    """`sizes` as a bare int64 tensor on the device."""
    if isinstance(sizes, Tensor):
        valid = sizes.shape == (mesh.size,) and _is_count(sizes, 1)
    else:
        valid = hasattr(sizes, "__len__") and len(sizes) == mesh.size and all(map(_is_count, sizes))
    if not valid:
        raise FshardError(
            f"{_NAME} got the sizes {sizes!r}. Pass {mesh.size} integers, one for each rank of "
            f"{mesh}, in a list or a tensor. Under vmap, they must be the same for the whole batch."
        )
    if not isinstance(sizes, Tensor):
        sizes = torch.stack([_scalar(n) for n in sizes])
    return torch_compat.bare(sizes).to(mesh.device, torch.int64)


def _is_count(n: object, ndim: int = 0) -> bool:
    if not isinstance(n, Tensor):
        return isinstance(n, numbers.Integral | torch.SymInt)
    return n.ndim == ndim and not is_inexact(n) and not torch_compat.batch_dims(n)


def _scalar(n: Any) -> Tensor:
    if isinstance(n, Tensor):
        return torch_compat.bare(n).to("cpu", torch.int64)
    return torch.full((), n, dtype=torch.int64, device="cpu")


def _check_sizes(counts: Tensor, rows: Tensor) -> None:
    sizes = counts[0].tolist()
    if min(sizes) < 0 or sum(sizes) != rows:
        raise FshardError(
            f"{_NAME} got the sizes {sizes} for {int(rows)} rows. Pass counts, 0 or more, that add "
            "up to the rows."
        )
