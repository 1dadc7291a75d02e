"""An optimizer's update in donated memory, a few leaves at a time as their gradients arrive."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fshard.core.foreach import Foreach
from fshard.distributed.host_memory import Duplicate
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_cast
from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait, rearranged

_SCALINGS = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)
_MOST_READS = 3
"""A norm reads a gradient twice, and the update once. Each reader scales it afresh."""


def reuse_donated(program: Program, donated: Collection[Value]) -> Program:
    """Where a donated input's last use is to be copied, lets the input serve as the copy.

    An optimizer is pure because it copies a leaf and updates the copy. This makes it work in place.

        before: clone sin_
        after:  sin_
    """
    flow, same, ops = Flow(program), dict[Value, Value](), []
    for i, op in enumerate(program.ops):
        copies = op.target is torch.ops.aten.clone.default or isinstance(op.target, Duplicate)
        reusable = copies and _has_room(source := op.reads[0], donated)
        if reusable and flow.last_use(source) == i and source.meta == op.outs[0].meta:
            same[op.outs[0]] = source
        else:
            ops.append(op.reading(same))
    return program.running(ops)


def copy_into_donated(program: Program, donated: Collection[Value]) -> Program:
    """Copies each other result into a dead donated input of its shape, once both are done with.

    before: sin
    after:  sin overwrite
    """
    flow, ops, end = Flow(program), program.ops, len(program.ops) - 1
    spent: dict[object, deque[Value]] = defaultdict(deque)
    for value in program.inputs:
        if _has_room(value, donated) and flow.last_use(value) < end:
            spent[value.meta].append(value)
    last = {flow.root(v): i for i, op in enumerate(ops[:-1]) for v in (*op.reads, *op.outs)}
    returned = Counter(map(flow.root, program.outputs))
    before: dict[int, list[Op]] = defaultdict(list)
    homes = {}
    for value in program.outputs:
        root = flow.root(value)
        if root in flow.made and returned[root] == 1 and spent[value.meta]:
            home = homes[value] = spent[value.meta].popleft()
            # A step count is ready at once, but written then, it would spoil a step that fails.
            at = max(last[root], last.get(home, -1)) + 1 if value.shape else end
            before[at].append(ops[at].sibling(_overwrite, [home, value])._replace(writes=(0,)))
    return program.running(rearranged([*ops[:-1], ops[-1].reading(homes)], before))


def _has_room(value: Value, donated: Collection[Value]) -> bool:
    return value in donated and 0 not in value.stride  # An expanded tensor has none.


def _overwrite(home: Tensor, value: Tensor) -> None:
    home.copy_(value)


def rescale_on_use(program: Program, donated: Collection[Value]) -> Program:
    """Scales each argument of an update where it is used, so that no scaled copy of all is held.

    Unscaling and clipping copy every gradient before the first is needed, and the caller keeps the
    originals. A step with its own backward frees those as it goes, and is left alone.

        before: mul div sin cos
        after:  mul sin div cos
    """
    if any(op.backward or op.bodies for op in program.ops):
        return program
    flow, inputs = Flow(program), set(program.inputs)
    recipes: dict[Value, Op] = {}
    ops: list[Op] = []

    def is_put_off(op: Op) -> bool:
        if op.target not in _SCALINGS or not (op.reads[0] in inputs or op.reads[0] in recipes):
            return False
        readers = [program.ops[i].target for i in flow.readers[op.outs[0]]]
        pinned = len(readers) > _MOST_READS or any(
            target is RETURN or isinstance(target, Start | Wait) for target in readers
        )
        by_scalar = op.reads[0].shape and not any(v.shape for v in op.reads[1:])
        return bool(by_scalar) and not pinned and not any(map(flow.is_written, op.reads + op.outs))

    def emit(op: Op) -> None:
        copies = {v: v.twin() for v in op.reads if v in recipes}
        for value, copy in copies.items():
            emit(recipes[value]._replace(outs=(copy,)))
        ops.append(op.reading(copies))

    for op in program.ops:
        if is_put_off(op):
            recipes[op.outs[0]] = op
        else:
            emit(op)
    return program.running(ops)


def optimizer_in_backward(program: Program, donated: Collection[Value]) -> Program:
    """Runs each update as soon as its gradient has been reduced, which then need not be held.

    With clipping, updates depend on the norm of all gradients and stay where they are.

        before: reduce_scatter.wait(c) reduce_scatter.start(b) adamw adamw adamw
        after:  reduce_scatter.wait(c) adamw reduce_scatter.start(b) adamw adamw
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
    """Joins neighbouring updates, such as a bucket's, into one call of the optimizer's kernel.

    An operand of the next may be made between two, as a clipped gradient is. A call holds no more
    bytes of those than the largest single update does.

        before: reduce_scatter.wait(d,c) adamw adamw reduce_scatter.wait(b,a) adamw adamw
        after:  reduce_scatter.wait(d,c) adamw reduce_scatter.wait(b,a) adamw
    """
    if not any(isinstance(op.target, Foreach) for op in program.ops):
        return program
    program = _scalars_cast_once(program)
    flow, ops = Flow(program), program.ops
    keys = {i: key for i, op in enumerate(ops) if (key := _batch_key(op))}
    updates = {i: ops[i] for i in keys}
    feeding = {i for i, op in enumerate(ops) if _only_feeds(op, updates, flow)}
    made = {
        i: sum(v.nbytes for v in _leaf(op) if flow.made.get(v) in feeding)
        for i, op in updates.items()
    }
    batches: list[list[int]] = []
    most, held, touched, last = max(made.values(), default=0), 0, set[Value](), -1
    for i, op in updates.items():
        between, leaf = range(last + 1, i), set(map(flow.root, _leaf(op)))
        joins = last >= 0 and keys[i] == keys[last] and held + made[i] <= most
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
