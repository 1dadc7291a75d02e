"""Runs a verified program on real tensors."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Fingerprint
from fshard.core.context import set_context_var
from fshard.core.mesh import Mesh
from fshard.distributed import transport
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.rounds import already_broadcast, digest
from fshard.distributed.eager import REMEDY
from fshard.distributed.transport import transfers
from fshard.distributed.transport.base import Work
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait
from fshard.plan.ir.row_loop import RowLoop
from fshard.plan.runtime import codegen, row_loop
from fshard.plan.runtime.codegen import Source
from fshard.plan.runtime.inductor import compile_regions
from fshard.plan.runtime.profiling import Ranges, profiled
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, PeerLostError

# How far one run of a plan has come, and what a GPU rank owes the others if it fails.
#
# On CPUs a failed rank hangs up, and the others stop at their next wait. With NCCL they would not:
# their hosts run ahead, and their streams wait for ever. So there a failed rank goes on with the
# collectives, on zeros, as far as the next agreement. One comes before the first write to an
# argument, so that nothing computed from those zeros is kept.


class Progress:
    """`stops` are the counts of `starts` at which the ranks of `mesh` agree to go on."""

    def __init__(self, mesh: Mesh | None, starts: Sequence[Op], stops: Collection[int]) -> None:
        self._mesh, self._starts, self._stops = mesh, starts, set(stops)
        self._started = 0
        self.written: set[str] = set()
        """The kinds of input that may have been written."""

    def start(self, comm: CommOp, xs: Sequence[Tensor], *, unsure: bool) -> Work:
        self._stop()
        if unsure:
            agree(comm.mesh, list(comm.fingerprints(xs)), REMEDY)
        work = transport.start(comm, xs)
        self._started += 1
        return work

    def before_writing(self, kind: str) -> None:
        self._stop()
        self.written.add(kind)

    def finish(self) -> None:
        self._stop()
        if self._mesh is not None:
            agree(self._mesh, [("the end of a plan", "")], REMEDY)

    def stand_in(self) -> None:
        for op in self._starts[self._started :]:
            unsure = op.comm.is_ragged or any(v.symbolic for v in op.reads)
            if self._started in self._stops or unsure:
                return
            zeros = [torch.zeros(v.shape, dtype=v.dtype, device=v.device) for v in op.reads]
            transport.start(op.comm, zeros).wait()
            self._started += 1

    def _stop(self) -> None:
        if self._started in self._stops and self._mesh is not None:
            agree(self._mesh, [("the first write of a plan", "")], REMEDY)
            self._stops.remove(self._started)


# Runs a verified program on real tensors.


class _Run(NamedTuple):
    progress: Progress
    in_flight: list[Work]
    """Where a plan that fails leaves the collectives that it had begun."""


_run: ContextVar[_Run | None] = ContextVar("fshard.run", default=None)


def _running() -> _Run:
    found = _run.get()
    assert found is not None
    return found


class Executable:
    """A program as a Python function. With `compiled`, Inductor does the computation.

    `kinds` has some of the inputs. Its `Progress` is told before the first write to each kind.
    """

    def __init__(self, program: Program, kinds: Mapping[Value, str], *, compiled: bool) -> None:
        flow, source, self.compiled = Flow(program), Source(), compiled
        subgraphs = {op.target for op in program.ops if isinstance(op.target, Program)}
        self._subgraphs = {p: Executable(p, {}, compiled=compiled) for p in subgraphs}
        self._ops = compile_regions(program) if compiled else program.ops
        firsts: dict[str, int] = {}
        self.written: set[Value] = set()
        for i, op in enumerate(self._ops):
            for root in filter(kinds.__contains__, map(flow.root, op.written)):
                firsts.setdefault(kinds[root], i)
                self.written.add(root)
        earlier = (_starts(Program((), tuple(self._ops[:i]))) for i in firsts.values())
        self.stops = {len(ops) for ops in earlier if ops and ops[0].comm.mesh.device.type != "cpu"}
        """On GPUs, how many collectives have begun at each of those writes."""
        self.starts = starts = _starts(program)
        self.meshes = tuple(dict.fromkeys(op.comm.mesh for op in starts))
        self.fingerprints = [claim for op in starts for claim in _fingerprints(op)]
        """What ranks must agree on before they run it. Symbolic sizes are compared later."""
        self.digest = digest(self.fingerprints).hex()
        gated = branches.cases(program.ops).__contains__
        ops = map(codegen.tolerant(flow), map(self._lowered, self._ops))
        guards = (branches.condition(op, gated) for op in self._ops)
        lines = list(map(source.line, ops, guards))
        for kind, i in firsts.items():
            lines[i] = f"{source.constant(_before_writing)}({kind!r}); {lines[i]}"
        self._run = source.define(source.reporting(program.inputs, lines))
        self._ranges = Ranges()
        self._profiled = functools.cache(
            functools.partial(profiled, source, program.inputs, self._ops, lines, self._ranges)
        )

    def __call__(self, *inputs: Any) -> list[Any]:
        def failed(error: BaseException, step: int, variables: dict[str, Any]) -> None:
            if isinstance(error, Exception) and not isinstance(error, FshardError):
                error.add_note(f"jit recorded this operation at {self._ops[step].line}")
            _running().in_flight.extend(x for x in variables.values() if isinstance(x, Work))
            variables.clear()

        run = self._profiled() if torch_compat.profiler_enabled() else self._run
        try:
            outputs: list[Any] = run(failed, *inputs)
        finally:
            self._ranges.move_to(())
        return outputs

    def _lowered(self, op: Op) -> Op:
        if isinstance(op.target, Start):
            return op._replace(target=functools.partial(_start, op.comm, _is_unsure(op)))
        if isinstance(op.target, Wait):
            return op._replace(target=Work.wait, reads=op.reads[:1])
        if isinstance(op.target, Program):
            return op._replace(target=self._subgraphs[op.target])
        if isinstance(op.target, RowLoop):
            body = Executable(op.bodies[0], {}, compiled=self.compiled)
            return op._replace(target=functools.partial(row_loop.run, op.target, body, op.outs))
        return op


def _is_unsure(op: Op) -> bool:
    """Whether ranks can compare the sizes of a collective only when it starts."""
    return op.comm.is_ragged or any(value.symbolic for value in op.reads)


def _fingerprints(op: Op) -> Iterator[Fingerprint]:
    yield from op.comm.fingerprints(None if _is_unsure(op) else op.reads)
    yield "the end of a bucket", f"{len(op.reads)} leaves"


def _starts(program: Program) -> list[Op]:
    found = (op for op in program.unrolled() if isinstance(op.target, Start))
    return [op for op in found if not op.comm.is_transfer]


def _start(comm: CommOp, unsure: bool, *xs: Tensor) -> list[Work]:
    if comm.is_transfer:
        return [transport.start(comm, xs)]
    return [_running().progress.start(comm, xs, unsure=unsure)]


def _before_writing(kind: str) -> None:
    _running().progress.before_writing(kind)


@contextlib.contextmanager
def running(plan: Executable, progress: Progress) -> Iterator[None]:
    """From when the ranks have agreed on `plan`, the others count on this one's collectives."""
    with set_context_var(_run, _Run(progress, works := list[Work]())):
        try:
            yield
        except BaseException as error:
            with _kernels_only(plan):
                _wind_up(plan, progress, works, error)
            raise


def run(plan: Executable, inputs: Sequence[Tensor]) -> list[Any]:
    """The outputs, once every rank has its own. Call it within `running`."""
    plain = [x.detach() if x.requires_grad else x for x in inputs]
    with _kernels_only(plan):
        outputs = plan(*plain)
        _running().progress.finish()
    return outputs


@contextlib.contextmanager
def _kernels_only(plan: Executable) -> Iterator[None]:
    # Casts are in the program already. Grad mode is on, though autograd is skipped, since some
    # kernels (the CPU's LSTM) otherwise leave out what their backward needs.
    skip = contextlib.nullcontext if plan.compiled else torch_compat.below_autograd
    with torch.inference_mode(False), torch.enable_grad(), torch_compat.no_autocast(), skip():
        yield


def _wind_up(plan: Executable, progress: Progress, works: list[Work], error: BaseException) -> None:
    """Ends what is in flight. On CPUs, a rank that has failed by itself hangs up instead."""
    on_gpus = any(mesh.device.type != "cpu" for mesh in plan.meshes)
    by_itself = not already_broadcast(error)
    if isinstance(error, PeerLostError) or (by_itself and plan.meshes and not on_gpus):
        return
    with contextlib.suppress(Exception):  # After a device-side assert, every call raises.
        while works:
            works.pop().drain()
    if by_itself and plan.meshes:
        transport.catch_up(plan.meshes[0], error, progress.stand_in)
    transfers.synchronize()
