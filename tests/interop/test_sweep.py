"""Every type of model in transformers that can be built small, against plain PyTorch.

    make test-long ARGS="tests/interop/test_sweep.py -s"

Each must match in lazy mode. Under `jit` it must match too, or be refused with an error of ours.
"""

import collections
import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers as hf

import fshard

from support import pool, tiny_models

LEAST = {"causal": 180, "sequence-to-sequence": 30, "vision": 32, "audio": 22}
"""Fewer models than this would mean that `tiny_models` has stopped working."""


def seeded(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def score(output):
    return output.logits.float().sin().mean()


def plain(model, seeds):
    """Each batch, with this rank's loss and gradients."""
    model, results = copy.deepcopy(model), []
    for seed in seeds:
        batch = tiny_models.batch_for(model, seed)
        seeded(seed)
        model.zero_grad()
        (loss := score(model(**batch))).backward()
        weights = [(name, x) for name, x in model.named_parameters() if x.requires_grad]
        grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in weights}
        assert all(x.isfinite().all() for x in grads.values())
        results.append((batch, {"loss": loss.detach()} | grads))
    return results


def outcome(mesh, kind, auto):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    seeds = [mesh.rank, 10 + mesh.rank]
    for model in tiny_models.candidates(kind, auto):
        try:
            expected = plain(model, seeds)
        except Exception:
            expected = None
        if not fshard.psum(expected is None, mesh):
            break
    else:
        return "not built", []
    for x in (x for _, found in expected for x in found.values()):
        dist.all_reduce(mean := x.contiguous() / mesh.size)
        x.copy_(mean)

    apply, params, frozen, initial = fshard.from_module(model)
    params, frozen = fshard.shard((params, frozen), mesh)

    def loss(params, frozen, buffers, batch):
        output, changed = apply(params | frozen, buffers, **batch)
        return score(output), changed

    def check(gradient):
        buffers = initial
        for seed, (batch, want) in zip(seeds, expected, strict=True):
            seeded(seed)
            (value, changed), grads = gradient(params, frozen, buffers, batch)
            buffers, found = buffers | changed, {"loss": value} | fshard.gather(grads)
            scale = max(
                float(x.abs().max()) for name, x in want.items() if name != "loss" and x.numel()
            )
            torch.testing.assert_close(found, want, rtol=1e-3, atol=1e-4 * scale)

    gradient = fshard.value_and_grad(fshard.fsdp(loss, lazy=True), has_aux=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fshard.FshardWarning)
        check(gradient)
        try:
            check(fshard.jit(gradient))
            way = "jit and lazy"
        except fshard.FshardError as error:
            assert "lazy=True" in str(error) or "wrote in place" in str(error), error
            way = "lazy"
    return way, sorted({str(one.message) for one in caught if one.category is fshard.FshardWarning})


@pytest.mark.long
@pytest.mark.parametrize("task", tiny_models.TASKS)
def test_each_type_of_model_matches(task):
    ways, failures = collections.defaultdict(list), {}
    for kind, auto in tiny_models.types_of(task).items():
        try:
            way, said = pool.run(2, outcome, kind, auto)[0]
        except pytest.fail.Exception as failure:
            way, said, failures[kind] = "failed", [str(failure)[-1500:]], failure
        ways[way].append(kind)
        print(kind, way, *said, sep=": ", flush=True)
    print(
        *(f"{task}, {way}: {len(kinds)} ({', '.join(kinds)})" for way, kinds in ways.items()),
        sep="\n",
    )
    assert list(failures) == []
    assert len(ways["jit and lazy"]) + len(ways["lazy"]) >= LEAST[task]
