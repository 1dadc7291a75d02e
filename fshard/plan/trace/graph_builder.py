"""The operations recorded so far, and the value that each fake tensor and symbol stands for."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fshard.core.layout import OffloadTarget
from fshard.plan.ir import aten_ops
from fshard.plan.ir.graph import Call, Op, Ref, Target, Value
from fshard.plan.trace import symbolic_shapes
from fshard.plan.trace.origins import Origins
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.utils import dispatch, torch_compat
from fshard.utils.errors import CannotRecordError, FshardError, user_frame

_MADE_AT = "_fshard_made_at"


def _escaped(x: Tensor | None) -> str:
    line = getattr(x, _MADE_AT, None)
    origin = f"made at {line}" if line else "that stood for an argument"
    return (
        f"{user_frame()}: this uses a fake tensor, {origin} while jit recorded a function, which "
        "stored it in a cache, a list or an attribute. It has no values. Return tensors instead of "
        "storing them, or fill the cache before the first call."
    )


class GraphBuilder:
    def __init__(self) -> None:
        self.env = torch_compat.ShapeEnv()
        self.fake_mode = torch_compat.fake_mode(self.env)
        self.ops: list[Op] = []
        self.outer_ops: tuple[Op, ...] = ()
        """While a subgraph is recorded, those that came before it."""
        self.captured: dict[Value, Tensor] = {}
        """Real tensors that the function closed over, or made from Python data."""
        self._values: dict[int, Value] = {}
        self._originals: dict[Value, Any] = {}
        self._storages: dict[int, int] = {}
        self._origins = Origins()
        self._lines: dict[Value, str] = {}
        self._fakes: dict[int, Tensor] = {}
        self._alive: list[object] = []  # Keeps the ids above from being reused.
        self.numbers: dict[Any, Value] = {}
        self.items: dict[Any, str] = {}
        """The line of the `.item()` that gave each symbol."""
        self.masks: dict[object, Any] = {}
        """What is known of each attention mask."""
        self.checks: dict[Callable[[], None], None] = {}
        self._assumed: set[Any] = set()
        self.remat_scope = self.phase = 0
        self.save: Callable[[Any], bool] | None = None
        """Which operators the outermost `remat` keeps the results of."""
        self.paused = self.in_branch = False
        self.arguments: set[int] = set()
        self.ranges: tuple[str, ...] = ()
        """The names of the profiler's ranges that are open."""

    def new_fake(
        self, like: Any, stride: Sequence[int] | None = None, offload: OffloadTarget | None = None
    ) -> Tensor:
        """A new fake tensor with the shape, dtype and device of `like`, that no operation made."""
        with torch_compat.no_dispatch_modes(), torch_compat.no_transforms():
            if stride is None:
                meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
            else:
                meta = torch.empty_strided(like.shape, stride, dtype=like.dtype, device="meta")
        fake: Tensor = torch_compat.FakeTensor(self.fake_mode, meta, like.device)
        self.define(fake, offload)
        return fake

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Operators within are not recorded."""
        paused, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = paused

    def retire_fakes(self) -> None:
        """From now on, using a fake tensor that the function has stored is an error."""

        def refuse(_: object, __: object, args: Any = (), kwargs: Any = None) -> NoReturn:
            found = dispatch.tensors_in([args, list((kwargs or {}).values())])
            fakes = (x for x in found if type(x) is torch_compat.FakeTensor)
            raise FshardError(_escaped(next(fakes, None)))

        for x in self._alive:
            setattr(x, _MADE_AT, self._lines.get(self._values[id(x)]))
        self.fake_mode.dispatch = refuse

    def value(self, x: Any) -> Value:
        """The value that a tensor or a symbolic number has at this point."""
        if isinstance(x, SYMBOLIC):
            number = self._number(x.node.expr)
            self._originals[number] = x
            return number
        x = self.fake(x)
        found = self._values.get(id(x))
        if found is None:
            raise FshardError(_escaped(x))
        if self._storages[id(x)] != torch_compat.storage_id(x):
            return self._reassigned(x)
        return found

    def original(self, value: Value) -> Any:
        """The fake tensor or symbolic number that `value` was made for."""
        return self._originals[value]

    def _reassigned(self, x: Tensor) -> Value:
        """After `x.data = y`, `x` stands for what `y` does."""

        def place(y: Any) -> object:
            return str((y.shape, y.stride(), y.storage_offset(), y.dtype))

        storage = torch_compat.storage_id(x)
        sources = (y for y in reversed(self._alive) if self._storages[id(y)] == storage)
        source = next((y for y in sources if place(y) == place(x)), None)
        if source is None or id(x) in self.arguments:
            raise CannotRecordError(
                f"{user_frame()}: the `.data` of an argument was assigned, which a plan cannot "
                "follow. Return the other tensor, or copy from it."
            )
        self._values[id(x)], self._storages[id(x)] = self._values[id(source)], storage
        return self._values[id(x)]

    def bind_sizes(self, x: Tensor) -> None:
        """Reads from `x`, when the plan runs, each symbol that first appears among its sizes."""
        for dim, size in enumerate(x.shape):
            if self.is_new_symbol(size):
                out = self.numbers[torch_compat.raw_expression(size)] = Value()
                self.emit(Tensor.size, [self.value(x)], [out], Call((Ref(0), dim), {}, "{}"))

    def emit(self, target: Target, reads: Any, outs: Any, call: Call | None, **traits: Any) -> None:
        self.phase += torch_compat.in_backward() != self.phase % 2
        traits.update(phase=self.phase, remat_scope=self.remat_scope, ranges=self.ranges)
        traits["line"], traits["modules"] = self._origins.current()
        if self.save is not None and isinstance(target, torch_compat.OpOverload):
            traits["saved"] = bool(self.save(target))
        self.ops.append(Op(target, tuple(reads), tuple(outs), call, **traits))
        self._lines.update(dict.fromkeys(outs, traits["line"]))

    def fake(self, x: Tensor) -> Tensor:
        if type(x) is torch_compat.FakeTensor:
            return x
        if id(x) not in self._fakes:
            aten_ops.check_plain_dense(x, f"{user_frame()}: a tensor that the function closes over")
            fake = self._fakes[id(x)] = self.new_fake(x, x.stride())
            self.captured[self._values[id(fake)]] = x
        return self._fakes[id(x)]

    def inputs_among(self, storages: Container[int]) -> dict[int, Value]:
        """The argument or closed-over tensor that owns each of `storages`, where one does."""
        inputs = self.arguments | set(map(id, self._fakes.values()))
        return {self._storages[x]: self._values[x] for x in inputs if self._storages[x] in storages}

    def define(self, x: Any, offload: OffloadTarget | None = None) -> Value:
        if isinstance(x, SYMBOLIC):
            return self.numbers.setdefault(torch_compat.raw_expression(x), Value())
        shape, stride = tuple(x.shape), x.stride()
        symbolic = not all(type(n) is int for n in (*shape, *stride))
        if symbolic:
            shape, stride = (
                tuple(map(symbolic_shapes.hint, shape)),
                tuple(map(symbolic_shapes.hint, stride)),
            )
        self._alive.append(x)
        self._storages[id(x)] = torch_compat.storage_id(x)
        made = self._values[id(x)] = Value(shape, stride, x.dtype, x.device, offload, symbolic)
        self._originals[made] = x
        return made

    def is_new_symbol(self, x: Any) -> bool:
        if not isinstance(x, SYMBOLIC):
            return False
        expression = torch_compat.raw_expression(x)
        if isinstance(x, torch.SymBool):
            return bool(expression.free_symbols - self.numbers.keys())
        return expression.is_Symbol and expression not in self.numbers

    def _number(self, expression: Any) -> Value:
        if expression not in self.numbers:
            if expression.is_Symbol:
                raise CannotRecordError(
                    f"{user_frame()}: this uses a size or truth value that depends on data in a "
                    "way that jit cannot follow. Keep it in a tensor."
                )
            evaluate, free = symbolic_shapes.formula(expression)
            reads, out = [self._number(symbol) for symbol in free], Value()
            self.emit(evaluate, reads, [out], Call(list(map(Ref, range(len(free)))), {}, "{}"))
            self.numbers[expression] = out
        return self.numbers[expression]

    def check_assumptions(self) -> None:
        self.env.pending_fresh_unbacked_symbols.clear()
        if self.env.num_deferred_runtime_asserts == len(self._assumed):
            return
        for claim in itertools.chain.from_iterable(self.env.deferred_runtime_asserts.values()):
            if id(claim) not in self._assumed and claim.expr.free_symbols <= self.numbers.keys():
                self._assumed.add(id(claim))
                call = Call((Ref(0), str(claim.expr)), {}, "_")
                holds = self._number(claim.expr)
                self.emit(symbolic_shapes.require, [holds], [], call, impure=True)
