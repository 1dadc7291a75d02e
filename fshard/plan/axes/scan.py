"""One pass over a recording, which gives each value its `Fact` along one axis."""

import math
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.rounds import digest
from fshard.plan.axes.dims import Split
from fshard.plan.axes.facts import GENERATORS, MEANT, Claim, Fact, Trait, join
from fshard.plan.axes.rules import COPIES, Rules
from fshard.plan.ir.aten_ops import named_arguments
from fshard.plan.ir.graph import Op, Program, Value
from fshard.plan.passes.tiling.rules import SPLITS, is_pointwise, kind
from fshard.plan.trace import rng
from fshard.sharding.marks import Mark
from fshard.utils.errors import leaf, user_frame

_DATA = Fact(traits=frozenset([Trait.DATA]))
_OVERWRITING = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_"}


def claims_of(
    program: Program,
    line: Mesh,
    inputs: Sequence[Layout | None],
    results: Sequence[Layout | None],
    batches: frozenset[int],
) -> list[Claim]:
    """What must hold along the one axis of `line`, in the order of the program.

    `inputs` and `results` have the layout of each that is a `Sharded`.
    """
    results = [at if at and at.mesh.world is line.world else None for at in results]
    ((axis, size),) = line.axes
    ops = list(program.unrolled())
    marks = [op.target for op in ops if isinstance(op.target, Mark)]
    split_axes = {a for x in marks if x.mesh and x.mesh.world is line.world for a, _ in x.dims}
    if axis not in split_axes and not any(at and axis in at.replicas.names for at in results):
        return []
    rules = Rules(axis, size, batches)
    scan = _Scan(rules, line, split_axes)
    given = [scan.of_input(i, at) for i, at in enumerate(inputs)]
    facts, _ = scan.run(program, given)
    for value, fact, at in zip(program.outputs, facts, results, strict=True):
        scan.due.update(rules.result(scan.lines.get(value) or user_frame(), fact, at))
    # A Function with a collective on both sides has its adjoint, and with no backward needs none.
    done = {f"{mark.kind} {mark.name}" for mark in marks if mark.name}
    if not any(op.backward for op in ops):
        done |= {f"backward {mark.name}" for mark in marks}
    return sorted((x for x in scan.due if x.unless not in done), key=lambda x: x.number)


class _Values:
    """The facts of one program's values. A write to one view changes those of all the others."""

    def __init__(self) -> None:
        self._facts: dict[Value, tuple[Fact, Fact | None]] = {}
        """Each value's fact, and the last write to its memory that the fact includes."""
        self._roots: dict[Value, Value] = {}
        self._writes: dict[Value, tuple[Fact, bool]] = {}
        """All that has been written to each root, and whether that has replaced the whole."""

    def read(self, value: Value) -> Fact:
        fact, seen = self._facts[value]
        written, whole = self._writes.get(self._roots.get(value, value), (None, False))
        if written is None or written is seen:
            return fact
        return join([written] if whole else [fact, written])

    def define(self, value: Value, fact: Fact, base: Value | None = None) -> None:
        if base is not None:
            self._roots[value] = self._roots.get(base, base)
        self._facts[value] = fact, self._writes.get(self._roots.get(value, value), (None,))[0]

    def write(self, value: Value, fact: Fact) -> None:
        root = self._roots.get(value, value)
        if value.nbytes == root.nbytes:
            self._writes[root] = fact, True
        else:
            earlier, whole = self._writes.get(root, (fact, False))
            self._writes[root] = join([earlier, fact]), whole
        self.define(value, fact)


class _Scan:
    def __init__(self, rules: Rules, line: Mesh, split_axes: set[str]) -> None:
        self._rules, self._line, self._split_axes = rules, line, split_axes
        self._axis = line.axes[0][0]
        self._own = _DATA._replace(causes=frozenset([f"rank {line.rank}"]))
        self._streams = {name: Fact(frozenset([i])) for name, i in GENERATORS.items()}
        self._repeats: dict[Program, list[tuple[list[Fact], list[Fact]]]] = {}
        self._combined_at: set[str] = set()
        """The lines of forward's collectives. If one runs again in backward, it is recomputed."""
        self.due: set[Claim] = set()
        self.lines: dict[Value, str] = {}

    def of_input(self, place: int, layout: Layout | None) -> Fact:
        if layout is None or not self._covers(layout.mesh):
            return _DATA._replace(causes=frozenset([place]))
        return self._of_shard(layout)

    def _of_shard(self, layout: Layout) -> Fact:
        return _DATA if self._covers(layout.replicas) else self._own

    def _covers(self, mesh: Mesh) -> bool:
        """Whether `mesh` has all of our line. It may be another mesh of the same processes."""
        if mesh.world is self._line.world:
            return self._axis in mesh.names
        return set(self._line.members) <= set(mesh.members)

    def run(self, program: Program, given: Sequence[Fact]) -> tuple[list[Fact], list[Fact]]:
        """The facts of the program's results, and those of its inputs once it has run."""
        values = _Values()
        for value, fact in zip(program.inputs, given, strict=True):
            values.define(value, fact)
        for op, following in zip(program.ops, program.ops[1:], strict=False):
            ins = list(map(values.read, op.reads))
            outs: Sequence[Fact] = ()
            written: Sequence[Fact] = ()
            if isinstance(op.target, Mark):
                for value, fact in zip(op.reads, self._marked(op, op.target, ins), strict=False):
                    values.define(value, fact)
            elif isinstance(op.target, Program):
                outs, after = self._repeated(op.target, ins)
                written = [after[i] for i in op.writes]
            elif isinstance(op.target, CommOp):
                outs = [self._collective(op, i, fact) for i, fact in enumerate(ins)]
            else:
                if kind(op) == "ones_like" and following.phase > op.phase and not op.outs[0].shape:
                    self.due.update(self._rules.loss(op.line, ins[0]))  # torch's own backward.
                facts = self._operator(op._replace(outs=(*op.outs, *op.written)), ins)
                outs, written = facts[: len(op.outs)], facts[len(op.outs) :]
            for value, fact in zip(op.outs, outs, strict=True):
                values.define(value, fact, None if op.base is None else op.reads[op.base])
            for value, fact in zip(op.written, written, strict=True):
                values.write(value, fact)
            is_copy = op.reads and kind(op) in COPIES
            line = self.lines.get(op.reads[0], op.line) if is_copy else op.line
            self.lines.update(dict.fromkeys((*op.outs, *op.written), line))
        return list(map(values.read, program.outputs)), list(map(values.read, program.inputs))

    def _repeated(self, body: Program, ins: Sequence[Fact]) -> tuple[list[Fact], list[Fact]]:
        """The second microbatch shows what the first has left behind. Later ones show no more."""
        runs = self._repeats.setdefault(body, [])
        if len(runs) < 2:
            runs.append(self.run(body, ins))
        return runs[-1]

    def _marked(self, op: Op, mark: Mark, ins: Sequence[Fact]) -> list[Fact]:
        """New facts for the values that it marks, if it changes them."""
        if mark.kind == "loss":
            self.due.update(self._rules.loss(self.lines.get(op.reads[0], op.line), ins[0]))
        elif mark.mesh is None or not self._covers(mark.mesh):
            pass
        elif mark.kind == "varying":
            return [MEANT]
        elif mark.kind == "in step":
            self._streams = dict.fromkeys(GENERATORS, Fact())
            return [_DATA] * len(ins)
        elif mark.kind == "block":
            if mark.mesh.world is not self._line.world:
                return []
            shape = op.reads[0].shape
            dim = dict(mark.dims)[self._axis] + len(shape)
            split = Split(dim, shape[dim]) if shape[dim] > 1 else None
            name = leaf(mark.name) if mark.name else "the weight"
            return [self._own._replace(block=name, split=split, is_weight=True)]
        elif ins and self._is_derivative(op, mark, ins[0]):
            cure = f"{'backward' if mark.kind == 'forward' else 'forward'} {mark.name}"
            words = {"name": mark.name or "a hook", "side": mark.kind, "unless": cure}
            self.due.add(self._rules.claim("fault", "one side", op.line, ins[0], **words))
        return []

    def _is_derivative(self, op: Op, mark: Mark, x: Fact) -> bool:
        """Whether a collective that the user has placed by hand lies on the gradient's path."""
        if op.backward and op.line in self._combined_at:
            return False
        if mark.kind == "forward":
            return bool(x.block)
        return self._axis in self._split_axes and Trait.MEANT not in x.traits

    def _collective(self, op: Op, place: int, x: Fact) -> Fact:
        comm, value = op.comm, op.reads[place]
        layout = (comm.targets or comm.layouts)[place]
        gathers_weight = comm.kind == "all_gather" and not comm.is_explicit
        if gathers_weight and self._covers(layout.replicas):
            return _DATA  # So a weight that the function closes over needs no checksum.
        if comm.is_transfer or not self._covers(comm.mesh):
            return x if op.outs[place].shape == value.shape else x._replace(split=None)
        if not comm.has_plain_operands:
            return _DATA if gathers_weight else self._of_shard(layout)
        if not op.backward:
            self._combined_at.add(op.line)
        if comm.kind not in ("all_reduce", "all_gather", "reduce_scatter"):
            return self._own.adding(Trait.MOVED)
        self.due.update(x.claims)
        made = self._own if comm.kind == "reduce_scatter" else _DATA
        if op.backward:
            return made
        if comm.kind != "all_gather":
            too_wide = any(n > 1 and a not in self._split_axes for a, n in comm.mesh.axes)
            claims = frozenset(self._rules.reduction(op, x, value, too_wide=too_wide))
            made = made._replace(claims=claims)
        return made.adding(Trait.COMBINED) if x.block or Trait.COMBINED in x.traits else made

    def _operator(self, op: Op, ins: list[Fact]) -> list[Fact]:
        """The facts of `op.outs`, which here include what it writes."""
        name, function = kind(op), getattr(op.target, "func", op.target)
        if function is rng.get_state:
            return [self._streams[op.target.args[0].type]]  # type: ignore[union-attr]
        if name.endswith("_like") or name.startswith("new_") or function is Tensor.size:
            ins = [Fact()] * len(ins)
        elif name in _OVERWRITING:
            ins = [Fact(), *ins[1:]]
        elif name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
            return list(_by_leaf(op, ins))
        draws = op.is_random and _draws(op)
        # Ranks view a value in the ways that suit their blocks, and draw in their blocks' shapes.
        made = join(ins) if name in COPIES or draws else join(ins, _described(op))
        if not op.outs:
            for device in rng.generators_set_by(op.target):
                self._streams[device] = ins[0] if function is rng.set_state else made
            return []
        if draws:
            made = self._drawn(op, ins, made)
        elif Trait.DRAWN in made.traits and is_pointwise(op):
            for noise, drawn in ((x, v) for x, v in zip(ins, op.reads, strict=True) if x.is_noise):
                made = self._meeting(op, ins, made, noise, drawn.shape)
        if op.backward:
            made = made._replace(claims=frozenset())
        made = self._rules.cured(op, ins, made)
        facts = [made] * len(op.outs)
        if made.block and Trait.MOVED not in made.traits:
            facts = self._rules.operator(op, ins, made)
        if name not in SPLITS:
            return facts
        # Causes are a set, which may have this part already from a slice that all ranks took.
        where = f"{_described(op)} at {os.path.basename(op.line)}"
        return [x._replace(causes=x.causes | {f"{i} of {where}"}) for i, x in enumerate(facts)]

    def _drawn(self, op: Op, ins: Sequence[Fact], made: Fact) -> Fact:
        device = "cpu" if op.outs[0].device and op.outs[0].device.type == "cpu" else "cuda"
        stream = self._streams[device]
        noise = stream._replace(traits=stream.traits - {Trait.DATA} | {Trait.DRAWN})
        # How far a draw moves the generator depends on its size. One cause stands for all so far.
        earlier = sorted(x for x in stream.causes if isinstance(x, str) and x.startswith("draws "))
        step = digest([("".join(earlier), f"{kind(op)} {math.prod(op.outs[0].shape)}")])
        causes = stream.causes.difference(earlier) | {f"draws {step.hex()}"}
        self._streams[device] = stream._replace(causes=causes)
        shape = op.reads[0].shape if op.reads else ()
        return self._meeting(op, ins[:1], join([made, noise]), noise, shape)

    def _meeting(
        self, op: Op, ins: Sequence[Fact], made: Fact, noise: Fact, shape: Sequence[int]
    ) -> Fact:
        if op.backward or made.traits & {Trait.MEANT, Trait.MOVED}:
            return made
        pairs = zip(ins, op.reads, strict=False)
        claims = [c for x, value in pairs for c in self._rules.draw(op, x, value, noise, shape)]
        return made._replace(claims=made.claims.union(claims))


def _by_leaf(op: Op, ins: Sequence[Fact]) -> Iterator[Fact]:
    """The results of an operator on lists, each of which depends only on its own place in them."""
    given = list(named_arguments(op).values())
    lists = [x for x in given if isinstance(x, list) and x]
    for i in range(len(op.outs)):
        own = [*(x[i % len(x)] for x in lists), *(x for x in given if isinstance(x, Value))]
        yield join([ins[op.reads.index(x)] for x in own if isinstance(x, Value)], kind(op))


def _draws(op: Op) -> bool:
    """Attention and recurrent layers count as random even when they drop nothing."""
    if not op.aten:
        return True
    args = named_arguments(op)
    has_rate = "attention" in kind(op) or "rnn" in kind(op)
    rate = args.get("dropout_p", args.get("dropout", 0)) if has_rate else 1
    return rate != 0 and args.get("train", args.get("training")) is not False


def _described(op: Op) -> str:
    """An operator and its Python constants, in words that do not depend on the process."""
    function = getattr(op.target, "func", op.target)
    bound = getattr(op.target, "args", None) or getattr(op.target, "constants", ())
    given = [op.call.args, list(op.call.kwargs.values())] if op.call else []
    return f"{getattr(function, '__name__', type(function).__name__)}{[*_numbers([bound, given])]}"


def _numbers(x: Any) -> Iterator[Any]:
    if type(x) in (list, tuple):
        for member in x:
            yield from _numbers(member)
    elif isinstance(x, numbers.Number):
        yield x
