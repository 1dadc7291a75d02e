"""When an optimizer's updates in place run, and how many leaves each takes."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from fshard.core.foreach import Foreach
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_cast
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait, rearranged


def optimizer_in_backward(program: Program, donated: Collection[Value]) -> Program:
    """Runs each update as soon as its gradient has been reduced, which then need not be held.

    With clipping, updates depend on the norm of all gradients and stay where they are.
    """
    # A store can find the disk full, and that must leave the parameters intact.
    if any(isinstance(op.target, Start) and op.kind == "store" for op in program.ops):
        return program
    program = _scalars_first(program)
    flow, inputs = Flow(program), set(program.inputs)
    before: dict[int, list[Op]] = defaultdict(list)
    moved, touched, arrived, barrier = [], dict[Value, int](), set[Value](), 0
    for i, op in enumerate(program.ops):
        if op.call is None and op.writes and not op.impure and not op.outs:
            homes = list(op.written)
            if inputs.issuperset(homes) and not arrived.isdisjoint(op.reads):
                free_from = (touched.get(home, -1) + 1 for home in homes)
                before[max(flow.ready(op, i), barrier, *free_from)].append(op)
                moved.append(i)
        touched.update((flow.root(value), i) for value in op.reads)
        arrived.update(op.outs if isinstance(op.target, Wait) else ())
        barrier = i + 1 if op.impure else barrier
    return program.running(rearranged(program.ops, before, moved))


def _scalars_first(program: Program) -> Program:
    """Moves work on scalar inputs alone, such as the learning rate's schedule, to the front."""
    flow = Flow(program)
    known = {v for v in program.inputs if v.shape == () and not flow.is_written(v)}
    moved = []
    for i, op in enumerate(program.ops):
        scalar = op.outs and all(v.shape == () and not flow.is_written(v) for v in op.outs)
        if op.call is not None and scalar and not op.impure and known.issuperset(op.reads):
            known.update(op.outs)
            moved.append(i)
    return program.running(rearranged(program.ops, {0: [program.ops[i] for i in moved]}, moved))


def batch_updates(program: Program) -> Program:
    """Joins neighbouring updates, such as a bucket's, into one call.

    An operand of the next may be made between two, as a clipped gradient is. A call holds no more
    bytes of those than the largest single update does.
    """
    if not any(isinstance(op.target, Foreach) for op in program.ops):
        return program
    program = _scalars_cast_once(program)
    flow, ops = Flow(program), program.ops
    updates = {i: op for i, op in enumerate(ops) if _batch_key(op)}
    feeding = {i for i, op in enumerate(ops) if _only_feeds(op, updates, flow)}
    made = {
        i: sum(v.nbytes for v in _leaf(op) if flow.made.get(v) in feeding)
        for i, op in updates.items()
    }
    batches: list[list[int]] = []
    most, held, touched, last = max(made.values(), default=0), 0, set[Value](), -1
    for i, op in updates.items():
        between, leaf = range(last + 1, i), set(map(flow.root, _leaf(op)))
        joins = last >= 0 and _batch_key(op) == _batch_key(ops[last]) and held + made[i] <= most
        joins = joins and feeding.issuperset(between) and touched.isdisjoint(leaf)
        if not joins or any(flow.root(v) in touched for j in between for v in ops[j].reads):
            batches.append([])
            held, touched = 0, set()
        batches[-1].append(i)
        held, last = held + made[i], i
        touched |= leaf
    joined = {batch[-1]: [_joined([ops[i] for i in batch])] for batch in batches}
    return program.running(rearranged(ops, joined, updates))


def _scalars_cast_once(program: Program) -> Program:
    """Each leaf's update casts the step's number and the rate for itself."""
    flow, first, same, ops = Flow(program), dict[object, Value](), dict[Value, Value](), []
    for op in program.ops:
        is_fixed = is_cast(op) and not any(map(flow.is_written, op.reads + op.outs))
        if is_fixed and not op.outs[0].shape and flow.last_use(op.outs[0]) < len(program.ops) - 1:
            same[op.outs[0]] = first.setdefault((op.reads, op.outs[0].dtype), op.outs[0])
            if same[op.outs[0]] is not op.outs[0]:
                continue
        ops.append(op.reading(same))
    return program.running(ops)


def _only_feeds(op: Op, updates: Collection[int], flow: Flow) -> bool:
    pure = op.call is not None and len(op.outs) == 1 and not op.impure and not op.writes
    return pure and all(i in updates for i in flow.readers[op.outs[0]])


def _leaf(update: Op) -> tuple[Value, ...]:
    """Its operands but the shared ones."""
    assert isinstance(update.target, Foreach)
    return update.reads[update.target.shared :]


def _batch_key(op: Op) -> object:
    """Equal for updates that one kernel can take. Shards on disk are paged in one at a time."""
    on_disk = (v.offload and v.offload.directory for v in op.reads)
    if not isinstance(op.target, Foreach) or any(on_disk):
        return None
    return op.target, op.reads[: op.target.shared], [(v.dtype, v.device) for v in op.reads]


def _joined(batch: Sequence[Op]) -> Op:
    first, width = batch[0], len(_leaf(batch[0]))
    reads = (*first.reads, *(v for op in batch[1:] for v in _leaf(op)))
    writes = tuple(place + i * width for i in range(len(batch)) for place in first.writes)
    return first._replace(reads=reads, writes=writes)
