"""Sees which attention kernels run, and how they are called."""

from typing import NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    kernel: str
    masked: bool
    causal: bool
    key_heads: int


class AttentionCalls(TorchDispatchMode):
    """Lists in `calls` the fused attention kernels that run within, forward and backward."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.startswith("_scaled_dot_product"):
            names = [argument.name for argument in op._schema.arguments]
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            masked = given.get("attn_mask", given.get("attn_bias")) is not None
            causal = given.get("is_causal", False)
            self.calls.append(Call(op.__name__, masked, causal, given["key"].shape[1]))
        return op(*args, **(kwargs or {}))
