"""Runs a function once on fake tensors, and gives the program that it ran."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import TensorMeta
from fshard.core.mesh import World
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import aten_ops
from fshard.plan.ir.graph import RETURN, Op, Program
from fshard.plan.trace import higher_order, symbolic_shapes
from fshard.plan.trace.environment import Shortcuts, lock, recording
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.guards.closure import Binding, Closure, Effects, collector_paused
from fshard.plan.trace.inputs import Arguments
from fshard.plan.trace.outputs import Results, outline
from fshard.plan.trace.tracer import Tracer
from fshard.sharding.donation import any_donated
from fshard.sharding.severed import is_only_severed
from fshard.sharding.sharded import Sharded
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError
from fshard.utils.tensors import extent


@dataclass(frozen=True)
class Recording:
    """A program of the arguments' tensors, followed by those that the function closes over."""

    program: Program
    closure: Closure
    binding: Binding
    """What it closed over in the call that recorded it."""
    results: Results
    accepts: Callable[[Sequence[int]], bool]
    """Whether it holds for these symbolic sizes."""
    differentiable: bool
    """Whether a result needs a gradient, through a tensor that the function closes over."""
    severed: tuple[int, ...]
    """The outputs that depend on such a tensor only as a constant of `grad`."""
    checks: tuple[Callable[[], None], ...]
    adjoints: tuple[str, ...]
    """The plain collectives that autograd tracks, and those that backward undoes, in order."""


def record(
    f: Callable[..., Any],
    arguments: Arguments,
    worlds: dict[World, None],
    forced: frozenset[str] = frozenset(),
    inputs: Collection[int] = (),
) -> Recording:
    """Records `f`. Each job that it communicates on is added to `worlds`, even if it then fails.

    Backward also undoes the plain collectives that are named in `forced`. `inputs` has the ids of
    closed-over objects that a later call may replace.
    """
    shortcuts = Shortcuts()
    with lock, collector_paused():
        while True:
            effects = Effects(arguments)
            tracer = Tracer(GraphBuilder(), effects, worlds, forced)
            try:
                return _record(f, arguments, tracer, shortcuts, effects, inputs)
            except Exception as error:
                # An error of the function's own leaves its state as it would without jit.
                effects.undo(only_fakes=not isinstance(error, FshardError))
                shortcuts = shortcuts.after(error)
                effects.undo()
            except BaseException:
                effects.undo()
                raise


def _record(
    f: Callable[..., Any],
    arguments: Arguments,
    tracer: Tracer,
    shortcuts: Shortcuts,
    effects: Effects,
    free: Collection[int],
) -> Recording:
    graph, grad_mode = tracer.graph, torch.is_grad_enabled()
    tracer.handle = functools.partial(effects.observer.unwatched, tracer.handle)  # type: ignore[method-assign]
    with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
        leaves, fakes, sizes = _fake_arguments(graph, arguments)
        inputs = [graph.value(x) for x in fakes]
        graph.arguments = set(map(id, fakes))
        with recording(f, tracer, shortcuts, symbolic=bool(sizes)):
            results, outputs = outline(effects.call(f, leaves))
            _check_no_stored_grads(graph)
            stored = effects.outputs(graph, results)
            end = Op(RETURN, tuple(map(graph.value, (*outputs, *stored))), impure=True)
    for x in fakes:
        graph.value(x)  # Raises if its `.data` was assigned.
    higher_order.check_joined([*graph.ops, end])
    end = end._replace(phase=graph.ops[-1].phase if graph.ops else 0)
    captured = list(graph.captured.values())
    # An activation that is stored within `grad` needs a gradient only of that.
    outputs += stored if any(x.requires_grad for x in captured) else ()
    tracked = [i for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad]
    severed = tuple(i for i in tracked if is_only_severed(outputs[i]))
    return Recording(
        Program((*inputs, *graph.captured), (*graph.ops, end)),
        *effects.closure(captured, free),
        results,
        symbolic_shapes.guard(graph.env, sizes),
        grad_mode and len(severed) < len(tracked),
        severed,
        tuple(graph.checks),
        tuple(tracer.adjoints),
    )


def _fake_arguments(
    graph: GraphBuilder, arguments: Arguments
) -> tuple[list[Any], list[Tensor], list[Any]]:
    leaves, fakes, sizes = list(arguments.leaves), [], list[Any]()
    # Meta tensors, and shards on an abstract mesh, stand for tensors on the mesh's device.
    home = next((world.device for world in arguments.worlds()), None)
    abstract = any(world.abstract for world in arguments.worlds())
    for i, (place, x) in enumerate(zip(arguments.places, arguments.tensors, strict=True)):
        aten_ops.check_plain_dense(x, arguments.name(i))
        given, shape = leaves[place], list(x.shape)
        for dim in arguments.dynamic.get(i, ()):
            shape[dim] = symbolic_shapes.new_size(graph.env, shape[dim], f"size{len(sizes)}")
            sizes.append(shape[dim])
        if isinstance(given, Sharded):
            layout = dataclasses.replace(given.layout, tree_id=-1 - place)
            meta = TensorMeta(x.shape, x.dtype, layout.device)
            fake = graph.new_fake(meta, x.stride(), layout.offload)
            leaves[place] = Sharded(fake, layout)
        else:
            device = home if home and (x.is_meta or abstract) else x.device
            stride = None if i in arguments.dynamic else x.stride()
            leaves[place] = fake = graph.new_fake(TensorMeta(tuple(shape), x.dtype, device), stride)
            graph.bind_sizes(fake)
        fakes.append(fake)
    return leaves, fakes, sizes


def _check_no_stored_grads(graph: GraphBuilder) -> None:
    leaves = [x for x in graph.captured.values() if x.is_leaf and x.requires_grad]
    touched = [x for x in leaves if isinstance(x.grad, torch_compat.FakeTensor)]
    for x in touched:
        x.grad = None
    if touched:
        raise FshardError(
            "backward() under jit would store a gradient on a tensor that the function closes "
            "over. Pass that tensor as an argument and use fshard.grad, or detach it."
        )


# Keeps a plan from changing memory that its caller still has a claim to.


def check_writes(program: Program, arguments: Arguments, donated: Collection[int]) -> None:
    """Raises if the recorded function changes an argument that was not donated."""
    flow = Flow(program)
    for i, value in enumerate(program.inputs[: len(arguments.tensors)]):
        if i not in donated and flow.is_written(value):
            line = next(op.line for op in program.ops if value in map(flow.root, op.written))
            raise FshardError(
                f"{line}: this writes in place to {arguments.name(i)}, and a jit call changes "
                "only what is donated. Write to a clone and return it, or donate the argument."
            )


def check_captured(captured: Sequence[Tensor]) -> None:
    if any_donated(captured):
        raise FshardError(
            "The function closes over a tensor that was donated to a jit call, which has "
            "overwritten it. Pass the new value as an argument, or close over a copy."
        )


def check_no_aliasing(
    arguments: Arguments, captured: Sequence[Tensor], changed: Collection[int]
) -> None:
    """Raises if an input at a `changed` position shares memory with any other."""
    tensors = [*arguments.tensors, *captured]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    if len(set(storages)) == len(storages):
        return
    spans = sorted(
        (x.data_ptr(), extent(x.shape, x.stride()) * x.element_size(), i)
        for i, x in enumerate(tensors)
        if x.numel()
    )
    reaching: list[tuple[int, int]] = []
    for start, nbytes, i in spans:
        reaching = [(end, j) for end, j in reaching if end > start]
        for _, j in reaching:
            if i in changed or j in changed:
                one, other = (
                    arguments.name(k) if k < len(arguments.tensors) else "a closed-over tensor"
                    for k in sorted((i, j))
                )
                raise FshardError(
                    f"The memory of {one} is shared with {other}, and one of them is donated or "
                    "written in place. Pass a clone, leave it out of `donate`, or take the view "
                    "inside the function."
                )
        reaching.append((start + nbytes, i))
