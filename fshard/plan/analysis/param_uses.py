"""Finds where a program really uses its gathered weights.

Backward reads views and casts of a weight, never the weight itself. Such values can be rebuilt
from another gather, so making one is no use of the weight: only computing with one is.
"""

from typing import NamedTuple

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import Op, Program, Value, is_comm


class Use(NamedTuple):
    at: int
    weight: Value


class Weights(NamedTuple):
    recipes: dict[Value, Op]
    """How each gathered weight, and each view or cast of one, is made."""
    sources: dict[Value, Value]
    """The gathered weight behind each of those."""
    uses: list[Use]


def find_weights(program: Program, flow: Flow) -> Weights:
    found = Weights({}, {}, [])
    for i, op in enumerate(program.ops):
        if is_comm(op, "all_gather") and not flow.is_written(op.reads[0], i):
            weight: Value | None = op.outs[0]
        else:
            weight = found.sources.get(op.reads[0]) if op.reads else None
            weight = weight if weight is not None and is_rearrangement(op) else None
        if weight is not None and not any(map(flow.is_written, op.outs)):
            found.recipes.update(dict.fromkeys(op.outs, op))
            found.sources.update(dict.fromkeys(op.outs, weight))
            continue
        used = dict.fromkeys(found.sources[v] for v in op.reads if v in found.sources)
        # Whether torch fuses a bias into its product depends on the batch's strides. With the
        # matrix first, the order is the same either way.
        found.uses.extend(Use(i, weight) for weight in sorted(used, key=is_vector))
    return found


def is_vector(weight: Value) -> bool:
    return len(weight.shape) < 2
