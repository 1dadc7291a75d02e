"""What a recorded function closes over: the Python state that it read, wrote and took tensors from.

`observer` sees the function use that state, `guards` tells whether it is still the same, and
`stores` repeats the writes. This joins them to a recording.
"""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from fshard.plan.ir.graph import Value
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.guards import places, stores
from fshard.plan.trace.guards.access_log import Access, AccessLog
from fshard.plan.trace.guards.checks import Guards, Miss
from fshard.plan.trace.guards.observer import Observer
from fshard.plan.trace.guards.stores import Stores
from fshard.plan.trace.inputs import Arguments, containers
from fshard.plan.trace.outputs import Results, outline
from fshard.sharding.sharded import is_array, local_tensor, with_local
from fshard.utils import torch_compat
from fshard.utils.errors import CannotRecordError, FshardError

T = TypeVar("T")


@dataclass(frozen=True)
class Binding:
    """The objects that one call closes over."""

    objects: Sequence[Any] = ()
    captured: Sequence[Tensor] = ()
    changes: Sequence[stores.Change] = ()
    """If the call made the recording, what its Python has changed."""
    advanced_at: str = ""

    def undo(self) -> None:
        """For a recording that will not run: the function's Python is as if it had not."""
        for change in reversed(self.changes):
            change.undo()
        if self.advanced_at:
            raise FshardError(
                f"{self.advanced_at}: this advances an iterator, and jit has had to record the "
                "function without running it, so an item is lost. Pass the item as an argument."
            )


@dataclass(frozen=True)
class Closure:
    guards: Guards
    captured: tuple[int, ...]
    early: Stores
    late: Stores
    results: Results
    """The tensors that `late` takes, from the outputs that follow the function's own."""
    writes_arguments: bool
    serves_once: str
    """What changes on every call, if the recording is of no use for another."""

    def bind(self, arguments: Arguments) -> Binding | Miss:
        objects = self.guards.bind(arguments.instance)
        if isinstance(objects, Miss):
            return objects
        return Binding(objects, [objects[i] for i in self.captured])

    def owners(self, binding: Binding, arguments: Arguments) -> Sequence[Any]:
        """What the stores write to. The containers among the arguments count from the end."""
        if not self.writes_arguments:
            return binding.objects
        return [*binding.objects, *reversed(containers(arguments.tree))]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Effects:
    """What the function's Python does in one recording. The collector must stay paused."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self._log = arguments, AccessLog()
        self.observer = Observer(self._log)
        self._containers: list[Any] = []
        self._changes: list[stores.Change] | None = None

    def call(self, f: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        """Calls `f` on a copy of the arguments that has these leaves."""
        args, kwargs = copies = self._arguments.structure.unflatten(leaves)
        self._containers = containers(copies)
        self._before = list(map(places.contents, self._containers))
        if self._arguments.instance is not None:
            args = (self._arguments.instance, *args[1:])
        return self.observer.call(f, *args, **kwargs)

    def watching(self, part: Callable[[], T]) -> tuple[T, bool]:
        """The result of a `part` of the call, and whether it may have changed any Python state
        that is older than that part."""
        self._log.begin_part()
        try:
            result = part()
        finally:
            seen = self.observer.unwatched(self._log.end_part)
        advanced = any(entry.advanced_at for entry in seen.entries.values())
        changes = self.observer.unwatched(stores.changes_in, seen)
        changed = any(not places.same(x.before, x.after) for x in changes)
        return result, changed or advanced or bool(seen.lost_track)

    def _close(self) -> list[stores.Change]:
        if self._changes is None:
            by_value = (x for x in self._arguments.leaves if places.is_a(x, places.BUFFERS))
            self._seen = self._log.close({*map(id, self._containers), *map(id, by_value)})
            self._changes = stores.changes_in(self._seen)
        return self._changes

    def undo(self, *, only_fakes: bool = False) -> None:
        """Takes back what a recording that has failed changed, or just the fakes that it stored."""
        for change in reversed(self._close()):
            if not only_fakes or stores.holdings([change.after], self._seen).arrays:
                change.undo()

    def outputs(self, graph: GraphBuilder, results: Results) -> list[Any]:
        """Once the function has returned, the tensors that it stored."""
        changes = self._close()
        if line := self._log.moved_generator_at:
            raise CannotRecordError(
                f"{line}: jit cannot record this use of torch's generator. Call torch.manual_seed, "
                "torch.get_rng_state or torch.set_rng_state."
            )
        targets = {id(op.target): op.target for op in graph.ops}
        callbacks = [x for x in targets.values() if not isinstance(x, torch_compat.OpOverload)]
        self._kept = stores.holdings([results.builders, *callbacks], self._seen)
        self._to_arguments = list(self._argument_changes())
        self._check_not_shared(changes)
        self._writes = stores.sort_out(changes, self._seen, self._kept, self._to_arguments)
        self._held = [
            stores.holdings((x.after for x in some), self._seen, self._containers)
            for some in (self._writes.early, self._writes.late)
        ]
        made = {value for op in graph.ops for value in op.outs}
        found = [(x, _in_plan(x, graph, made)) for x in self._held[1].arrays.values()]
        self._stored = [x for x, bare in found if bare is not None]
        self._results, outputs = outline([bare for _, bare in found if bare is not None])
        return outputs

    def _argument_changes(self) -> Iterator[stores.Change]:
        for x, before in zip(self._containers, self._before, strict=True):
            yield from stores.differences(x, Access(before, False, self._log.line, None))

    def _check_not_shared(self, changes: Sequence[stores.Change]) -> None:
        """The function gets a copy of each argument, so a write to one would not show in both."""
        written = {id(x.owner): x.access.line for x in (*changes, *self._to_arguments)}
        for given, copy in zip(containers(self._arguments.tree), self._containers, strict=True):
            line = written.get(id(given)) or written.get(id(copy))
            if line and id(given) in self._seen.entries:
                raise CannotRecordError(
                    f"{line}: the function changes a {type(given).__name__} that it both closes "
                    "over and takes as an argument. Reach it in one way."
                )

    def closure(
        self, captured: Sequence[Tensor], inputs: Collection[int]
    ) -> tuple[Closure, Binding]:
        """Takes back the writes that each call will make. `inputs` is as for `Guards`."""
        seen, writes, (early, late) = self._seen, self._writes, self._held
        guards = Guards(seen, self._arguments.instance, inputs=inputs, fixed=self._kept.old)
        from_end = {id(x): -1 - i for i, x in enumerate(self._containers)}

        def number(x: Any) -> int:
            return from_end.get(id(x)) or guards.number(x)

        once = writes.once and seen.name(writes.once.owner, writes.once.access)
        advanced_at = next((x.advanced_at for x in seen.entries.values() if x.advanced_at), "")
        closure = Closure(
            guards,
            tuple(map(guards.number, captured)),
            Stores(writes.early, early, (), number),
            Stores(writes.late, late, self._stored, number),
            self._results,
            bool(self._to_arguments) or not from_end.keys().isdisjoint({*early.old, *late.old}),
            seen.lost_track
            or (advanced_at and f"an iterator, at {advanced_at},")
            or (f"{once}, at {writes.once.access.line}," if writes.once else ""),
        )
        for change in reversed([*writes.early, *writes.late]):
            change.undo()
        return closure, Binding(guards.finish(), captured, writes.left, advanced_at)


def _in_plan(x: Any, graph: GraphBuilder, made: Collection[Value]) -> Any:
    """`x` as an output of the plan, or `None` if it belongs to one microbatch or to a `vmap`."""
    if not is_array(x):
        return x
    bare = torch_compat.layers(given := local_tensor(x))[-1]
    value = graph.value(bare)
    known = value in made or value in graph.captured or id(bare) in graph.arguments
    return with_local(x, bare) if known and not torch_compat.batch_dims(given) else None
