"""Writes down, in a graph, the operators that run on fake tensors."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.context import TensorMeta
from fshard.core.mesh import World
from fshard.distributed.host_memory import Duplicate
from fshard.plan.ir import aten_ops
from fshard.plan.ir.graph import Call, Ref, Value
from fshard.plan.trace import real_strides, subgraphs, symbolic_shapes
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.guards.closure import Effects
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.utils import dispatch, torch_compat
from fshard.utils.errors import user_frame

aten = torch.ops.aten
_UNARY = Call((Ref(0),), {}, "{}")


class Tracer:
    """The recorder. `handle` sees each operator; the other public methods are `Recorder`'s."""

    def __init__(
        self,
        graph: GraphBuilder,
        effects: Effects,
        worlds: dict[World, None],
        forced: frozenset[str],
    ) -> None:
        self.graph, self.worlds, self.forced_adjoints = graph, worlds, forced
        self.adjoints: list[str] = []
        self.collectives = 0
        self._effects = effects
        self._written: set[int] = set()
        self._uniform: set[Value] = set()
        self._regions = itertools.count(1)

    def handle(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch_compat.no_torch_function_modes():  # Fake kernels have no need of overrides.
            return self._handle(op, args, kwargs)

    def _handle(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.namespace == "profiler" and "record_function" in op.__name__:
            opened = self.graph.ranges
            self.graph.ranges = (*opened, args[0]) if "enter" in op.__name__ else opened[:-1]
        if self.graph.paused or aten_ops.is_silent(op):
            return op(*args, **kwargs)
        aten_ops.check_traceable(op, kwargs)
        if op is aten.lift_fresh.default:
            result = op(*args)
            source = self.graph.value(args[0])
            self.graph.emit(aten.clone.default, [source], [self.graph.define(result)], _UNARY)
            return result
        if torch.is_inference_mode_enabled() and dispatch.is_composite(op):
            with dispatch.intercept(self.handle):
                return op.decompose(*args, **kwargs)

        found: list[Any] = []
        args, template = self._refer(args, found)
        values, keywords = self._refer(list(kwargs.values()), found)
        kwargs = dict(zip(kwargs, values, strict=True))
        reads = [self.graph.value(x) for x in found]
        call = Call(template, dict(zip(kwargs, keywords, strict=True)), "{}")
        if reads and reads[0] in self._uniform and aten_ops.is_below_zero(op, args):
            # Layerdrop at a rate of zero asks this. No draw can change the answer.
            with dispatch.intercept(self.handle):
                return torch.tensor(False, device=args[0].device)
        result = op(*args, **kwargs)
        made = dispatch.tensors_in(result)
        for x in made:
            if x.layout != torch.strided:
                aten_ops.check_plain_dense(x, f"{user_frame()}: the result")
        if made and aten_ops.base_of(op, found, made) is None:
            result = real_strides.reordered(op, args, kwargs, result)
        self._note(op, args, kwargs, found, reads, call, result)
        return result

    def _note(
        self, op: Any, args: Any, kwargs: Any, found: list[Any], reads: Any, call: Call, result: Any
    ) -> None:
        changed = dispatch.written(op, args, kwargs)
        view = aten_ops.view_for(op)
        if view is not None:  # `x.t_()` and its kin change no data: from now on `x` is `x.t()`.
            self.graph.emit(view, reads, [self.graph.define(args[0])], call, base=0)
            return
        self._written.update(map(torch_compat.storage_id, changed))
        results: list[Any] = []
        unpack = self._pattern(result, changed, results)
        if not results and not changed and result is not None:
            return
        base = aten_ops.base_of(op, found, results)
        call = call._replace(unpack=unpack)
        # A zero tangent has no storage, and replayed as such it could not be written.
        target = aten.zeros.default if op is aten._efficientzerotensor.default else op
        if op is aten.as_strided.default and len(args) > 3 and args[3] is not None:
            # The offset counts from the storage's start, which need not be where it was.
            target, shift = aten_ops.restride, args[3] - args[0].storage_offset()
            call = call._replace(args=[*call.args[:3], self._refer([shift], found)[1][0]])
            reads = [self.graph.value(x) for x in found]
        outs = [self.graph.define(x) for x in results]
        writes = tuple(i for i, x in enumerate(found) if any(x is y for y in changed))
        impure = dispatch.is_random(op) or not (results or changed)
        self.graph.emit(target, reads, outs, call, writes=writes, base=base, impure=impure)
        if op is aten.rand.default and not args[0]:
            self._uniform.add(outs[0])
        elif op is aten._local_scalar_dense.default and results:
            symbols = torch_compat.raw_expression(result).free_symbols
            self.graph.items.update(dict.fromkeys(symbols, user_frame()))
        elif changed:
            self._uniform.clear()
        for x, out in zip(results, outs, strict=True):
            if out.symbolic:
                self.graph.bind_sizes(x)
        self.graph.check_assumptions()

    def call(
        self,
        target: Any,
        tensors: Sequence[Tensor],
        results: Sequence[TensorMeta] = (),
        writes: Sequence[int] = (),
    ) -> list[Tensor]:
        offload, impure = None, not results and not writes
        if isinstance(target, CommOp):
            self.worlds[target.mesh.world] = None
            offload = target.layouts[0].offload if target.kind == "store" else None
            impure = target.is_explicit  # Another rank may use its result.
        elif isinstance(target, Duplicate):
            offload = target.layout.offload
        reads = [self.graph.value(x) for x in tensors]
        fakes = [self.graph.new_fake(result, offload=offload) for result in results]
        outs = [self.graph.value(x) for x in fakes]
        self.graph.emit(target, reads, outs, None, writes=tuple(writes), impure=impure)
        if isinstance(target, CommOp) and target.ordered:  # It is planned as part of backward.
            self.graph.ops[-1] = self.graph.ops[-1]._replace(phase=self.graph.phase - 1)
        return fakes

    def mark(self, mark: Any, tensors: Sequence[Tensor]) -> None:
        self.graph.emit(mark, list(map(self.graph.value, tensors)), [], Call((), {}, "_"))

    def estimate(self, size: Any, like: Any) -> None:
        symbolic_shapes.estimate(size, like)

    def before_each_call(self, check: Callable[[], None]) -> None:
        self.graph.checks[check] = None

    def wrote(self, x: Tensor) -> bool:
        return torch_compat.storage_id(x) in self._written

    @contextlib.contextmanager
    def recomputed(self, save: Callable[[Any], bool] | None = None) -> Iterator[None]:
        outer = self.graph.remat_scope, self.graph.save
        if not self.graph.remat_scope:
            self.graph.remat_scope, self.graph.save = next(self._regions), save
        try:
            yield
        finally:
            self.graph.remat_scope, self.graph.save = outer

    def repeat(self, body: Callable[..., Any], rows: Sequence[Any]) -> list[Any]:
        return list(subgraphs.repeat(self.graph, self, self._effects, body, rows))

    def _refer(self, members: Sequence[Any], found: list[Any]) -> tuple[list[Any], list[Any]]:
        """Arguments with fakes for real tensors; and with a `Ref` for each thing put in `found`."""
        faked, template = list(members), list(members)
        for i, x in enumerate(members):
            if isinstance(x, list | tuple):
                faked[i], template[i] = self._refer(x, found)
            elif isinstance(x, (Tensor, *SYMBOLIC)):
                faked[i] = self.graph.fake(x) if isinstance(x, Tensor) else x
                template[i] = Ref(len(found))
                found.append(faked[i])
        return faked, template

    def _pattern(self, result: Any, changed: list[Tensor], results: list[Any]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._pattern(x, changed, results) for x in result)}]"
        is_new = isinstance(result, Tensor) and not any(result is x for x in changed)
        if is_new or self.graph.is_new_symbol(result):
            results.append(result)
            return "{}"
        return "_"
