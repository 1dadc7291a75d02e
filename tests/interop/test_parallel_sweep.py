"""Every causal type of model in transformers, split by its own plans, against plain PyTorch.

    make test-long ARGS="tests/interop/test_parallel_sweep.py -s"

Each must have the loss and the gradients of one process, or be refused by name before it runs.
Under `jit`, the check of axes must refuse none of them.
"""

import collections
import contextlib
import copy
import itertools
import re
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import fshard
from fshard.interop.hf.parallel.module import from_model

from support import pool, tiny_models

LEAST = {"tensor": 115, "expert": 55}
"""Fewer models than this would mean that too many are refused."""


def score(output):
    return output.logits.float().sin().mean()


def with_options(model):
    """The same type of model with its optional biases, norms and gates."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    off = [name for name, x in vars(text).items() if x is False]
    vars(text).update({name: True for name in off if re.search("bias|norm|gate|sink", name)})
    return type(model)(config)


def runnable(kind, auto, seeds, options):
    """A model in which no weight is constant, with its mean loss and gradients over the seeds."""
    for model in tiny_models.candidates(kind, auto):
        try:
            model = with_options(model) if options else model
            for x in model.eval().parameters():
                x.data += torch.randn(x.shape) / 20 if x.is_floating_point() else 0
            twin = copy.deepcopy(model)
            losses = [score(twin(**tiny_models.batch_for(twin, seed))) for seed in seeds]
            (loss := torch.stack(losses).mean()).backward()
        except Exception:
            continue
        weights = [(name, x) for name, x in twin.named_parameters() if x.requires_grad]
        grads = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in weights}
        if all(x.isfinite().all() for x in grads.values()):
            return model, loss.detach(), grads
    return None


def outcome(mesh, kind, auto, axis, options):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    seeds = [0] * mesh.size if axis == "tensor" else range(mesh.size)
    if (found := runnable(kind, auto, sorted(set(seeds)), options)) is None:
        return "not built", ""
    model, *expected = found
    batch = tiny_models.batch_for(model, seeds[mesh.rank])
    try:
        apply, params, frozen, buffers, rule = from_model(model, mesh, **{f"{axis}_axis": "shard"})
    except fshard.FshardError as error:
        assert type(model).__name__ in str(error)
        return "refused", str(error)
    params, frozen = (fshard.shard(tree, mesh, rule=rule) for tree in (params, frozen))

    def loss(params, frozen):
        return score(apply(params | frozen, buffers, **batch)[0])

    results = fshard.value_and_grad(fshard.fsdp(loss, local=apply.local))(params, frozen)
    scale = max(float(x.abs().max()) for x in expected[1].values() if x.numel())
    torch.testing.assert_close(fshard.gather(results), expected, rtol=1e-3, atol=1e-4 * scale)
    return "matches", ""


def has_plan(kind, axis):
    config = hf.CONFIG_MAPPING[kind]
    parts = [config, *config.sub_configs.values()]
    return any(getattr(part, f"base_model_{axis[0]}p_plan", None) for part in parts)


@pytest.mark.long
@pytest.mark.parametrize("axis, options", [("tensor", False), ("tensor", True), ("expert", False)])
def test_each_type_of_model_matches_or_is_refused(axis, options):
    ways = collections.defaultdict(list)
    for kind, auto in tiny_models.types_of("causal").items():
        if has_plan(kind, axis):
            try:
                way, said = pool.run(2, outcome, kind, auto, axis, options)[0]
            except pytest.fail.Exception as failure:
                way, said = "failed", str(failure)[-1500:]
            ways[way].append(kind)
            print(kind, way, said, sep=": ", flush=True)
    for way, kinds in ways.items():
        print(f"{axis}, {way}: {len(kinds)} ({', '.join(kinds)})")
    assert ways["failed"] == []
    assert len(ways["matches"]) >= LEAST[axis]


WAYS = ("plain", "adapters", "remat", "accumulate", "budget", "lazy")


def with_dropout(model):
    for part in model.modules():
        for name, rate in vars(part).items():
            is_rate = "dropout" in name or (name == "p" and isinstance(part, nn.Dropout))
            if is_rate and isinstance(rate, float):
                setattr(part, name, 0.1)
    return model.train()


def trainable(kind, auto, way):
    """A model that runs with dropout, and with its optional weights if it can."""
    for plain in tiny_models.candidates(kind, auto):
        for make in (with_options, lambda model: model):
            with contextlib.suppress(Exception), torch.no_grad():
                model = with_dropout(make(plain))
                score(model(**tiny_models.batch_for(model, 0)))
                if way != "adapters":
                    return model
                # peft has no dropout for adapters on the weights of experts.
                rate = 0.0 if any(x.ndim == 3 for x in model.parameters()) else 0.1
                lora = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=rate)
                return peft.get_peft_model(model, lora)
    return None


def planned_outcome(mesh, kind, auto, axis, way):
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    if (model := trainable(kind, auto, way)) is None:
        return "not built", ""
    base = model.get_base_model() if way == "adapters" else model
    batch = tiny_models.batch_for(base, 0 if axis == "tensor" else mesh.rank)
    options = {f"{axis}_axis": "shard"}
    if way == "remat":
        lists = [x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x)]
        options["remat"] = type(lists[0][0])
    try:
        apply, params, frozen, buffers, rule = from_model(model, mesh, **options)
    except fshard.FshardError:
        return "not split", ""
    params, frozen = (fshard.shard(tree, mesh, rule=rule) for tree in (params, frozen))

    def loss(params, batch, frozen):
        return apply(params | frozen, buffers, **batch, labels=batch["input_ids"])[0].loss

    f = fshard.fsdp(loss, local=apply.local, lazy=way == "lazy")
    step = fshard.accumulate(f, 2) if way == "accumulate" else fshard.value_and_grad(f)
    schedule = fshard.Schedule(memory=2**30 if way == "budget" else None)
    torch.manual_seed(mesh.rank)
    try:
        fshard.jit(step, schedule=schedule)(params, batch, frozen)
    except Exception as error:  # Some models branch on data, and so cannot be recorded.
        return "refused" if "fshard.varying" in str(error) else "not recorded", str(error)[:400]
    return "runs", ""


PARTS = 6


@pytest.mark.long
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("axis", ["tensor", "expert"])
def test_the_check_of_axes_refuses_no_type_of_model(axis, part):
    """The types take the `WAYS` in turn."""
    kinds = [x for x in tiny_models.types_of("causal").items() if has_plan(x[0], axis)]
    outcomes = collections.defaultdict(list)
    for (kind, auto), way in zip(kinds[part::PARTS], itertools.cycle(WAYS), strict=False):
        outcome, said = pool.run(2, planned_outcome, kind, auto, axis, way)[0]
        outcomes[outcome].append(kind)
        print(axis, kind, way, outcome, said, sep=": ", flush=True)
    assert outcomes["refused"] == []
    assert len(outcomes["runs"]) >= len(kinds) / PARTS / 3
