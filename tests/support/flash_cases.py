"""Calls of attention, each with whether a GPU's flash kernel takes it.

The simulator and torch's CUDA build are both held to these.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

USUAL = (2, 4, 16, 32)
CASES = {
    "usual": (True, {}),
    "causal": (True, {"is_causal": True}),
    "longer keys": (True, {"k": (2, 4, 24, 32), "v": (2, 4, 24, 32)}),
    "grouped": (True, {"k": (2, 2, 16, 32), "v": (2, 2, 16, 32), "enable_gqa": True}),
    "float32": (False, {"dtype": torch.float32}),
    "masked": (False, {"attn_mask": (16, 16)}),
    "wide heads": (False, dict.fromkeys("qkv", (2, 4, 16, 264))),
    "other values": (False, {"v": (2, 4, 16, 64)}),
    "broadcast batch": (False, {"k": (1, 4, 16, 32), "v": (1, 4, 16, 32)}),
    "strided": (False, {"step": 2}),
    "causal with longer keys": (
        False,
        {"k": (2, 4, 24, 32), "v": (2, 4, 24, 32), "is_causal": True},
    ),
}


def flash_takes(q=USUAL, k=USUAL, v=USUAL, dtype=torch.bfloat16, step=1, **options):
    def operand(shape):
        wide = torch.ones(*shape[:-1], shape[-1] * step, dtype=dtype, device="cuda")
        return wide[..., ::step]

    if "attn_mask" in options:
        options["attn_mask"] = torch.ones(options["attn_mask"], dtype=torch.bool, device="cuda")
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            F.scaled_dot_product_attention(*map(operand, (q, k, v)), **options)
    except RuntimeError as error:
        assert "No available kernel" in str(error)
        return False
    return True


def wrong_cases():
    return [name for name, (takes, call) in CASES.items() if flash_takes(**call) != takes]
