"""`jit(check=True)`: finds state that guards cannot see, by recording again."""

from collections.abc import Sequence

from torch import Tensor

from fshard.plan.ir.compare import first_difference, form
from fshard.plan.ir.graph import Op, Value
from fshard.plan.trace.capture import Recording
from fshard.utils.errors import FshardError
from fshard.utils.tensors import differs

_REMEDY = (
    "The function reads state that jit cannot see, such as a clock or a file, and the plan has the "
    "old. Pass that state as an argument: a number as a tensor."
)


def check_same(cached: Recording, captured: Sequence[Tensor], fresh: Recording) -> None:
    """`captured` has the tensors that `cached` would take in this call."""
    fresh.binding.undo()
    if found := first_difference(cached.program, fresh.program, type):
        old, new = found
        raise FshardError(
            f"{new.line or old.line}: the plan runs {_shown(old)}, where the function now runs "
            f"{_shown(new)}. {_REMEDY}"
        )
    inputs = cached.program.inputs[len(cached.program.inputs) - len(captured) :]
    for value, old_tensor, new_tensor in zip(
        inputs, captured, fresh.binding.captured, strict=False
    ):
        comparable = old_tensor is not new_tensor and not old_tensor.is_meta
        if comparable and differs(old_tensor, new_tensor).any():
            raise FshardError(
                f"{_first_use(cached, value)}: this reads a tensor that is closed over, or made "
                f"from Python data, and it is now another. {_REMEDY}"
            )
    old_results, new_results = (
        (x.results.structure, form(x.results.builders, type)) for x in (cached, fresh)
    )
    if old_results != new_results:
        raise FshardError(f"The function now returns other Python values than its plan. {_REMEDY}")


def _first_use(recording: Recording, value: Value) -> str:
    return next((op.line for op in recording.program.ops if value in op.reads), "")


def _shown(op: Op) -> str:
    numbers = [x for x in op.call.args if isinstance(x, int | float)] if op.call else []
    name = op.kind or getattr(op.target, "__name__", str(op.target)[:40])
    return f"{name} with {', '.join(map(str, numbers))}" if numbers else name
