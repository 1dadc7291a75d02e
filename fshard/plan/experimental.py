"""What a schedule pass of one's own works on. Experimental: any release may change it.

A pass is a function from a `Program` to a `Program`, listed in `Schedule(passes=...)`. Each
collective is a `Start` and a `Wait` by then. Donation and frees are worked out afterwards.
"""

from fshard.plan.ir.graph import Op, Program, Start, Value, Wait

__all__ = ["Op", "Program", "Start", "Value", "Wait"]
