"""A plan as one SVG file, with no scripts and nothing to fetch."""

import html
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from fshard.plan.analysis.memory import Usage
from fshard.plan.analysis.summary import Collective, Summary, comms
from fshard.plan.analysis.timeline import Timeline
from fshard.plan.report.text import duration, totals
from fshard.utils.errors import dtype_name, size

_WIDTH, _LEFT, _RIGHT = 1100, 110, 1080
_ROW, _CHART, _LETTER = 22, 170, 6.1
_COLOURS = {
    "forward": "#c9e4c5",
    "backward": "#8cc084",
    "update": "#d9c8ec",
    "waiting": "#f08a8a",
    "all_gather": "#9ecae9",
    "reduce_scatter": "#fbc587",
    "arguments": "#cfd4da",
    "activations": "#8cc084",
    "weights": "#9ecae9",
    "gradients": "#fbc587",
    "buffers": "#b48ad6",
}
_OTHER = "#e6d98a"

Scale = Callable[[float], float]


def svg(plan: Summary, line: Timeline) -> str:
    end = line.times[-1] or 1

    def x(time: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * time / end

    title = f"One rank: peak {size(plan.peak_bytes)}, {size(totals(plan)['sent_bytes'])} sent"
    if line.in_seconds:
        waiting = duration(sum(line.stalls.values()))
        title += f", an estimated {duration(line.times[-1])} of which {waiting} is waiting"
    phases = [*dict.fromkeys(step.phase for step in plan._steps), *["waiting"] * line.in_seconds]
    parts = [_text(10, 22, title, 'font-size="15" font-weight="bold"'), *_legend(phases, 42)]
    y = 50
    parts += [_label(y, "computation"), *_computation(plan, line, x, y)]
    for kind in dict.fromkeys(comm.kind for comm in comms(plan)):
        y += 8
        parts.append(_label(y + _ROW, kind))
        for row in _rows([comm for comm in comms(plan) if comm.kind == kind], line):
            y += _ROW
            parts += [_flight(comm, line, x, y) for comm in row]
    y += _ROW + 36
    parts += [*_legend(Usage._fields, y - 10), *_memory(plan, line, x, y)]
    y += _CHART
    for time in _ticks(end, 0 if line.in_seconds else 1):
        words = duration(time) if line.in_seconds else f"step {time:.0f}"
        anchor = "end" if x(time) > _WIDTH - 40 else "middle"
        parts.append(f'<path d="M{x(time):.1f} {y}v5" stroke="#444"/>')
        parts.append(_text(x(time), y + 18, words, f'text-anchor="{anchor}"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 28}" '
            'font-family="sans-serif" font-size="11" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _ticks(end: float, least: float) -> list[float]:
    """At most eleven round numbers from 0 to `end`, no closer than `least`."""
    power = 10.0 ** math.floor(math.log10(end / 10))
    gap = max(least, next(n * power for n in (1, 2, 5, 10, 20) if 10 * n * power >= end))
    return [i * gap for i in range(int(end / gap) + 1)]


def _computation(plan: Summary, line: Timeline, x: Scale, y: int) -> Iterator[str]:
    def activity(i: int) -> str:
        return "waiting" if i in line.stalls else plan._steps[i].phase

    timed = (i for i in range(len(plan._steps)) if line.times[i + 1] > line.times[i])
    for name, group in itertools.groupby(timed, activity):
        run = list(group)
        left, right = x(line.times[run[0]]), x(line.times[run[-1] + 1])
        yield _bar(left, right, y, name, "", f"{name}: steps {run[0]} to {run[-1]}")


def _rows(some: Sequence[Collective], line: Timeline) -> list[list[Collective]]:
    """As many rows as there are collectives in flight at once."""
    rows: list[list[Collective]] = []
    for comm in some:
        begin = line.flights[comm.start][0]
        row = next((row for row in rows if line.flights[row[-1].start][1] <= begin), None)
        if row is None:
            rows.append(row := [])
        row.append(comm)
    return rows


def _flight(comm: Collective, line: Timeline, x: Scale, y: int) -> str:
    left, right = map(x, line.flights[comm.start])
    heading = f"{comm.kind} of {size(comm.nbytes)} in {dtype_name(comm.dtype)}"
    details = [f"{heading}, steps {comm.start} to {comm.wait}", *comm.paths]
    return _bar(left, right, y, comm.kind, _fitting(comm.paths, right - left), *details)


def _fitting(paths: Sequence[str], room: float) -> str:
    """As much of the first path's end as fits, and how many more there are."""
    parts = paths[0].removesuffix(".weight").split(".") if paths else []
    more = f" +{len(paths) - 1}" if len(paths) > 1 else ""
    endings = (".".join(parts[i:]) + tail for tail in (more, more[1:2]) for i in range(len(parts)))
    return next((words for words in endings if len(words) * _LETTER + 4 < room), "")


def _memory(plan: Summary, line: Timeline, x: Scale, top: int) -> Iterator[str]:
    # Of the steps that touch one pixel, the fullest is drawn, so the peak always shows.
    columns: dict[int, Usage] = {}
    for span, step in zip(itertools.pairwise(line.times), plan._steps, strict=True):
        first, last = (min(int(x(time)), _RIGHT - 1) for time in span)
        for at in range(first, last + 1):
            columns[at] = max(columns.get(at, step.memory), step.memory, key=sum)
    bottom = top + _CHART
    for count in range(len(Usage._fields), 0, -1):
        heights = {at: sum(held[:count]) / (plan.peak_bytes or 1) for at, held in columns.items()}
        runs = (next(run) for _, run in itertools.groupby(heights, heights.__getitem__))
        outline = "".join(f"H{at}V{bottom - _CHART * heights[at]:.1f}" for at in runs)
        colour = _COLOURS[Usage._fields[count - 1]]
        yield f'<path d="M{_LEFT} {bottom}{outline}H{_RIGHT}V{bottom}Z" fill="{colour}"/>'
    yield f'<path d="M{_LEFT} {top}H{_RIGHT}" stroke="#888" stroke-dasharray="3"/>'
    yield _label(top - 10, size(plan.peak_bytes))
    yield _label(top + _CHART // 2 - 10, "memory")
    yield _label(bottom - 14, "0")


def _legend(names: Sequence[str], y: int) -> Iterator[str]:
    left = float(_RIGHT)
    for name in reversed(names):
        left -= len(name) * _LETTER + 26
        yield f'<rect x="{left:.1f}" y="{y - 9}" width="10" height="10" fill="{_COLOURS[name]}"/>'
        yield _text(left + 14, y, name)


def _bar(left: float, right: float, y: int, kind: str, label: str, *details: str) -> str:
    width = max(right - left - (right - left > 4), 0.3)
    box = f'x="{left:.1f}" y="{y}" width="{width:.1f}" height="{_ROW - 2}"'
    tip = "\n".join(map(_escaped, details))
    words = _text(left + 2, y + 14, label) if label else ""
    return f'<g><title>{tip}</title><rect {box} fill="{_COLOURS.get(kind, _OTHER)}"/>{words}</g>'


def _label(y: int, words: str) -> str:
    return _text(_LEFT - 8, y + 14, words, 'text-anchor="end"')


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{_escaped(words)}</text>'


def _escaped(words: str) -> str:
    # XML has no way to write most control characters.
    return html.escape("".join(c if c.isprintable() else repr(c)[1:-1] for c in words))
