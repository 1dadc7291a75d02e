"""Each pass on a small program, and the table that orders them."""

import logging
import re

import pytest
import torch

import fshard
from fshard.plan.ir.graph import FREE, Program, Start, Wait
from fshard.plan.passes import pipeline
from fshard.plan.passes.pipeline import PASSES
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments
from fshard.sharding.ordered import reduce_in_order

from support.oracle import refused


def weights(names="ab", device="cpu", **axes):
    mesh = fshard.abstract_mesh(axes or {"shard": 2}, device=device)
    return fshard.shard({name: torch.ones(4, 4) for name in names}, mesh)


def chain(params, x):
    for w in params.values():
        x = (x.to(w.dtype) @ w).sin()
    return x.sum()


X, GRADIENT = torch.ones(2, 4), fshard.grad(fshard.fsdp(chain))


OFFLOADED = fshard.offload(fshard.fsdp(chain))
IN_BF16 = fshard.fsdp(fshard.cast(chain, torch.bfloat16))
STACK = fshard.shard(
    torch.ones(2, 4, 4), fshard.abstract_mesh({"shard": 2}), rule=lambda *_: {"shard": 1}
)


def indexed(stack, x):
    return chain({i: stack[i] for i in range(2)}, x)


STACKED = fshard.grad(fshard.fsdp(indexed))


def words(program):
    """The operations, as `fshard.plan.passes` says that docstrings write them."""

    def word(op):
        if op.kind:
            half = {Start: ".start", Wait: ".wait"}.get(type(op.target), "")
            return f"{op.kind}{half}({','.join(at.path for at in op.comm.layouts)})"
        if isinstance(op.target, Program):
            return f"subgraph[{' '.join(x for x in words(op.target) if 'gather' in x)}]"
        if op.target is FREE:
            return "free"
        name = getattr(getattr(op.target, "func", op.target), "__name__", "return").split(".")[0]
        return {"_to_copy": "cast", "fused": "adamw"}.get(name, name.lstrip("_"))

    return " ".join(map(word, program.ops)).split()


def recorded(f, *args):
    arguments = Arguments(args, {})
    return record(f, arguments, arguments.worlds()).program


def around(name, f, *args, donated=0, compiled=False, **schedule):
    """The words of the program before and after a pass. It may overwrite its first inputs."""
    program, at = recorded(f, *args), [step.name for step in PASSES].index(name)
    options = (
        fshard.Schedule(**{"bucket_bytes": 0} | schedule),
        set(program.inputs[:donated]),
        compiled,
    )
    return [
        words(pipeline.run(PASSES[:end], program, *options)) if end else words(program)
        for end in (at, at + 1)
    ]


def up_to(name):
    return PASSES[: [step.name for step in PASSES].index(name)]


def only(program, *parts):
    return " ".join(word for word in program if any(part in word for part in parts))


def training(gradient, params):
    adamw = fshard.optim.adamw()
    return lambda p, state, x: adamw.step(p, gradient(p, x), state), params, adamw.init(params), X


def cross_entropy(w, x):
    return torch.nn.functional.cross_entropy(x @ w, x[:, 0].long())


def normed(p, x):
    return ((x @ p["a"]).sin() * p["b"][0]).cos()


def activated(w, x):
    return (((x @ w).float().sin().exp().bfloat16()) @ w).sum()


def squashed(params, x):
    return chain({name: w.tanh() for name, w in params.items()}, x)


def rescaled(a, b):
    a, b = a * 2, b / 2
    return a.sin(), b.cos()


def skippable(a, b, keep):
    return [torch.where(keep, new, old) for new, old in [(a.sin(), a), (b.cos(), b)]]


def summed(x):
    y, z = x.sin(), x @ x.T
    return fshard.psum(y, fshard.abstract_mesh({"shard": 2})).cos(), z


def in_order(totals, x):
    shards, layouts = zip(*((w.local_tensor, w.layout) for w in totals.values()), strict=True)
    reduce_in_order(shards, [x] * 3, layouts, {layouts[0].mesh: (0, 1)})


def swap_first_two(program):
    return program.running([*program.ops[1::-1], *program.ops[2:]])


def case(*args, **options):
    return args, options


BIG = torch.ones(1024, 1024, dtype=torch.bfloat16, device="meta")
EXAMPLES = {
    "simplify": case(lambda x: x.t().t().detach().sin(), X),
    "eliminate_dead_code": case(lambda x: (x.cos(), torch.rand(1), x.sin())[2], X),
    "recompute": case(fshard.grad(fshard.remat(lambda x: x.exp().sin().sum())), X),
    "hoist_decoder_gradients": case(fshard.grad(fshard.fsdp(squashed)), weights("abc"), X),
    "purify_decoders": case(
        fshard.fsdp(lambda p, x: x @ p["a"].half().mul_(2)), weights("a"), X.half()
    ),
    "fold_casts": case(IN_BF16, weights("a"), X.bfloat16()),
    "unstack_gathers": case(STACKED, STACK, X),
    "unstack_gradients": case(STACKED, STACK, X),
    "hoist_producers": case(fshard.grad(IN_BF16), weights(), X.bfloat16()),
    "place_reductions": case(GRADIENT, weights("abc"), X),
    "prepare_subgraphs": case(fshard.accumulate(fshard.fsdp(indexed), 2), STACK, X),
    "schedule_subgraphs": case(
        fshard.accumulate(fshard.fsdp(chain), 2), weights("a"), X, keep_bytes=64
    ),
    "place_gathers": case(GRADIENT, weights("abc"), X),
    "skip_lone_gathers": case(fshard.fsdp(chain), weights("a", shard=1), X),
    "bucket_gathers": case(fshard.fsdp(chain), weights("abc"), X, bucket_bytes=128),
    "prefetch": case(fshard.fsdp(chain), weights(), X),
    "insert_fetches": case(OFFLOADED, fshard.to_host(weights()), X),
    "bucket_reductions": case(GRADIENT, weights("abcd"), X, bucket_bytes=128),
    "overlap": case(GRADIENT, weights("abc"), X),
    "hoist_consumers": case(
        fshard.grad(fshard.cast(fshard.fsdp(chain), torch.bfloat16)), weights("abc"), X.bfloat16()
    ),
    "add_on_arrival": case(in_order, weights("abc"), torch.ones(4, 4)),
    "overlap_explicit": case(summed, X),
    "user_passes": case(lambda x: (x.sin(), x.cos()), X, passes=[swap_first_two]),
    "reuse_donated": case(lambda x: x.clone().sin_(), X, donated=1),
    "rescale_on_use": case(rescaled, X, X.clone(), donated=1),
    "hoist_selections": case(skippable, X, X.clone(), torch.tensor(True), donated=2),
    "optimizer_in_backward": case(*training(GRADIENT, weights("abc")), donated=10),
    "copy_into_donated": case(torch.sin, X, donated=1),
    "defer_host_work": case(
        *training(fshard.grad(OFFLOADED), fshard.to_host(weights(device="meta"))), donated=7
    ),
    "stack_on_arrival": case(STACKED, STACK, X),
    "eliminate_copies": case(lambda x: (x**1 + torch.zeros_like(x)).sin(), X),
    "tile_rows": case(fshard.grad(cross_entropy), torch.ones(4, 4096), torch.ones(512, 4)),
    "fold_gradient_casts": case(
        fshard.grad(IN_BF16), weights("a", device="meta"), X.bfloat16().to("meta")
    ),
    "batch_updates": case(*training(GRADIENT, weights("abcd")), donated=13, bucket_bytes=128),
    "widen_fusion_regions": case(fshard.fsdp(normed), weights(), X, compiled=True),
    "recompute_cheap": case(fshard.grad(activated), BIG, BIG, compiled=True),
    "insert_frees": case(lambda x: x.sin().cos().tan(), X),
}
"""For each pass, the program that its docstring shows."""
FIRST_RUNS = {step.run.__name__: step for step in reversed(PASSES)}


@pytest.mark.parametrize("name", FIRST_RUNS)
def test_a_pass_does_what_its_docstring_shows(name):
    step, (args, options) = FIRST_RUNS[name], EXAMPLES[name]
    example = re.search(r"before:(.*?)after:(.*?)(?:\n\n|$)", step.run.__doc__ or "", re.DOTALL)
    found = around(step.name, *args, **options)
    assert example, f"Show the pass in its docstring. It turns {found[0]} into {found[1]}."
    before, after = (text.split() for text in example.groups())
    assert before != after
    assert [[x for x in program if x in before + after] for program in found] == [before, after]


def test_a_weight_that_is_only_read_narrowed_is_gathered_narrow():
    program = recorded(IN_BF16, weights("a"), X)
    for name, dtype in (("fold_casts", torch.float32), ("unstack_gathers", torch.bfloat16)):
        ops = pipeline.run(up_to(name), program, fshard.Schedule()).ops
        assert [op.comm.dtype for op in ops if op.kind] == [dtype]


def test_elementwise_work_passes_a_product_to_join_its_like():
    def halves(x, w):
        y = x.sin()
        return x @ w, y.t().cos()

    for f, expected in [
        (lambda x, w: (x @ w).sin() * (x @ w), ["mm", "mm", "sin", "mul", "return"]),
        (halves, ["sin", "t", "cos", "mm", "return"]),
    ]:
        assert around("widen_fusion_regions", f, X, X.T @ X, compiled=True)[1] == expected


def test_cpu_ranks_cast_their_gradients_themselves():
    before, after = around("fold_gradient_casts", fshard.grad(IN_BF16), weights(), X.bfloat16())
    assert before.count("cast") == after.count("cast") == 2


def test_a_batch_of_updates_casts_its_scalars_once():
    args, options = EXAMPLES["batch_updates"]
    assert [x.count("cast") for x in around("batch_updates", *args, **options)] == [4, 1]


def test_fetches_are_prefetched():
    _, after = around("prefetch fetch", OFFLOADED, fshard.to_host(weights()), X)
    expected = "fetch.start(a) fetch.wait(a) fetch.start(b) all_gather.start(a)"
    assert only(after, "(").startswith(expected)


@pytest.mark.parametrize("kind", ["reduce_scatter", "all_reduce", "store"])
def test_each_stage_of_a_gradient_is_bucketed_and_overlapped(kind):
    args = fshard.grad(OFFLOADED), fshard.to_host(weights("abcd", replicate=2, shard=2)), X
    before, after = around(f"bucket_reductions {kind}", *args, bucket_bytes=128)
    assert [len(only(program, kind).split()) for program in (before, after)] == [4, 2]
    _, after = around(f"overlap {kind}", *args, bucket_bytes=128)
    assert [len(only(after, f"{kind}.{half}").split()) for half in ("start", "wait")] == [2, 2]


def test_a_misplaced_pass_is_refused():
    program, schedule = recorded(GRADIENT, weights(), X), fshard.Schedule()
    named = {step.name: step for step in PASSES}
    for late in ("recompute", "place_gathers", "bucket_gathers"):
        with refused(f"the pass {late} needs", "is already split"):
            pipeline.run([*PASSES[:-1], named[late]], program, schedule)
    with refused("the pass recompute needs a recorded program, but it is per-leaf"):
        pipeline.run([*up_to("bucket_gathers"), named["recompute"]], program, schedule)
    idle = named["prefetch all_gather"]._replace(run=lambda program, *_: program)
    with refused("the pass insert_fetches needs", "not yet split"):
        pipeline.run(
            [*up_to("prefetch all_gather"), idle, named["insert_fetches"]], program, schedule
        )


def test_one_logger_shows_what_each_pass_changes(caplog):
    with caplog.at_level(logging.DEBUG, "fshard.passes"):
        fshard.jit(fshard.fsdp(chain)).plan(weights(), X)
    logged = dict(message.split("\n", 1) for message in caplog.messages)
    assert set(logged) == {step.name for step in PASSES} and logged["recompute"] == "(no change)"
    assert (
        "\n+v" in logged["bucket_gathers"] and "all_gather of 'a', 'b'" in logged["bucket_gathers"]
    )
