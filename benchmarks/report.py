"""The speed benchmark's results as a table and a chart."""

import statistics
from typing import Any

Results = dict[str, dict[str, Any]]
"""What was measured of each contestant."""

MIB = 2**20


def ratios(results: Results, above: str, below: str) -> list[float]:
    """The step time of one contestant over another's, in each round."""
    pairs = zip(results[above]["step_seconds"], results[below]["step_seconds"], strict=True)
    return [a / b for a, b in pairs]


def spread(results: Results, above: str, below: str) -> str:
    if above not in results or below not in results or above == below:
        return ""
    found = ratios(results, above, below)
    return f"{statistics.median(found):.2f} ({min(found):.2f}-{max(found):.2f})"


def table(title: str, results: Results) -> str:
    heads = [title, "Step, ms", "Speed over FSDP2", "Time over floor", "Peak, MiB"]
    heads += ["Sent, MiB", "Collectives", "First step, s"]
    rows = [heads, ["---"] + ["--:"] * 7]
    for name, result in results.items():
        sent = result["sent_bytes"]
        rows.append(
            [
                name,
                f"{1000 * statistics.median(result['step_seconds']):.0f}",
                spread(results, "FSDP2", name),
                spread(results, name, "floor"),
                f"{result['peak_bytes'] / MIB:.0f}",
                "" if sent is None else f"{sent / MIB:.0f}",
                str(result["collectives"]),
                f"{result['first_step_seconds']:.1f}",
            ]
        )
    return markdown(rows)


def summary(contests: dict[str, Results]) -> str:
    """All contests side by side: speed over FSDP2, and peak memory."""
    heads = [head for title in contests for head in (f"{title}: speed", "MiB")]
    rows = [["", *heads], ["---"] + ["--:"] * len(heads)]
    for name in dict.fromkeys(name for results in contests.values() for name in results):
        rows.append([name])
        for results in contests.values():
            peak = f"{results[name]['peak_bytes'] / MIB:.0f}" if name in results else ""
            rows[-1] += [spread(results, "FSDP2", name), peak]
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def chart(contests: dict[str, Results]) -> str:
    """One panel of bars for each contest: the median step time."""
    width, pitch = 330, 19
    height = pitch * (max(map(len, contests.values())) + 3)
    shapes = []
    for number, (title, results) in enumerate(contests.items()):
        left, top = width * (number % 3) + 110, height * (number // 3) + 24
        times = {name: statistics.median(r["step_seconds"]) for name, r in results.items()}
        shapes.append(f'<text x="{left}" y="{top}" font-weight="bold">{title}: ms a step</text>')
        for row, (name, seconds) in enumerate(times.items(), 1):
            y, length = top + pitch * row, 170 * seconds / max(times.values())
            colour = (
                "#1f6feb"
                if "fshard" in name
                else "#c8ccd1"
                if name in ("DDP", "floor", "floor best", "limit")
                else "#6e7781"
            )
            shapes += [
                f'<text x="{left - 6}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{left}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{left + length + 4:.1f}" y="{y}">{1000 * seconds:.0f}</text>',
            ]
    size = f'width="{width * min(len(contests), 3)}" height="{height * -(-len(contests) // 3)}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
