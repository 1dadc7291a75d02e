"""How many bytes of tensors a program holds on the device, step by step."""

from collections import Counter
from collections.abc import Iterator

from fshard.core import wire
from fshard.plan.ir import FREE, Program, Start, Value, Wait


def peak_bytes(program: Program) -> int:
    return max(live_bytes(program))


def live_bytes(program: Program) -> Iterator[int]:
    """The bytes in use during each operation, inputs included."""
    held = sum(map(_on_device, program.inputs))
    results = {op.reads[0]: op.outs for op in program.ops if isinstance(op.target, Wait)}
    roots: dict[Value, Value] = {}
    views = Counter(program.inputs)
    scratch: dict[Value, int] = {}
    peaks: dict[Program, int] = {}
    for op in program.ops:
        passing = 0
        if op.target is FREE:
            for value in op.reads:
                root = roots.get(value, value)
                views[root] -= 1
                held -= 0 if views[root] else _on_device(root)
        elif isinstance(op.target, Start):
            scratch[op.outs[0]] = wire.scratch_bytes(op.target.move, op.reads)
            held += scratch[op.outs[0]] + sum(map(_on_device, results[op.outs[0]]))
        elif isinstance(op.target, Wait):
            passing = scratch.pop(op.reads[0])
            held -= passing
        elif op.base is None:
            made = sum(map(_on_device, op.outs))
            held += made
            if isinstance(op.target, Program):
                if op.target not in peaks:
                    inputs = sum(map(_on_device, op.target.inputs))
                    peaks[op.target] = peak_bytes(op.target) - inputs
                passing = peaks[op.target] - made
        for value in op.outs:
            base = value if op.base is None else op.reads[op.base]
            roots[value] = roots.get(base, base)
            views[roots[value]] += 1
        yield held + passing


def _on_device(value: Value) -> int:
    return value.nbytes if value.rest is None else 0
