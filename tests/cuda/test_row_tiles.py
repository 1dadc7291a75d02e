"""What a tiled head asks of the device."""

import pytest
import torch
import torch.nn.functional as F

import fshard

from support.null_device.traffic import Traffic

ROWS, WIDTH, CLASSES = 8192, 256, 16384
LOGITS = 2 * ROWS * CLASSES
"""Their bytes in bfloat16."""


def loss(head, x, labels):
    logits = F.linear(x, head).float()
    return F.cross_entropy(logits, labels), (logits.argmax(-1) == labels).sum()


@pytest.mark.parametrize("compile", [False, True])
def test_a_narrow_product_adds_straight_to_its_sum_and_inductor_fuses_the_rest(mesh, compile):
    with mesh.device:
        head, x = (torch.empty(n, WIDTH, dtype=torch.bfloat16) for n in (CLASSES, ROWS))
        args = head, x, torch.zeros(ROWS, dtype=torch.long)
    step = fshard.jit(fshard.grad(loss, argnums=(0, 1), has_aux=True), compile=compile)
    step(*args)
    others = torch.cuda.memory_allocated() - sum(x.nbytes for x in args)
    torch.cuda.reset_peak_memory_stats()
    with Traffic() as traffic:
        step(*args)
    assert torch.cuda.max_memory_allocated() - others < 1.02 * step.plan(*args).peak_bytes
    assert "addmm" in traffic.by_kernel and traffic.by_kernel["add_"] < head.nbytes
    if compile:  # The logits are read, and their gradient is written.
        assert 2 * LOGITS <= traffic.by_kernel.total() < 3.2 * LOGITS
