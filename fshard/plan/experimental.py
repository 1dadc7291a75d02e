"""What a schedule pass of one's own works on. Experimental: any release may change it.

A pass is a function from a `Program` to a `Program`, listed in `Schedule(passes=...)`. Each
collective is a `Start` and a `Wait` by then. Donation and frees are worked out afterwards.
"""

from collections.abc import Callable

from fshard.plan.ir.equivalence import verify_rewrite
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait
from fshard.plan.ir.verify import Invalid, verify
from fshard.utils.errors import FshardError

__all__ = ["Op", "Program", "Start", "Value", "Wait"]


def checked(rewrite: Callable[[Program], Program], program: Program) -> Program:
    """`rewrite(program)`, once it is known to be well formed and to compute the same."""
    title = getattr(getattr(rewrite, "func", rewrite), "__name__", repr(rewrite))
    result = rewrite(program)
    valid = isinstance(result, Program) and all(isinstance(op, Op) for op in result.ops)
    if not valid or result.inputs != program.inputs:
        raise FshardError(
            f"The pass {title} did not return a program of operations on the same inputs. "
            "Return program.running(ops)."
        )
    try:
        verify(result, frees=False)
        verify_rewrite(program, result)
    except Invalid as error:
        raise FshardError(f"The pass {title} made an invalid plan: {error.fault}.") from None
    return result
