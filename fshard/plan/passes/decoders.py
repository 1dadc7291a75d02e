"""Two passes that help a function which decodes weights to follow `utils/recomputable.py`."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import Op, Program, Value, is_comm, rearranged
from fshard.plan.passes.tiling.writes import WithoutWrites
from fshard.plan.passes.weights import find_weights, is_vector


def purify_decoders(program: Program) -> Program:
    """Where a weight is decoded in place, makes a new value instead, which can be made again.

    before: cast mul_ mm
    after:  cast mul mm
    """
    weights = _from_weights(program.ops)
    places = {i for i, op in enumerate(program.ops) if op.writes and _reads_only(op, weights)}
    if not places:
        return program
    rewriter = WithoutWrites(program.ops, Flow(program), places)
    return program.running(
        new._replace(remat_scope=op.remat_scope)
        for i, op in enumerate(program.ops)
        for new in rewriter.rewritten(i)
    )


def hoist_decoder_gradients(program: Program) -> Program:
    """Differentiates each decoder right after the layer that used its result.

    Autograd runs the oldest nodes last. If all weights were decoded first, it would hold every full
    gradient until the end of backward. Ranks order a layer's kernels differently, so these
    operations go just before the next use of a weight, as reductions do.

        before: cos cos cos tanh_backward tanh_backward tanh_backward
        after:  cos cos tanh_backward cos tanh_backward tanh_backward
    """
    ops, flow = program.ops, Flow(program)
    recipes, sources, uses = find_weights(program, flow)
    if all(op.call is None or is_rearrangement(op) for op in recipes.values()):
        return program
    tail = _after_the_activations(ops, flow)
    stops, last_use = defaultdict[int, list[int]](list), dict[tuple[Value, int], int]()
    for at, weight, _ in (use for use in uses if use.at not in tail):
        stops[ops[at].phase].append(at)
        last_use[weight, ops[at].phase] = at

    before: dict[int, list[Op]] = defaultdict(list)
    ready: dict[Value, int] = {}
    moved = []
    for i, op in enumerate(ops):
        # What reads or changes a storage that is written keeps its order.
        changing = [flow.root(v) for v in op.reads if flow.is_written(v)]
        place = i + 1
        if i in tail and op.call is not None and not op.impure:
            used = () if op.is_view else (x for v in op.reads for x in sources.get(v, ()))
            waits = [last_use.get((weight, op.phase), i) + 1 for weight in used]
            waits += [ready.get(v, 0) for v in (*op.reads, *changing)]
            later = stops[op.phase][bisect.bisect_left(stops[op.phase], max(waits, default=0)) :]
            if later:
                place = later[0]
                before[place].append(op)
                moved.append(i)
        ready.update(dict.fromkeys((*op.outs, *changing), place))
    return program.running(rearranged(ops, before, moved))


def _after_the_activations(ops: Sequence[Op], flow: Flow) -> set[int]:
    """The positions in each backward pass after its last read of a saved activation."""
    weights, last = _from_weights(ops), dict[int, int]()
    for i, op in enumerate(ops):
        roots = (flow.root(v) for v in op.reads if v not in weights and not is_vector(v))
        made = (flow.made.get(root) for root in roots)
        if op.call is not None and any(at is None or not ops[at].backward for at in made):
            last[op.phase] = i
    return {i for i, op in enumerate(ops) if op.backward and i > last.get(op.phase, len(ops))}


def _from_weights(ops: Sequence[Op]) -> set[Value]:
    """All that is computed from gathered weights, with the help of no other matrix."""
    found: set[Value] = set()
    for op in ops:
        if is_comm(op, "all_gather") or _reads_only(op, found):
            found.update(op.outs)
    return found


def _reads_only(op: Op, weights: set[Value]) -> bool:
    others = [v for v in op.reads if v not in weights]
    return op.call is not None and len(others) < len(op.reads) and all(map(is_vector, others))
