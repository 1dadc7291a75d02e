"""The key of a plan holds torch's order of attention kernels, which its CUDA build changes."""

import subprocess
import sys

PROGRAM = """
import torch, fshard
q = torch.ones(1, 2, 16, 64, device="cuda", dtype=torch.bfloat16)
attend = torch.nn.functional.scaled_dot_product_attention
steps = [fshard.jit(torch.neg), fshard.jit(lambda q: attend(q, q, q))]
plans = [step.plan(q) for step in steps]
attend(q, q, q)
assert all(step.plan(q) is plan for step, plan in zip(steps, plans))
"""


def test_the_first_choice_of_an_attention_kernel_causes_no_recording():
    """In a process of its own, since torch changes the order only once."""
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=300).returncode == 0
