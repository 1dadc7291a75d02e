"""The pass that tiles rows: which regions are worth a loop, and how many rows a tile has."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from fshard.plan.analysis.dataflow import Flow, weight_copies
from fshard.plan.ir import branches
from fshard.plan.ir.graph import FREE, Op, Program, Value
from fshard.plan.passes.ordered import is_reproducible
from fshard.plan.passes.tiling import rules
from fshard.plan.passes.tiling.loop import RowLoop
from fshard.plan.passes.tiling.region import Region, find_region, projects, seed_rows, spreads
from fshard.plan.passes.tiling.rewrites import rewritten
from fshard.plan.passes.tiling.rules import PRODUCTS, Shared, kind
from fshard.plan.passes.tiling.stages import Stages, looped, with_factor_last
from fshard.plan.schedule import Schedule

FEWEST_ROWS = 16
"""A budget may halve tiles down to this."""
_CPU_ROWS, _GPU_ROWS = 256, 2048
"""With fewer rows, reading the weight again for each tile slows its products."""
_LEAST_BYTES = 2**22
"""A tile has more rows than those if it would be smaller than this."""
_WIDE = 8192
"""So many classes are tiled for a dynamic batch, however small it was when recorded."""
_COPIES = 3
"""About how many tensors like the logits a loss holds in backward."""
_LONG = 16
"""With no budget, an MLP or a norm is tiled only if it has so many tiles."""
_MOST_LOOPS = 4
"""Each loop computes the wide values again. A softmax that is split over ranks takes three."""
_REACH = 16
"""How far past a region's end to look for the operations that add up its results."""


def tile_rows(program: Program, schedule: Schedule) -> Program:
    """Runs each head with its loss as a loop over tiles of rows.

    So too a long block, which is an MLP or a norm, if backward saves nothing of it, as under
    `remat`. A budget decides on blocks itself.

    before: mm nll_loss_forward nll_loss_backward mm
    after:  row_loop
    """
    has_budget = schedule.memory is not None and not is_reproducible(program)
    softmaxes = {op.outs[0].shape[-1:] for op in program.ops if kind(op) == "_log_softmax"}

    def is_seed(op: Op) -> bool:
        out = op.outs[0]
        if kind(op) != "_to_copy" and out.shape[-1:] in softmaxes:
            return True
        tiles = _LONG if kind(op) == "_to_copy" else 1
        is_large = 2 * out.nbytes > _LEAST_BYTES
        long = math.prod(out.shape[:-1]) >= tiles * _least_rows(out)
        return (out.symbolic or (long and is_large)) and _widens(op)

    def most_loops(found: _Found) -> int:
        if found.is_head:
            return _loops_for_head(found, has_budget=has_budget)
        long = found.count >= _LONG * found.rows and not has_budget
        return _MOST_LOOPS if long and found.is_block and found.is_one_pass else 0

    return _tiled(program, is_seed, most_loops)


def tile_blocks(program: Program, *, repeat: bool = False) -> Program:
    """Tiles each MLP, and each norm that widens its input, that is longer than one tile.

    A block whose backward reads what its forward saved is tiled only with `repeat`. Its backward
    loop then computes that again, from the block's input.
    """

    def most_loops(found: _Found) -> int:
        wanted = (found.is_block or found.is_head) and (repeat or found.is_one_pass)
        return _MOST_LOOPS if wanted and found.count > found.rows else 0

    # The second factor of a low-rank adapter widens too, but begins no block.
    flow = Flow(program)
    products = {op.outs[0] for op in program.ops if kind(op) == "mm"}

    def is_seed(op: Op) -> bool:
        return _widens(op) and not (kind(op) == "mm" and flow.root(op.reads[0]) in products)

    return program if is_reproducible(program) else _tiled(program, is_seed, most_loops)


def _least_rows(value: Value) -> int:
    return _CPU_ROWS if value.device == torch.device("cpu") else _GPU_ROWS


def _widens(op: Op) -> bool:
    return kind(op) not in PRODUCTS or op.outs[0].shape[-1] > op.reads[-1].shape[-2]


@dataclass(frozen=True)
class _Found:
    """A region, and the operation that makes its seed."""

    region: Region
    maker: Op

    @property
    def count(self) -> int:
        return math.prod(self.region.seed.shape[:-1])

    @property
    def row_bytes(self) -> int:
        floats = (v.dtype for v in self.region.wide if v.dtype and v.dtype.is_floating_point)
        return self.region.seed.shape[-1] * max((x.itemsize for x in floats), default=1)

    @property
    def rows(self) -> int:
        return max(_least_rows(self.region.seed), _LEAST_BYTES // self.row_bytes)

    @property
    def has_softmax(self) -> bool:
        return any(kind(op) == "_log_softmax" for op in self.region.ops)

    @property
    def is_head(self) -> bool:
        """Whether it starts at a product, and forward takes its wide values to no other."""
        forward = [op for op in self.region.ops if not op.backward]
        products = (step.op for step in self.region.steps.values() if projects(step))
        reads = (v for op in products if not op.backward and kind(op) != "mv" for v in op.reads)
        ends = not any(v in self.region.wide for v in reads) and (bool(forward) or self.has_softmax)
        return spreads(self.maker) or (kind(self.maker) in PRODUCTS and ends)

    @property
    def is_block(self) -> bool:
        """Whether it is an MLP, or a norm: a cast, and then some statistic of each row."""
        if kind(self.maker) in PRODUCTS:
            return _widens(self.maker)
        statistics = {"mean", "var", "var_mean", "linalg_vector_norm", *rules.NORMS}
        return any(kind(op) in statistics for op in self.region.ops)

    @property
    def gives_less(self) -> bool:
        """Not so for a product that is only cut up, as into queries, keys and values."""
        outs = (v for op in self.region.ops if op.base is not None for v in op.outs)
        pieces = sum(math.prod(v.shape) for v in outs if v not in self.region.wide)
        return 2 * pieces < math.prod(self.region.seed.shape)

    @property
    def is_one_pass(self) -> bool:
        return len({op.phase for op in self.region.ops}) == 1


def _loops_for_head(found: _Found, *, has_budget: bool) -> int:
    """The most loops that a head is worth. A second one costs a product."""
    seed, count, row_bytes = found.region.seed, found.count, found.row_bytes
    sums = (
        x.value for step in found.region.steps.values() for x in step.outs if x.role is Shared.SUM
    )
    in_float32 = sum(2 * v.nbytes for v in sums if v.dtype and v.dtype.itemsize < 4)
    may_grow = seed.symbolic and seed.shape[-1] >= _WIDE and not has_budget
    if may_grow or _COPIES * (count - found.rows) * row_bytes > in_float32:
        if not _widens(found.maker):
            return int(found.has_softmax)
        return _MOST_LOOPS if may_grow or count * row_bytes > 2 * _LEAST_BYTES else 1
    may_shrink = has_budget and _COPIES * (count - FEWEST_ROWS) * row_bytes > in_float32
    in_place = not in_float32 and count * row_bytes > _LEAST_BYTES  # Even one tile is a gain.
    return int(found.has_softmax and (may_shrink or in_place))


def _tiled(
    program: Program,
    is_seed: Callable[[Op], bool],
    most_loops: Callable[[_Found], int],
) -> Program:
    """The program with loops for the regions that `most_loops` allows any."""
    if not any((kind(op) == "bmm" or seed_rows(op)) and is_seed(op) for op in program.ops):
        return program
    # Regions are found twice, so that no operation outside them is rewritten.
    tried, origins = rewritten(program)
    flow = Flow(tried)
    seeds = [op.outs[0] for op in tried.ops if seed_rows(op) and is_seed(op)]
    chosen = _regions(tried, flow, seeds, most_loops)
    if not chosen:
        return program
    starts = {found.region.seed for found in chosen}
    touched = set[int]()
    for found in chosen:
        places = [origins[flow.made[value]] for value in found.region.steps]
        between = range(places[0], places[-1])  # Writes to a number a row would end a loop.
        touched.update(places, (i for i in between if _writes_few(program.ops[i], found.count)))
    tried, _ = rewritten(program, touched)
    flow = Flow(tried)
    chosen = _regions(
        tried,
        flow,
        [op.outs[0] for op in tried.ops if op.outs and op.outs[0] in starts],
        most_loops,
    )

    reserved = {v for found in chosen for op in found.region.ops for v in op.outs}
    reserved.update(branches.cases(tried.ops))
    ops, changed = list(tried.ops), False
    for found in chosen:
        places = [i for i, op in enumerate(ops) if op.outs and op.outs[0] in found.region.steps]
        stretch = slice(places[0], min(places[-1] + 1 + _REACH, len(ops) - 1))
        stages = Stages(ops[stretch], flow, found.region, reserved)
        if sorted(stages.sinks()) == [0, 1]:
            stages = with_factor_last(stages) or stages
        new_loop = functools.partial(RowLoop, rows=found.rows, is_head=found.is_head)
        if 0 < len(stages.sinks()) <= most_loops(found) and (new := looped(stages, new_loop)):
            ops[stretch], changed = new, True
    if not changed:
        return program
    return _pruned(_on_latest_weights(_pruned(tried.running(ops), program)), program, loops=False)


def _writes_few(op: Op, most: int) -> bool:
    return any(math.prod(value.shape) <= most for value in op.written)


def _regions(
    program: Program, flow: Flow, seeds: Sequence[Value], most_loops: Callable[[_Found], int]
) -> list[_Found]:
    """The regions that are worth a loop and share no operation, the widest first."""
    gated, chosen, seen, taken = (
        branches.cases(program.ops),
        list[_Found](),
        set[Value](),
        set[Value](),
    )
    for seed in sorted(seeds, key=lambda v: (-v.shape[-1], flow.made[v])):
        maker, widths = (
            program.ops[flow.made[seed]],
            (x.region.seed.shape[-1] for x in chosen if x.is_head),
        )
        if seed in seen or (spreads(maker) and seed.shape[-1] not in widths):
            continue
        if isinstance(region := find_region(program.ops, flow, gated, seed), Region):
            seen.update(region.wide)
            found = _Found(region, maker)
            if most_loops(found) and found.gives_less and taken.isdisjoint(region.steps):
                taken.update(region.steps)
                chosen.append(found)
    return chosen


def _pruned(program: Program, original: Program, *, loops: bool = True) -> Program:
    """Drops the results of loops, and the operations, that have lost their readers.

    What had none stays. So does every collective, since another rank may not have tiled.
    """
    read = {v for op in original.ops for v in op.reads}
    old = {op.target for op in original.ops if op.bodies}
    needed = {v for op in original.ops if read.isdisjoint(op.outs) for v in op.outs}
    ops = []
    for op in reversed(program.ops):
        is_new_loop = loops and isinstance(op.target, RowLoop) and op.target not in old
        droppable = is_new_loop or (op.call is not None and not op.impure and not op.writes)
        if droppable and op.outs and needed.isdisjoint(op.outs):
            continue
        if is_new_loop:
            assert isinstance(op.target, RowLoop)
            outs = {
                x.value: v for x, v in zip(op.target.results, op.outs, strict=True) if v in needed
            }
            loop = op.target.giving(outs).in_chunks_of(op.target.rows)
            op = op.sibling(loop, (slot.value for slot in loop.operands), outs.values())
        needed.update(op.reads)
        ops.append(op)
    return program.running(reversed(ops))


def _on_latest_weights(program: Program) -> Program:
    """A loop that computes a product again would keep forward's weight, beside backward's."""
    flow, ops = Flow(program), list[Op]()
    first = _first_copies(program.ops, flow)

    def viewing(root: Value, like: Value) -> Value:
        if flow.root(like) is like:
            return root
        view = program.ops[flow.made[like]]
        view = view.reading({view.reads[0]: viewing(root, view.reads[0])})
        ops.append(view._replace(outs=tuple(out.twin() for out in view.outs), phase=op.phase))
        return ops[-1].outs[view.outs.index(like)]

    for op in program.ops:
        swaps = {}
        operands = op.reads if isinstance(op.target, RowLoop) else ()
        roots = sorted(first.keys() & {*map(flow.root, operands)}, key=flow.made.__getitem__)
        latest = {(first[root], root.meta): root for root in roots}
        for value, root in zip(operands, map(flow.root, operands), strict=True):
            if root in first and (new := latest[first[root], root.meta]) is not root:
                swaps[value] = viewing(new, value)
        ops.append(op.reading(swaps))
    return program.running(ops)


def _first_copies(ops: Sequence[Op], flow: Flow) -> dict[Value, Value]:
    """For each value that is gathered or computed, the earliest that is sure to be the same."""
    first = {value: copies[0].value for value, copies in weight_copies(ops, flow).items()}
    results: dict[object, tuple[Value, ...]] = {}
    for op in ops:
        is_pure = op.call is not None and not op.impure and not op.writes
        if is_pure and not any(map(flow.is_written, (*op.reads, *op.outs))):
            key = op.target, repr(op.call), tuple(first.get(v, v) for v in op.reads)
            first.update(zip(op.outs, results.setdefault(key, op.outs), strict=False))
    return first


def why_not_tiled(program: Program, value: Value) -> str:
    """Why a value of a planned program exists whole, as a clause in plain words.

    It is empty for what is not computed whole by one of torch's operators, such as an argument, a
    gathered weight or a tile.
    """
    owner = next((x for x in _programs(program) if any(value in op.outs for op in x.ops)), None)
    if owner is None:
        return ""
    tried, _ = rewritten(owner.running(op for op in owner.ops if op.target is not FREE))
    ops, flow = tried.ops, Flow(tried)
    root = flow.root(value)
    if root not in flow.made or not ops[flow.made[root]].aten:
        return ""
    seed = next((v for v in _like_it(value, ops, flow) if _could_seed(ops[flow.made[v]])), None)
    elsewhere = "it is not inside a head, an MLP or a norm"
    if seed is None:
        return elsewhere
    region = find_region(ops, flow, branches.cases(ops), seed)
    if isinstance(region, str):
        return region
    found = _Found(region, ops[flow.made[seed]])
    if value not in region.wide or not (found.is_head or found.is_block) or not found.gives_less:
        return elsewhere
    if found.is_head and not _widens(found.maker):
        return "the head is no wider than its input"
    is_small = found.is_head and _loops_for_head(found, has_budget=False) < _MOST_LOOPS
    if is_small or found.count <= found.rows:
        return "it has too few rows for tiles to save memory"
    if not found.is_head and not found.is_one_pass:
        return "backward reads it, and would have to compute it again: use remat or a memory budget"
    if not found.is_head and found.count < _LONG * found.rows:
        return f"with no memory budget, a block is tiled only from {_LONG * found.rows:,} rows"
    return f"it would take more than {_MOST_LOOPS} loops, or an operand is overwritten too early"


def _programs(program: Program) -> Iterator[Program]:
    yield program
    for op in program.ops:
        if isinstance(op.target, Program):
            yield from _programs(op.target)


def _like_it(value: Value, ops: Sequence[Op], flow: Flow) -> list[Value]:
    """`value`, and the values of about its size that it is computed from, the earliest first."""
    found, due = {value}, [value]
    while due:
        op = ops[flow.made[due.pop()]]
        large = (v for v in op.reads if 2 * math.prod(v.shape) >= math.prod(value.shape))
        new = {v for v in large if v in flow.made and op.aten and kind(op) not in PRODUCTS} - found
        found |= new
        due += new
    return sorted(found, key=flow.made.__getitem__)


def _could_seed(op: Op) -> bool:
    return seed_rows(op) is not None and _widens(op)
