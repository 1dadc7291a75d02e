"""A recorded step: a straight line of operations on values.

Operations may write in place and may return views, as they did when recorded. Passes keep that
right by reasoning about roots: a value's root is the one that owns its storage.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from fshard.core.comm_op import CommOp
from fshard.core.layout import OffloadTarget
from fshard.utils.dispatch import is_random
from fshard.utils.torch_compat import OpOverload


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor or, without a dtype, a Python object. A symbolic size holds its recorded value."""

    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    offload: OffloadTarget | None = None
    symbolic: bool = False

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> "Value":
        stride = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        return Value(tuple(shape), stride, dtype, device)

    @property
    def nbytes(self) -> int:
        if self.dtype is None:
            return 0
        if 0 not in self.stride:
            return math.prod(self.shape) * self.dtype.itemsize
        sizes = (min(n, 1) if s == 0 else n for n, s in zip(self.shape, self.stride, strict=True))
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def meta(self) -> tuple[object, ...]:
        """Equal for tensors of fixed size that can stand in for each other."""
        if self.symbolic or self.dtype is None:
            return (self,)
        steps = tuple(s for n, s in zip(self.shape, self.stride, strict=True) if n > 1)
        return self.shape, steps, self.dtype, self.device, self.offload

    def twin(self) -> "Value":
        return Value(self.shape, self.stride, self.dtype, self.device, self.offload, self.symbolic)


class Ref(NamedTuple):
    """Stands in an operation's arguments for one of the values that it reads."""

    place: int


class Call(NamedTuple):
    """How to call an operator. `unpack` is an assignment target, with `{}` for each result."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    unpack: str


class Op(NamedTuple):
    """One step. Without a `call`, `target` takes the `reads` and returns a list of the `outs`."""

    target: "Target"
    reads: tuple[Value, ...] = ()
    outs: tuple[Value, ...] = ()
    call: Call | None = None
    writes: tuple[int, ...] = ()
    """Which of the reads it changes in place."""
    base: int | None = None
    """Which of the reads its results are views of."""
    impure: bool = False
    """Whether it must run, in its turn, even if nothing reads its results."""
    phase: int = 0
    """Counts the turns between forward and backward: even phases run forward."""
    remat_scope: int = 0
    """Which call of `remat` it belongs to, if any."""
    line: str = ""
    """The user's line. In backward, that of the forward operation which it differentiates."""
    modules: tuple[str, ...] = ()
    """Likewise the names of the `nn.Module`s that it ran in, outermost first."""
    ranges: tuple[str, ...] = ()
    """The `record_function` ranges that it was recorded in, outermost first."""
    saved: bool = False
    """Whether that `remat` keeps its results."""

    @property
    def backward(self) -> bool:
        return self.phase % 2 == 1

    @property
    def written(self) -> Iterator[Value]:
        return (self.reads[i] for i in self.writes)

    @property
    def aten(self) -> OpOverload | None:
        """The target, if it is one of torch's own operators."""
        is_aten = isinstance(self.target, OpOverload) and self.target.namespace == "aten"
        return self.target if is_aten else None  # type: ignore[return-value]

    @property
    def is_view(self) -> bool:
        """Whether all it does is to give views of one operand."""
        only_views = len(self.outs) == 1 or bool(self.aten and self.aten.is_view)
        return self.base is not None and only_views and not self.impure and not self.writes

    @property
    def bodies(self) -> Sequence["Program"]:
        """The programs that it runs, in order: a subgraph, or each distinct body of a loop."""
        return [self.target] if type(self.target) is Program else getattr(self.target, "bodies", ())

    @property
    def is_random(self) -> bool:
        return isinstance(self.target, OpOverload) and is_random(self.target)

    @property
    def kind(self) -> str | None:
        """The kind of its collective, if it is one, or the start of one, or the wait."""
        return self.comm.kind if isinstance(self.target, (CommOp, _Half)) else None

    @property
    def comm(self) -> CommOp:
        assert isinstance(self.target, (CommOp, _Half))
        return self.target if isinstance(self.target, CommOp) else self.target.comm

    @property
    def comm_bytes(self) -> int:
        """The size of the full tensors of a collective that is not split, or is starting."""
        return sum(self.comm.sizes(self.reads))

    def reading(self, swaps: Mapping[Value, Value]) -> "Op":
        reads = tuple([swaps.get(v, v) for v in self.reads])
        return self if reads == self.reads else self._replace(reads=reads)

    def sibling(self, target: "Target", reads: Iterable[Value], outs: Iterable[Value] = ()) -> "Op":
        """Another operation, attributed to the same phase and origin."""
        reads, outs = tuple(reads), tuple(outs)
        origin: dict[str, Any] = {"line": self.line, "modules": self.modules, "ranges": self.ranges}
        return Op(target, reads, outs, phase=self.phase, **origin)


@dataclass(frozen=True, eq=False)
class _Half:
    comm: CommOp


class Start(_Half):
    """Begins a collective on its reads, and gives a handle."""


class Wait(_Half):
    """Reads the handle, and the operands to keep them alive and unchanged. Gives the results."""


class Control(enum.StrEnum):
    FREE = "free"
    """Drops its reads."""
    RETURN = "return"
    """Ends a program, and reads its results."""


FREE, RETURN = Control


class Carried(NamedTuple):
    """What stays from one microbatch to the next, so that a collective of `kind` runs only once:
    a gathered weight, or a sum of gradients."""

    kind: str
    path: str
    nbytes: int


@dataclass(frozen=True, eq=False)
class Program:
    """Operations on inputs. As the target of an operation, a program is a subgraph."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    turns: int = 1
    """How often it runs, as the body of a loop."""
    carried: tuple[Carried, ...] = ()

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.ops[-1].reads

    def running(self, ops: Iterable[Op]) -> "Program":
        return dataclasses.replace(self, ops=tuple(ops))

    def unrolled(self) -> Iterator[Op]:
        """Every operation in the order that it runs, with subgraphs expanded.

        Each body of a loop comes once, however many `turns` it has.
        """
        for op in self.ops:
            for body in op.bodies:
                yield from body.unrolled()
            if not op.bodies:
                yield op


class Loop(Hashable, Protocol):
    """A target that runs programs of its own on tiles of at most `rows` of its `count` rows."""

    @property
    def bodies(self) -> Sequence[Program]: ...

    @property
    def rows(self) -> int: ...

    @property
    def count(self) -> int: ...

    @property
    def is_head(self) -> bool: ...


Target = OpOverload | CommOp | Start | Wait | Program | Loop | Control | Callable[..., Any]


def is_comm(op: Op, *kinds: str) -> bool:
    """Whether `op` communicates sharded leaves, by one of `kinds`, and has not been split yet."""
    return isinstance(op.target, CommOp) and op.target.kind in kinds and not op.target.is_explicit


def split(op: Op) -> tuple[Op, Op]:
    """The start and the wait that together do the collective `op`."""
    handle = Value()
    start = op.sibling(Start(op.comm), op.reads, [handle])
    return start, op.sibling(Wait(op.comm), [handle, *op.reads], op.outs)


def clone(op: Op, source: Value, copy: Value) -> Op:
    """An operation beside `op` that copies `source`."""
    made = op.sibling(torch.ops.aten.clone.default, [source], [copy])
    return made._replace(call=Call((Ref(0),), {}, "{}"))


def rearranged(
    ops: Sequence[Op], before: Mapping[int, Sequence[Op]], dropped: Iterable[int] = ()
) -> list[Op]:
    """`ops` without those at the `dropped` positions, and with `before[i]` ahead of position i."""
    gone, result = set(dropped), list[Op]()
    for i, op in enumerate(ops):
        result += before.get(i, ())
        if i not in gone:
            result.append(op)
    return result
