"""A plan as text."""

from collections import Counter
from typing import TYPE_CHECKING

from fshard.core.errors import dtype_name, listing

if TYPE_CHECKING:
    from fshard.plan.plan import Plan


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def render(plan: "Plan") -> str:
    moves = sorted(plan.collectives + plan.transfers, key=lambda move: move.start)
    counts = ", ".join(f"{n} {kind}" for kind, n in Counter(m.kind for m in moves).items())
    lines = [f"Plan: {counts or 'no collectives'}; peak {size(plan.peak_bytes)} per rank"]
    for move in moves:
        lines.append(
            f"{move.start:>6} {move.wait:>6}  {move.kind:<14} {size(move.nbytes):>10} "
            f"{dtype_name(move.dtype):<8} {listing(move.paths, 3)}"
        )
    return "\n".join(lines)
