"""How the dims of a tensor are ordered in memory."""

from collections.abc import Sequence


def dim_order(stride: Sequence[int]) -> tuple[int, ...]:
    """The dims from the outermost to the innermost."""
    return tuple(sorted(range(len(stride)), key=lambda dim: -stride[dim]))


def is_dense(shape: Sequence[int], stride: Sequence[int], order: Sequence[int]) -> bool:
    """Whether the elements lie in that `order` of dims, with no gaps and no repeats."""
    extent = 1
    for dim in reversed(order):
        if shape[dim] > 1 and stride[dim] != extent:
            return False
        extent *= shape[dim]
    return True


def is_permuted(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether some dim lies outside an earlier one, as after a transpose or in channels-last."""
    steps = [step for size, step in zip(shape, stride, strict=True) if size > 1 and step]
    return steps != sorted(steps, reverse=True)
