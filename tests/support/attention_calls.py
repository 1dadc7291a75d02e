"""Sees which attention kernels run, and how they are called."""

from typing import NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    kernel: str
    masked: bool
    causal: bool
    key_heads: int


class AttentionCalls(TorchDispatchMode):
    """Lists in `calls` the fused attention kernels that run within, forward and backward.

    `scores` counts the pairs of a query and a key that forward's dense kernels were given.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.scores = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.startswith(("_scaled_dot_product", "_flash_attention")):
            names = [argument.name for argument in op._schema.arguments]
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            masked = given.get("attn_mask", given.get("attn_bias")) is not None
            causal = given.get("is_causal", False)
            self.calls.append(Call(op.__name__, masked, causal, given["key"].shape[1]))
            if given["key"].ndim == 4 and "backward" not in op.__name__:
                rows, _, queries, _ = given["query"].shape
                self.scores += rows * queries * given["key"].shape[2]
        return op(*args, **(kwargs or {}))


def squares(plan, length):
    """The shapes of a plan's values that have an entry for every pair of `length` tokens."""
    values = (v for op in plan._program.unrolled() for v in op.outs)
    return [v.shape for v in values if v.shape.count(length) > 1]
