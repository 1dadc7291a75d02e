"""The graph that `jit` records, and the checks on it."""

from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import (
    FREE,
    RETURN,
    Call,
    Op,
    Program,
    Ref,
    Start,
    Value,
    Wait,
    is_comm,
    rearranged,
    split,
)
