"""Runs a verified program on real tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from fshard.core import CommOp, Fingerprint
from fshard.distributed import agree, digest, transport
from fshard.distributed.eager import REMEDY
from fshard.distributed.transport import transfers
from fshard.distributed.transport.base import Work
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.graph import Op, Program, Start, Wait
from fshard.plan.runtime import views
from fshard.plan.runtime.codegen import Source
from fshard.plan.runtime.inductor import compile_regions
from fshard.utils import FshardError, PeerError, torch_compat


class Executable:
    """A program as a Python function. With `compiled`, Inductor does the computation."""

    def __init__(self, program: Program, *, compiled: bool) -> None:
        flow, source, self.compiled = Flow(program), Source(), compiled
        subgraphs = {op.target for op in program.ops if isinstance(op.target, Program)}
        self._subgraphs = {p: Executable(p, compiled=compiled) for p in subgraphs}
        self._ops = compile_regions(program) if compiled else program.ops
        inputs = set(program.inputs)
        self._first_write = next(
            (i for i, op in enumerate(self._ops) if inputs & set(map(flow.root, op.written))),
            len(self._ops),
        )
        starts = [op for op in program.unrolled() if isinstance(op.target, Start)]
        starts = [op for op in starts if not op.comm.is_transfer]
        self.meshes = tuple(dict.fromkeys(op.comm.mesh for op in starts))
        self.fingerprints = [claim for op in starts for claim in _fingerprints(op)]
        """What ranks must agree on before they run it. Symbolic sizes are compared later."""
        self.digest = digest(self.fingerprints).hex()
        gated = branches.cases(program.ops).__contains__
        ops = map(views.tolerant(flow), map(self._lowered, self._ops))
        guards = (branches.condition(op, gated) for op in self._ops)
        lines = list(map(source.line, ops, guards))
        self._run = self._profiled = source.define(source.reporting(program.inputs, lines))
        self._ranges = _Ranges()
        if any(op.ranges for op in self._ops):
            enter, pairs = source.constant(self._ranges.move_to), zip(self._ops, lines, strict=True)
            lines = [f"{enter}({op.ranges!r}); {line}" for op, line in pairs]
            self._profiled = source.define(source.reporting(program.inputs, lines))

    def __call__(self, *inputs: Any, on_clobbered: Callable[[], None] = lambda: None) -> list[Any]:
        """The outputs. If it fails after writing to an input, `on_clobbered` is called."""

        def failed(error: BaseException, step: int, variables: dict[str, Any]) -> None:
            if step >= self._first_write:
                on_clobbered()
            if isinstance(error, Exception) and not isinstance(error, PeerError):
                _drain(list(variables.values()))
                if not isinstance(error, FshardError):
                    error.add_note(f"jit recorded this operation at {self._ops[step].line}")

        run = self._profiled if torch_compat.profiler_enabled() else self._run
        try:
            outputs: list[Any] = run(failed, *inputs)
        finally:
            self._ranges.move_to(())
        return outputs

    def _lowered(self, op: Op) -> Op:
        if isinstance(op.target, Start):
            unsure = any(value.symbolic for value in op.reads)
            return op._replace(target=functools.partial(_start, op.comm, unsure))
        if isinstance(op.target, Wait):
            return op._replace(target=Work.wait, reads=op.reads[:1])
        if isinstance(op.target, Program):
            return op._replace(target=self._subgraphs[op.target])
        return op


class _Ranges:
    """The profiler's ranges that are open. One that the passes have split is entered again."""

    def __init__(self) -> None:
        self._open: list[record_function] = []

    def move_to(self, names: tuple[str, ...]) -> None:
        while tuple(x.name for x in self._open) != names[: len(self._open)]:
            self._open.pop().__exit__(None, None, None)
        self._open += [record_function(name).__enter__() for name in names[len(self._open) :]]


def _fingerprints(op: Op) -> Iterator[Fingerprint]:
    yield from op.comm.fingerprints(None if any(v.symbolic for v in op.reads) else op.reads)
    yield "the end of a bucket", f"{len(op.reads)} leaves"


def _start(comm: CommOp, unsure: bool, *xs: Tensor) -> list[Work]:
    if unsure:
        agree(comm.mesh, list(comm.fingerprints(xs)), REMEDY)
    return [transport.start(comm, xs)]


def _drain(values: Sequence[object]) -> None:
    """Ends what is in flight, so that the mesh stays usable if every rank failed alike."""
    for value in values:
        if isinstance(value, Work):
            with contextlib.suppress(FshardError):
                value.drain()
    transfers.settle()


def run(plan: Executable, inputs: Sequence[Tensor], on_clobbered: Callable[[], None]) -> list[Any]:
    # Casts are in the program already. Grad mode is on, though autograd is skipped, since some
    # kernels (the CPU's LSTM) otherwise leave out what their backward needs.
    plain = [x.detach() if x.requires_grad else x for x in inputs]
    skip = contextlib.nullcontext if plan.compiled else torch_compat.below_autograd
    with torch.inference_mode(False), torch.enable_grad(), torch_compat.no_autocast(), skip():
        return plan(*plain, on_clobbered=on_clobbered)
