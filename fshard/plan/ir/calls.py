"""Reading an operation's arguments, and writing new operations."""

from collections.abc import Iterable
from typing import Any

from fshard.plan.ir.graph import Call, Op, Ref, Target, Value


def arguments(op: Op) -> list[Any]:
    """The positional arguments of `op`, with its values in their places."""

    def resolved(x: Any) -> Any:
        if isinstance(x, Ref):
            return op.reads[x.place]
        return list(map(resolved, x)) if isinstance(x, list | tuple) else x

    return list(map(resolved, op.reads if op.call is None else op.call.args))


def calling(
    like: Op, target: Target, args: Iterable[Any], out: Value | None = None, /, **kwargs: Any
) -> Op:
    """`out = target(*args, **kwargs)`, attributed as `like` is."""
    reads: list[Value] = []

    def referred(x: Any) -> Any:
        if isinstance(x, Value):
            reads.append(x)
            return Ref(len(reads) - 1)
        return list(map(referred, x)) if isinstance(x, list | tuple) else x

    args, kwargs = list(map(referred, args)), {name: referred(x) for name, x in kwargs.items()}
    call = Call(args, kwargs, "_" if out is None else "{}")
    return like.sibling(target, reads, [] if out is None else [out])._replace(call=call)


def viewing(like: Op, target: Target, args: Iterable[Any], out: Value) -> Op:
    """`calling`, where the result is a view of the first argument."""
    return calling(like, target, args, out)._replace(base=0)


def writing(like: Op, target: Target, args: Iterable[Any]) -> Op:
    """`calling`, where the first argument is changed in place."""
    return calling(like, target, args)._replace(writes=(0,))
