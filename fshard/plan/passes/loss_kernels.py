"""What a chunked loss computes that was not recorded. These run on real tensors."""

import torch
from torch import Tensor

from fshard.distributed.cpu_tuning import with_huge_pages
from fshard.plan.analysis.cost_model import with_workspace
from fshard.utils.tensors import summable


@with_workspace(lambda op: 64 * op.outs[0].shape[0])  # A few numbers for each row.
def cross_entropy_(
    logits: Tensor, labels: Tensor, ignored: int, weights: Tensor, scale: Tensor | None
) -> Tensor:
    """Each row's loss. `logits` are overwritten, with `scale` times the gradient if that is given.

    torch's own kernels would hold three tensors of their size.
    """
    counted = _counted(labels, ignored)[:, None]
    classes = labels[:, None].long() * counted
    picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, classes)
    sums = logits.exp_().sum(1, keepdim=True)
    if scale is not None:
        factors = (weights * scale)[:, None].where(counted, 0)
        logits.mul_(factors / sums).scatter_add_(1, classes, -factors.to(logits.dtype))
    return (sums.log() - picked).where(counted, 0)[:, 0] * weights


def row_weights(
    labels: Tensor, ignored: int, of_classes: Tensor | None, dtype: torch.dtype
) -> Tensor:
    counted = _counted(labels, ignored)
    if of_classes is None:
        return counted.to(dtype)
    return of_classes[labels.long() * counted].where(counted, 0).to(dtype)


def _counted(labels: Tensor, ignored: int) -> Tensor:
    """In a narrow dtype, `ignored` would wrap around to some class."""
    return labels.long() != ignored


def reduced(rows: Tensor, divisor: Tensor | int, dtype: torch.dtype) -> Tensor:
    return (rows.sum() / divisor).to(dtype)


def row_numbers(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)[:, None]


@with_workspace(lambda op: 0)
def widened(x: Tensor) -> Tensor:
    return blank(x, x.shape[1], summable(x.dtype)).copy_(x)


@with_workspace(lambda op: 0)
def blank(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return with_huge_pages(rows.new_empty((len(rows), width), dtype=dtype))
