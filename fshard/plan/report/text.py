"""A plan as text and as JSON, and the difference between two."""

import bisect
import dataclasses
import difflib
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fshard.plan.analysis.summary import Collective, Summary, comms
from fshard.plan.report.largest import largest
from fshard.utils.errors import FshardError, OverBudgetError, dtype_name, listing, size

_CARRIED = {
    "all_gather": "keeps weights across microbatches",
    "reduce_scatter": "defers reductions to the last microbatch",
    "all_reduce": "defers reductions over replicas to the last microbatch",
}


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.{3 if seconds < 999 else 6}g} {unit}"
    return f"{seconds / 1e-6:.3g} us" if seconds else "0 s"


def leaves(comm: Collective) -> str:
    return listing((path or "(unnamed)" for path in comm.paths), 3) or "(a plain tensor)"


def totals(plan: Summary) -> dict[str, Any]:
    """One rank's figures for the whole plan."""
    peak = max(plan._steps, key=lambda step: sum(step.memory))
    return {
        "steps": len(plan._steps),
        "flops": sum(step.flops for step in plan._steps),
        "sent_bytes": sum(comm.sent_bytes for comm in plan.collectives),
        "peak_bytes": plan.peak_bytes,
        "peak_phase": peak.phase,
        "peak_by_kind": peak.memory._asdict(),
    }


def peak(plan: Summary) -> str:
    total = totals(plan)
    held = ", ".join(f"{kind} {size(n)}" for kind, n in total["peak_by_kind"].items() if n)
    return f"peak {size(plan.peak_bytes)}, in {total['peak_phase']}: {held or 'no tensors'}"


def over_budget(smallest: Summary) -> OverBudgetError:
    """The error for a budget that even the `smallest` plan exceeds."""
    choice = smallest._choice
    assert choice is not None
    workspace = size(choice.needs - smallest.peak_bytes)
    cause = f"That plan has its {peak(smallest)}. Room for kernels' own workspace adds {workspace}."
    if choice.host_bytes:
        cause += f" It offloads activations to {size(choice.host_bytes)} of host memory."
    return OverBudgetError(choice.memory, choice.needs, "\n".join([cause, *tensors(smallest)]))


def tensors(plan: Summary) -> list[str]:
    """The largest tensors at the peak, with where each was made."""
    entries, rows = largest(plan), []
    for entry in entries:
        count = f"{entry['count']} x " if entry["count"] > 1 else ""
        place = f" at {os.path.basename(entry['line'])}" if entry["line"] else ""
        module = f", in {entry['module']}" if entry["module"] else ""
        what = f"{count}{entry['dtype']} {tuple(entry['shape'])}"
        rows.append([size(entry["nbytes"]), what, f"{entry['operation']}{place}{module}"])
    lines = ["  largest at the peak, besides the arguments:"] if rows else []
    for entry, line in zip(entries, _table(rows, right=(0,)), strict=True):
        lines.append(f"    {line}")
        if "not_tiled" in entry and (why := f"      not tiled: {entry['not_tiled']}") not in lines:
            lines.append(why)
    return lines


def choices(plan: Summary) -> list[str]:
    """What the planner decided beyond where collectives go."""
    lines = [
        f"  the loss runs in {n} chunk{'s' * (n > 1)} of up to {rows} rows"
        for n, rows in plan._chunks
    ]
    if plan._block_loops:
        lines.append(f"  MLPs and norms run in tiles, in {plan._block_loops} loops")
    for kind, sentence in _CARRIED.items():
        if some := [x for x in plan._carried if x.kind == kind]:
            paths = listing((x.path or "(unnamed)" for x in some), 3)
            lines.append(f"  {sentence}, in {size(sum(x.nbytes for x in some))}: {paths}")
    if (choice := plan._choice) is None:
        return lines
    kept = {0: "no", math.inf: "all"}.get(choice.keep_bytes, f"up to {size(choice.keep_bytes)} of")
    again, away = (
        ", ".join(f"{count} {name}" for name, count in counts)
        for counts in (choice.recomputed, choice.offloaded)
    )
    if away:
        lines.insert(0, f"  offloads {away} to {size(choice.host_bytes)} of host memory")
    return [
        f"  needs {size(choice.needs)} of memory={choice.memory:.0f}, with room for kernels",
        f"  prefetches {choice.prefetch:g}, and keeps {kept} gathered weights for backward",
        f"  recomputes {again or 'nothing'}",
        *lines,
    ]


def finite(numbers: Mapping[str, float]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: "inf" if x == math.inf else x if x % 1 else int(x) for name, x in numbers.items()}


def summary(plan: Summary) -> list[str]:
    total = totals(plan)
    return [
        f"Plan for one rank: {total['steps']} steps, {total['flops']:.3g} FLOP, "
        f"{size(total['sent_bytes'])} sent",
        f"  {peak(plan)}",
        *choices(plan),
        *traffic(plan),
    ]


def traffic(plan: Summary) -> list[str]:
    kinds: dict[str, list[Collective]] = {}
    for comm in comms(plan):
        kinds.setdefault(comm.kind, []).append(comm)
    return [
        f"  {len(some)} {kind} of {size(sum(comm.nbytes for comm in some))}, "
        f"{size(sum(comm.sent_bytes for comm in some))} sent"
        for kind, some in kinds.items()
    ]


def text(plan: Summary) -> str:
    header = ["start", "wait", "phase", "kind", "over", "size", "dtype", "line", "leaves"]
    rows = [
        [str(c.start), str(c.wait), *_cells(plan, c), os.path.basename(c.line), leaves(c)]
        for c in comms(plan)
    ]
    schedule = ["", *_table([header, *rows], right=(0, 1, 5))] if rows else ["  no collectives"]
    return "\n".join(summary(plan) + tensors(plan) + schedule)


def _cells(plan: Summary, comm: Collective) -> list[str]:
    phase = plan._steps[comm.start].phase
    return [phase, comm.kind, "+".join(comm.axes), size(comm.nbytes), dtype_name(comm.dtype)]


def _table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if i in right else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def as_json(plan: Summary) -> str:
    def entries(some: Sequence[Collective]) -> list[dict[str, Any]]:
        return [dataclasses.asdict(comm) | {"dtype": dtype_name(comm.dtype)} for comm in some]

    listed = {"collectives": entries(plan.collectives), "transfers": entries(plan.transfers)}
    chosen: dict[str, Any] = {"loss_chunks": plan._chunks} if plan._chunks else {}
    if plan._carried:
        chosen["across_microbatches"] = [x._asdict() for x in plan._carried]
    if plan._choice is not None:
        numbers = plan._choice._asdict()
        counts = {name: dict(numbers.pop(name)) for name in ("recomputed", "offloaded")}
        chosen["budget"] = counts | finite(numbers)
    return json.dumps(totals(plan) | {"largest": largest(plan)} | chosen | listed)


def diff(old: Summary, new: Summary) -> str:
    """Marks lines that only `old` has with -, only `new` with +, and moved collectives with ~."""
    if not isinstance(new, type(old)):
        raise FshardError(f"diff takes another Plan, not a {type(new).__name__}. Use jit(f).plan.")
    before, after = summary(old), summary(new)
    lines = [f"- {line.strip()}" for line in before if line not in after]
    lines += [f"+ {line.strip()}" for line in after if line not in before]
    if not lines and old.peak_bytes != new.peak_bytes:  # By less than the summary shows.
        lines = [f"- peak {old.peak_bytes} B", f"+ peak {new.peak_bytes} B"]
    ours, theirs, spans = comms(old), comms(new), (_spans(old), _spans(new))
    rows = []
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag != "equal":
            rows += [["-", *_cells(old, comm), leaves(comm)] for comm in ours[i:i_end]]
            rows += [["+", *_cells(new, comm), leaves(comm)] for comm in theirs[j:j_end]]
            continue
        for comm, was, now in zip(ours[i:i_end], spans[0][i:], spans[1][j:], strict=False):
            if was != now:
                change = f"{leaves(comm)}: overlaps {was} -> {now} steps"
                rows.append(["~", *_cells(old, comm), change])
    return "\n".join(lines + _table(rows, right=(4,)))


def _spans(plan: Summary) -> list[int]:
    """How many steps of computation each collective is in flight for."""
    found = comms(plan)
    others = sorted(step for comm in found for step in (comm.start, comm.wait))

    def computed(step: int) -> int:
        return step - bisect.bisect_left(others, step)

    return [computed(comm.wait) - computed(comm.start) for comm in found]
