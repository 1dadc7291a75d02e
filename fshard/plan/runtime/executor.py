"""Runs a verified program on real tensors.

An `Executable` is the program as one generated Python function, made once. A `Progress` belongs to
one run of it, and knows what the other ranks still expect from this one, should it fail.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Fingerprint
from fshard.core.mesh import Mesh
from fshard.distributed import transport
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.rounds import already_broadcast, digest
from fshard.distributed.eager import REMEDY
from fshard.distributed.transport import activations, transfers
from fshard.distributed.transport.base import Work
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.peaks import room
from fshard.plan.ir import branches
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait
from fshard.plan.passes.ordered import is_reproducible
from fshard.plan.passes.tiling.loop import RowLoop
from fshard.plan.runtime import codegen
from fshard.plan.runtime.codegen import Source
from fshard.plan.runtime.inductor import compile_regions
from fshard.plan.runtime.profiling import Ranges, profiled
from fshard.plan.runtime.row_loop import LoopRunner
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, PeerLostError
from fshard.utils.threads import fixed_threads

_PROGRESS = Value()
"""Stands for the `Progress` of the run, which the generated function takes before its inputs."""


class Executable:
    """A program as a Python function. With `compiled`, Inductor does the computation.

    `kinds` labels the inputs whose loss a caller must know of, such as donated ones. The run's
    `Progress` is told before the first write to each kind. `cache` has what Inductor has compiled,
    which a plan's subgraphs and the bodies of its loops share. Compiling may raise the peak by
    `spare` bytes.
    """

    def __init__(
        self,
        program: Program,
        kinds: Mapping[Value, str],
        *,
        compiled: bool,
        spare: float = math.inf,
        cache: dict[object, Any] | None = None,
    ) -> None:
        flow, source, self.compiled = Flow(program), Source(), compiled
        self.reproducible = is_reproducible(program)
        if compiled and self.reproducible:
            raise FshardError(
                "reproducible cannot run under jit(compile=True): what Inductor fuses, and so how "
                "it rounds, depends on the number of ranks. Leave out one of the two."
            )
        self._cache = {} if cache is None else cache
        left = room(program, spare) if compiled and spare < math.inf else [spare] * len(program.ops)
        self._spare: dict[object, float] = {}
        """The least room that any call of a subgraph or a loop has."""
        for op, here in zip(program.ops, left, strict=True):
            if isinstance(op.target, Program | RowLoop):
                self._spare[op.target] = min(here, self._spare.get(op.target, here))
        self._subgraphs = {
            p: Executable(p, {}, compiled=compiled, spare=least, cache=self._cache)
            for p, least in self._spare.items()
            if isinstance(p, Program)
        }
        self._ops = compile_regions(program, left, self._cache) if compiled else program.ops
        firsts: dict[str, int] = {}
        self.written: set[Value] = set()
        for i, op in enumerate(self._ops):
            for root in filter(kinds.__contains__, map(flow.root, op.written)):
                firsts.setdefault(kinds[root], i)
                self.written.add(root)
        earlier = (_starts(Program((), tuple(self._ops[:i]))) for i in firsts.values())
        self.stops = {len(ops) for ops in earlier if ops and ops[0].comm.mesh.device.type != "cpu"}
        """On GPUs, how many collectives have started at each of those writes."""
        self.starts = starts = _starts(program)
        self.meshes = tuple(dict.fromkeys(op.comm.mesh for op in starts))
        moves = (op.comm for op in program.unrolled() if isinstance(op.target, Start))
        self.transfer_meshes = {comm.mesh for comm in moves if comm.is_transfer}
        self.fingerprints = [fingerprint for op in starts for fingerprint in _fingerprints(op)]
        """What ranks must agree on before they run it. Symbolic sizes are compared later."""
        self.digest = digest(self.fingerprints).hex()
        gated = branches.cases(program.ops).__contains__
        ops = map(codegen.tolerant(flow), map(self._lowered, self._ops))
        guards = (branches.condition(op, gated) for op in self._ops)
        lines = list(map(source.line, ops, guards))
        inputs, (progress,) = (_PROGRESS, *program.inputs), source.names([_PROGRESS])
        for kind, i in firsts.items():
            lines[i] = f"{progress}.before_writing({kind!r}); {lines[i]}"
        self._run = source.define(source.reporting(inputs, lines))
        self._ranges = Ranges()
        self._profiled = functools.cache(
            functools.partial(profiled, source, inputs, self._ops, lines, self._ranges)
        )

    def __call__(self, progress: "Progress", *inputs: Any) -> list[Any]:
        def failed(error: BaseException, step: int, variables: dict[str, Any]) -> None:
            if isinstance(error, Exception) and not isinstance(error, FshardError):
                error.add_note(f"jit recorded this operation at {self._ops[step].line}")
            progress.in_flight.extend(x for x in variables.values() if isinstance(x, Work))
            variables.clear()

        run = self._profiled() if torch_compat.profiler_enabled() else self._run
        try:
            outputs: list[Any] = run(failed, progress, *inputs)
        finally:
            self._ranges.move_to(())
        return outputs

    def _lowered(self, op: Op) -> Op:
        """`op`, with a target that the generated code can call."""

        def with_progress(target: Callable[..., object]) -> Op:
            return op._replace(target=target, reads=(_PROGRESS, *op.reads))

        if isinstance(op.target, Start):
            return with_progress(functools.partial(_start, op.comm, _has_runtime_sizes(op)))
        if isinstance(op.target, Wait):
            return op._replace(target=Work.wait, reads=op.reads[:1])
        if op.target is transfers.synchronize:
            return with_progress(Progress.synchronize)
        if isinstance(borrow := op.target, activations.Borrow):
            return with_progress(lambda progress: borrow(progress.pool))
        if isinstance(op.target, Program):
            return with_progress(self._subgraphs[op.target])
        if isinstance(op.target, RowLoop):
            body = functools.partial(Executable, kinds={}, cache=self._cache)
            spare = self._spare[op.target]
            return with_progress(LoopRunner(op.target, body, compiled=self.compiled, spare=spare))
        return op


class Progress:
    """How far one run of `plan` has come. `agreement/failure.py` says why that matters.

    The ranks of `mesh` agree to go on when the count of started collectives reaches each of
    `stops`, and at the end. So nothing is kept that was computed from a failed rank's zeros.
    """

    def __init__(
        self,
        plan: Executable,
        mesh: Mesh | None,
        stops: Collection[int],
        pool: activations.HostPool,
    ) -> None:
        self.plan, self._mesh, self._stops, self.pool = plan, mesh, set(stops), pool
        self._started = 0
        self.written: set[str] = set()
        """The kinds of input that may have been written."""
        self.in_flight: list[Work] = []
        """Where a run that fails leaves the collectives that it had started."""

    def start(self, comm: CommOp, xs: Sequence[Tensor], *, compare_sizes: bool) -> Work:
        self._stop()
        if compare_sizes:
            agree(comm.mesh, list(comm.fingerprints(xs)), REMEDY)
        work = transport.start(comm, xs)
        self._started += 1
        return work

    def before_writing(self, kind: str) -> None:
        self._stop()
        self.written.add(kind)

    def synchronize(self) -> None:
        transfers.synchronize(self.plan.transfer_meshes)

    def finish(self) -> None:
        self._stop()
        if self._mesh is not None:
            agree(self._mesh, [("the end of a plan", "")], REMEDY)

    def abort(self, error: BaseException) -> None:
        """Ends what is in flight. On CPUs, the rank that failed hangs up instead."""
        with contextlib.suppress(Exception):  # After a device-side assert, every call raises.
            for loan in (work for work in self.in_flight if isinstance(work, activations.Loan)):
                loan.drain()  # It depends on no other rank.
        meshes = self.plan.meshes
        failed_here = bool(meshes) and not already_broadcast(error)
        on_cpus = all(mesh.device.type == "cpu" for mesh in meshes)
        if isinstance(error, PeerLostError) or (failed_here and on_cpus):
            return
        with contextlib.suppress(Exception):
            while self.in_flight:
                self.in_flight.pop().drain()
        if failed_here:
            transport.drain_with_zeros(meshes[0], error, self._remaining())
        self.synchronize()

    def _remaining(self) -> Iterator[tuple[CommOp, Sequence[Value]]]:
        """The collectives that the other ranks will start before they next agree."""
        for count, op in enumerate(self.plan.starts[self._started :], self._started):
            if count in self._stops or _has_runtime_sizes(op):
                return
            yield op.comm, op.reads

    def _stop(self) -> None:
        if self._started in self._stops and self._mesh is not None:
            agree(self._mesh, [("the first write of a plan", "")], REMEDY)
            self._stops.remove(self._started)


@contextlib.contextmanager
def running(progress: Progress) -> Iterator[None]:
    """From when the ranks have agreed on a plan, the others count on this one's collectives."""
    try:
        yield
    except BaseException as error:
        with _kernels_only(progress.plan):
            progress.abort(error)
        raise


def run(progress: Progress, inputs: Sequence[Tensor]) -> list[Any]:
    """The plan's outputs, once every rank has its own. Call it within `running`."""
    plain = [x.detach() if x.requires_grad else x for x in inputs]
    threads = fixed_threads if progress.plan.reproducible else contextlib.nullcontext
    with _kernels_only(progress.plan), threads():
        outputs = progress.plan(progress, *plain)
        progress.finish()
    return outputs


def _has_runtime_sizes(op: Op) -> bool:
    """Whether ranks can compare the sizes of a collective only when it starts."""
    return op.comm.is_ragged or any(value.symbolic for value in op.reads)


def _fingerprints(op: Op) -> Iterator[Fingerprint]:
    yield from op.comm.fingerprints(None if _has_runtime_sizes(op) else op.reads)
    yield Fingerprint("the end of a bucket", f"{len(op.reads)} leaves")


def _starts(program: Program) -> list[Op]:
    found = (op for op in program.unrolled() if isinstance(op.target, Start))
    return [op for op in found if not op.comm.is_transfer]


def _start(comm: CommOp, compare_sizes: bool, progress: Progress, *xs: Tensor) -> list[Work]:
    if comm.is_transfer:
        return [transport.start(comm, xs)]
    return [progress.start(comm, xs, compare_sizes=compare_sizes)]


@contextlib.contextmanager
def _kernels_only(plan: Executable) -> Iterator[None]:
    # Casts are in the program already. Grad mode is on, though autograd is skipped, since some
    # kernels (the CPU's LSTM) otherwise leave out what their backward needs.
    skip = contextlib.nullcontext if plan.compiled else torch_compat.below_autograd
    with torch.inference_mode(False), torch.enable_grad(), torch_compat.no_autocast(), skip():
        yield
