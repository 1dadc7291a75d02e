"""What it costs `jit` to follow Python state, in a step of Hugging Face's Llama with 32 layers.

python -m benchmarks.guards
"""

import sys
import time
import timeit
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from torch import Tensor

import fshard
from fshard.plan.trace.capture import record
from fshard.plan.trace.guards.access_log import AccessLog, Observation
from fshard.plan.trace.guards.closure import Binding
from fshard.plan.trace.guards.observer import Observer
from fshard.plan.trace.inputs import Arguments
from fshard.sharding.pytree import Tree

MOST_MS, MOST_RATIO = 0.5, 2.0


def least_seconds(work: Callable[[], object], number: int, repeat: int) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=number, repeat=repeat)) / number


def main() -> bool:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=32, vocab_size=256, **sizes)
    apply, params, _, buffers = fshard.from_module(transformers.LlamaForCausalLM(config))
    params, adamw = fshard.shard(params, fshard.abstract_mesh({"shard": 8})), fshard.optim.adamw()

    def loss(params: Tree, tokens: Tensor) -> Tensor:
        return apply(params, buffers, input_ids=tokens, labels=tokens)[0].loss

    def step(params: Tree, moments: Tree, tokens: Tensor) -> Tree:
        value, grads = fshard.value_and_grad(fshard.fsdp(loss))(params, tokens)
        return *adamw.step(params, grads, moments), value

    arguments = Arguments((params, adamw.init(params), torch.zeros(2, 32, dtype=torch.int64)), {})

    def recording() -> float:
        return least_seconds(lambda: record(step, arguments, arguments.worlds()), 1, 1)

    def unobserved() -> float:
        with (
            mock.patch.object(Observer, "call", lambda _, f, *args: f(*args)),
            mock.patch.object(AccessLog, "close", lambda *_: Observation({}, {}, (), "")),
        ):
            return recording()

    closure = record(step, arguments, arguments.worlds()).closure
    assert isinstance(closure.bind(arguments), Binding) and not closure.serves_once
    ms = 1000 * least_seconds(lambda: closure.bind(arguments), 200, 10)
    without, observed = map(min, zip(*((unobserved(), recording()) for _ in range(3)), strict=True))
    print(f"Checking {len(closure.guards)} guards in a cached call: {ms:.2f} ms")
    print(f"Recording: {observed:.2f} s, and {without:.2f} s unobserved: {observed / without:.2f}x")
    return ms <= MOST_MS and observed <= MOST_RATIO * without


if __name__ == "__main__":
    sys.exit(0 if main() else f"Guards may take {MOST_MS} ms, and {MOST_RATIO} times a recording.")
