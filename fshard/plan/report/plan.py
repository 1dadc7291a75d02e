"""What a user sees of a planned step."""

from typing import Any

from fshard.plan.analysis import timeline
from fshard.plan.analysis.summary import Summary
from fshard.plan.report import svg, text
from fshard.plan.report.largest import largest


class Plan(Summary):
    """A recorded step with its communication placed. Made by `jit(f).plan(*args)`.

    `collectives` are in the order that they start. `transfers` are the fetches and stores of
    offloaded shards, and the offloads and reloads of activations. `peak_bytes` is the most that
    tensors take on one rank's device.
    """

    def __str__(self) -> str:
        return text.text(self)

    def to_json(self) -> str:
        """What `print` shows, unabridged and with exact numbers."""
        return text.as_json(self)

    def diff(self, other: "Plan") -> str:
        """What changes from this plan to `other`, as text. It is empty if nothing does."""
        return text.diff(self, other)

    def to_svg(
        self, *, flops: float | None = None, bandwidth: float | None = None, latency: float = 0
    ) -> str:
        """A picture of computation, communication and memory, as a self-contained SVG file.

        It runs over steps or, given this rank's FLOP per second, its bytes sent per second and
        the seconds of latency of a collective, over estimated time.
        """
        if flops is None and bandwidth is None and not latency:
            return svg.svg(self, timeline.in_steps(self))
        return svg.svg(self, timeline.estimate(self, flops, bandwidth, latency))

    def _repr_svg_(self) -> str:
        """What Jupyter shows."""
        return self.to_svg()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython shows where there are no pictures."""
        printer.text(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        figures = self.collectives, self.transfers, self.peak_bytes, self._steps
        choices = self._chunks, self._choice, tuple(largest(self)), self._block_loops, self._carried
        return Plan, (*figures, None, *choices)


def as_plan(summary: Summary) -> Plan:
    return Plan(**vars(summary))
