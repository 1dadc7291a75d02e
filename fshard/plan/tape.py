"""Writes down the operators that run on fake tensors."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core import private, pytree, watch
from fshard.core.errors import FshardError, users_line
from fshard.core.layout import Rest
from fshard.core.mesh import Job
from fshard.core.move import Move
from fshard.core.recording import Blank
from fshard.core.rest import Duplicate
from fshard.plan import operators, symbols
from fshard.plan.flow import Flow
from fshard.plan.ir import RETURN, Call, Op, Program, Ref, Value
from fshard.plan.symbols import SYMBOLIC

aten = torch.ops.aten


class Tape:
    """The recorder. `handle` sees each operator; the other public methods are `Recorder`'s."""

    def __init__(self, jobs: dict[Job, None]) -> None:
        self.env = private.ShapeEnv()
        self.fake_mode = private.FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.ops: list[Op] = []
        self.captured: dict[Value, Tensor] = {}
        """Real tensors that the function closed over, or made from Python data."""
        self.jobs = jobs
        self._values: dict[int, Value] = {}
        self._storages: dict[int, int] = {}
        self._fakes: dict[int, Tensor] = {}
        self._alive: list[object] = []  # Keeps the ids above from being reused.
        self._numbers: dict[Any, Value] = {}
        self._assumed: set[Any] = set()
        self._written: set[int] = set()
        self._uniform: set[Value] = set()
        self._regions = itertools.count(1)
        self._region = self._span = 0
        self._paused = False

    def blank(
        self, like: Any, stride: Sequence[int] | None = None, rest: Rest | None = None
    ) -> Tensor:
        """A new fake tensor with the shape, dtype and device of `like`, that no operation made."""
        paused, self._paused = self._paused, True
        try:
            with private.no_transforms(), self.fake_mode:
                options = {"dtype": like.dtype, "device": like.device}
                if stride is None:
                    fake = torch.empty(like.shape, **options)
                else:
                    fake = torch.empty_strided(like.shape, stride, **options)
                self._define(fake, rest)
        finally:
            self._paused = paused
        return fake

    def value(self, x: Any) -> Value:
        """The value that a tensor or a symbolic number has at this point."""
        if isinstance(x, SYMBOLIC):
            return self._number(x.node.expr)
        x = self._fake(x)
        found = self._values.get(id(x))
        if found is None:
            raise FshardError(
                f"{users_line()}: this uses a fake tensor that this recording did not make, such "
                "as one that an earlier call stored. Return tensors instead of storing them."
            )
        if self._storages[id(x)] != private.storage_id(x):
            raise FshardError(
                f"{users_line()}: this uses a tensor whose `.data` was assigned, which a plan "
                "cannot follow. Use the other tensor, or copy from it."
            )
        return found

    def bind_sizes(self, x: Tensor) -> None:
        """Reads from `x`, when the plan runs, each symbol that first appears among its sizes."""
        for dim, size in enumerate(x.shape):
            if self._is_new_symbol(size):
                out = self._numbers[private.raw_expression(size)] = Value()
                self._emit(Tensor.size, [self.value(x)], [out], Call((Ref(0), dim), {}, "{}"))

    def handle(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._paused or operators.is_silent(op):
            return op(*args, **kwargs)
        operators.refuse_unrecordable(op, kwargs)
        if op is aten.lift_fresh.default:
            result = op(*args)
            source = self.value(args[0])
            self._emit(aten.clone.default, [source], [self._define(result)], _UNARY)
            return result
        if torch.is_inference_mode_enabled() and operators.is_composite(op):
            with watch.intercept(self.handle):
                return op.decompose(*args, **kwargs)

        found: list[Any] = []
        args, template = self._refer(args, found)
        values, keywords = self._refer(list(kwargs.values()), found)
        kwargs = dict(zip(kwargs, values, strict=True))
        reads = [self.value(x) for x in found]
        call = Call(template, dict(zip(kwargs, keywords, strict=True)), "{}")
        if reads and reads[0] in self._uniform and operators.is_below_zero(op, args):
            # Layerdrop at a rate of zero asks this. No draw can change the answer.
            with watch.intercept(self.handle):
                return torch.tensor(False, device=args[0].device)
        result = op(*args, **kwargs)
        self._note(op, args, kwargs, found, reads, call, result)
        return result

    def _note(
        self, op: Any, args: Any, kwargs: Any, found: list[Any], reads: Any, call: Call, result: Any
    ) -> None:
        changed = watch.written(op, args, kwargs)
        view = operators.view_for(op)
        if view is not None:  # `x.t_()` and its kin change no data: from now on `x` is `x.t()`.
            self._emit(view, reads, [self._define(args[0])], call, base=0)
            return
        self._written.update(map(private.storage_id, changed))
        results: list[Any] = []
        unpack = self._pattern(result, changed, results)
        if not results and not changed and result is not None:
            return
        base = operators.base_of(op, found, results)
        call = call._replace(unpack=unpack)
        # A zero tangent has no storage, and replayed as such it could not be written.
        target = aten.zeros.default if op is aten._efficientzerotensor.default else op
        if op is aten.as_strided.default and len(args) > 3 and args[3] is not None:
            # The offset counts from the storage's start, which need not be where it was.
            target, shift = operators.restride, args[3] - args[0].storage_offset()
            call = call._replace(args=[*call.args[:3], self._refer([shift], found)[1][0]])
            reads = [self.value(x) for x in found]
        outs = [self._define(x) for x in results]
        writes = tuple(i for i, x in enumerate(found) if any(x is y for y in changed))
        essential = watch.is_random(op) or not (results or changed)
        self._emit(target, reads, outs, call, writes=writes, base=base, essential=essential)
        if op is aten.rand.default and not args[0]:
            self._uniform.add(outs[0])
        elif changed:
            self._uniform.clear()
        for x, out in zip(results, outs, strict=True):
            if out.symbolic:
                self.bind_sizes(x)
        self._check_assumptions()

    def call(
        self,
        target: Any,
        tensors: Sequence[Tensor],
        results: Sequence[Blank] = (),
        writes: Sequence[int] = (),
    ) -> list[Tensor]:
        rest, essential = None, not results and not writes
        if isinstance(target, Move):
            self.jobs[target.mesh.job] = None
            rest = target.layouts[0].rest if target.kind == "store" else None
            essential = target.is_plain  # Another rank may use its result.
        elif isinstance(target, Duplicate):
            rest = target.layout.rest
        reads = [self.value(x) for x in tensors]
        fakes = [self.blank(result, rest=rest) for result in results]
        outs = [self.value(x) for x in fakes]
        self._emit(target, reads, outs, None, writes=tuple(writes), essential=essential)
        return fakes

    def wrote(self, x: Tensor) -> bool:
        return private.storage_id(x) in self._written

    @contextlib.contextmanager
    def recomputed(self) -> Iterator[None]:
        outer = self._region
        self._region = outer or next(self._regions)
        try:
            yield
        finally:
            self._region = outer

    def repeat(self, body: Callable[..., Any], rows: Sequence[Any]) -> list[Any]:
        known: dict[object, Any] = {}
        results = []
        for row in rows:
            leaves, structure = pytree.flatten(row)
            key = structure, *(self._outline(x) for x in leaves)
            routine, shared, output = known.pop(key, None) or self._subroutine(body, row)
            if not any(v.symbolic for v in routine.outputs):
                known[key] = routine, shared, output
            reads = [self.value(x) for x in leaves if isinstance(x, Tensor)] + shared
            output = pytree.replace(output, torch.is_tensor, self._blanks_like)
            made = [x for x in pytree.leaves(output) if isinstance(x, Tensor)]
            flow = Flow(routine)
            writes = tuple(i for i, v in enumerate(routine.inputs) if flow.is_written(v))
            outs = [self.value(x) for x in made]
            self._emit(routine, reads, outs, None, writes=writes, essential=True)
            for x in made:
                self.bind_sizes(x)
            results.append(output)
        return results

    def _subroutine(self, body: Callable[..., Any], row: Any) -> tuple[Program, list[Value], Any]:
        """`body` as a program of the row's tensors and the outer values it uses; its result."""
        outer = self.ops, self._numbers
        self.ops, self._numbers = [], dict(self._numbers)
        try:
            row = pytree.replace(row, torch.is_tensor, self._blanks_like)
            own = [self.value(x) for x in pytree.leaves(row) if isinstance(x, Tensor)]
            # Copies, so that no result is a view of something outside.
            output = pytree.replace(body(row), torch.is_tensor, lambda xs: map(torch.clone, xs))
            made = [self.value(x) for x in pytree.leaves(output) if isinstance(x, Tensor)]
            ops = (*self.ops, Op(RETURN, tuple(made), essential=True, span=self._span))
        finally:
            self.ops, self._numbers = outer
        inside = {*own, *(v for op in ops for v in op.outs)}
        shared = list(dict.fromkeys(v for op in ops for v in op.reads if v not in inside))
        return Program((*own, *shared), ops), shared, output

    def _blanks_like(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return [self.blank(x, x.stride()) for x in xs]

    def _outline(self, x: Any) -> object:
        return str((x.shape, x.stride(), x.dtype, x.device)) if isinstance(x, Tensor) else id(x)

    def _emit(self, target: Any, reads: Any, outs: Any, call: Call | None, **traits: Any) -> None:
        self._span += private.in_backward() != self._span % 2
        traits.update(span=self._span, region=self._region, line=users_line())
        self.ops.append(Op(target, tuple(reads), tuple(outs), call, **traits))

    def _fake(self, x: Tensor) -> Tensor:
        if type(x) is private.FakeTensor:
            return x
        if id(x) not in self._fakes:
            operators.refuse_exotic(x, f"{users_line()}: a tensor that the function closes over")
            fake = self._fakes[id(x)] = self.blank(x, x.stride())
            self.captured[self._values[id(fake)]] = x
        return self._fakes[id(x)]

    def _define(self, x: Any, rest: Rest | None = None) -> Value:
        if isinstance(x, SYMBOLIC):
            return self._numbers.setdefault(private.raw_expression(x), Value())
        if x.layout != torch.strided:
            operators.refuse_exotic(x, f"{users_line()}: the result")
        shape, stride = tuple(x.shape), x.stride()
        symbolic = not all(type(n) is int for n in (*shape, *stride))
        if symbolic:
            shape, stride = tuple(map(symbols.hint, shape)), tuple(map(symbols.hint, stride))
        self._alive.append(x)
        self._storages[id(x)] = private.storage_id(x)
        made = self._values[id(x)] = Value(shape, stride, x.dtype, x.device, rest, symbolic)
        return made

    def _refer(self, members: Sequence[Any], found: list[Any]) -> tuple[list[Any], list[Any]]:
        """Arguments with fakes for real tensors; and with a `Ref` for each thing put in `found`."""
        faked, template = list(members), list(members)
        for i, x in enumerate(members):
            if isinstance(x, list | tuple):
                faked[i], template[i] = self._refer(x, found)
            elif isinstance(x, (Tensor, *SYMBOLIC)):
                faked[i] = self._fake(x) if isinstance(x, Tensor) else x
                template[i] = Ref(len(found))
                found.append(faked[i])
        return faked, template

    def _pattern(self, result: Any, changed: list[Tensor], results: list[Any]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._pattern(x, changed, results) for x in result)}]"
        is_new = isinstance(result, Tensor) and not any(result is x for x in changed)
        if is_new or self._is_new_symbol(result):
            results.append(result)
            return "{}"
        return "_"

    def _is_new_symbol(self, x: Any) -> bool:
        if not isinstance(x, SYMBOLIC):
            return False
        expression = private.raw_expression(x)
        if isinstance(x, torch.SymBool):
            return bool(expression.free_symbols - self._numbers.keys())
        return expression.is_Symbol and expression not in self._numbers

    def _number(self, expression: Any) -> Value:
        if expression not in self._numbers:
            if expression.is_Symbol:
                raise FshardError(
                    f"{users_line()}: this uses a size or truth value that depends on data in a "
                    "way that jit cannot follow. Keep it in a tensor, or run without jit."
                )
            evaluate, free = symbols.formula(expression)
            reads, out = [self._number(symbol) for symbol in free], Value()
            self._emit(evaluate, reads, [out], Call(list(map(Ref, range(len(free)))), {}, "{}"))
            self._numbers[expression] = out
        return self._numbers[expression]

    def _check_assumptions(self) -> None:
        self.env.pending_fresh_unbacked_symbols.clear()
        if self.env.num_deferred_runtime_asserts == len(self._assumed):
            return
        for claim in itertools.chain.from_iterable(self.env.deferred_runtime_asserts.values()):
            if id(claim) not in self._assumed and claim.expr.free_symbols <= self._numbers.keys():
                self._assumed.add(id(claim))
                call = Call((Ref(0), str(claim.expr)), {}, "_")
                self._emit(symbols.require, [self._number(claim.expr)], [], call, essential=True)


_UNARY = Call((Ref(0),), {}, "{}")
