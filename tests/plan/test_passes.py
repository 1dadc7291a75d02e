"""Each pass on a small program, and the table that orders them."""

import logging

import pytest
import torch

import fshard
from fshard.plan.ir.graph import FREE, Program, Start, Wait
from fshard.plan.passes import pipeline
from fshard.plan.passes.pipeline import PASSES
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments

from support.oracle import refused


def weights(names="ab", device="cpu", **axes):
    mesh = fshard.abstract_mesh(axes or {"shard": 2}, device=device)
    return fshard.shard({name: torch.ones(4, 4) for name in names}, mesh)


def chain(params, x):
    for w in params.values():
        x = (x.to(w.dtype) @ w).sin()
    return x.sum()


X, GRADIENT = torch.ones(2, 4), fshard.grad(fshard.fsdp(chain))


def words(program):
    """`fetch:a` is not split yet, `+fetch:a` is its start, and `-fetch:a` its wait."""

    def word(op):
        if op.kind:
            sign = {Start: "+", Wait: "-"}.get(type(op.target), "")
            return f"{sign}{op.kind}:{''.join(at.path for at in op.comm.layouts)}"
        if isinstance(op.target, Program) or op.target is FREE:
            return "free" if op.target is FREE else "subgraph"
        return getattr(getattr(op.target, "func", op.target), "__name__", "return").split(".")[0]

    return list(map(word, program.ops))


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


def test_simplify():
    before, after = around("simplify", lambda x: x.t().t().detach().sin(), X)
    assert (before, after) == (["t", "t", "detach", "sin", "return"], ["t", "sin", "return"])


def test_eliminate_dead_code():
    _, after = around("eliminate_dead_code", lambda x: (x.cos(), torch.rand(1), x.sin())[2], X)
    assert after == ["rand", "sin", "return"]


def test_schedule_subgraphs():
    program = recorded(fshard.accumulate(fshard.fsdp(chain), 2), weights(), X)
    bodies = [
        {
            op.target
            for op in pipeline.run(up_to(name), program, fshard.Schedule()).ops
            if type(op.target) is Program
        }
        for name in ("schedule_subgraphs", "place_gathers")
    ]
    (before,), (after,) = bodies
    assert "all_gather:a" in words(before) and "+all_gather:ab" in words(after)


def test_recompute():
    gradient = fshard.grad(fshard.remat(lambda x: x.sin().sin().sum()))
    before, after = around("recompute", gradient, X)
    assert (before.count("sin"), after.count("sin")) == (2, 3)


def test_fold_casts():
    program = recorded(fshard.fsdp(fshard.cast(chain, torch.bfloat16)), weights("a"), X)
    for name, dtype in (("fold_casts", torch.float32), ("unstack_gathers", torch.bfloat16)):
        ops = pipeline.run(up_to(name), program, fshard.Schedule()).ops
        assert [op.comm.dtype for op in ops if op.kind] == [dtype]


STACK = fshard.shard(
    torch.ones(2, 4, 4), fshard.abstract_mesh({"shard": 2}), rule=lambda *_: {"shard": 1}
)
STACKED = fshard.grad(fshard.fsdp(lambda stack, x: chain({i: stack[i] for i in range(2)}, x)))


def test_unstack_gathers():
    before, after = around("unstack_gathers", STACKED, STACK, X)
    assert (only(before, "gather"), only(after, "gather")) == (
        "all_gather:",
        "all_gather:[0] all_gather:[1]",
    )


def test_unstack_gradients():
    _, after = around("unstack_gradients", STACKED, STACK, X)
    assert only(after, "reduce") == "reduce_scatter:[1] reduce_scatter:[0]"


def test_stack_on_arrival():
    before, after = around("stack_on_arrival", STACKED, STACK, X)
    assert (
        "stack" in before
        and "stack" not in after
        and "-reduce_scatter:[1] empty _put" in " ".join(after)
    )


def test_eliminate_copies():
    before, after = around("eliminate_copies", lambda x: (x**1 + torch.zeros_like(x)).sin(), X)
    assert (only(before, "pow", "add"), after) == ("pow add", ["alias", "alias", "sin", "return"])


def test_chunk_loss():
    def loss(w, x):
        return torch.nn.functional.cross_entropy(x @ w, x[:, 0].long())

    before, after = around("chunk_loss", fshard.grad(loss), torch.ones(4, 4096), torch.ones(512, 4))
    assert "mm" in before and "mm" not in after and "row_loop" in after


def test_widen_fusion_regions():
    def normed(p, x):
        return ((x @ p["a"]).sin() * p["b"][0]).cos()

    before, after = around("widen_fusion_regions", fshard.fsdp(normed), weights(), X, compiled=True)
    assert only(before, "mm", "sin", "-").endswith("mm sin -all_gather:b")
    assert only(after, "mm", "sin", "-").endswith("mm -all_gather:b sin")
    _, after = around(
        "widen_fusion_regions", lambda x, w: (x @ w).sin() * (x @ w), X, X.T @ X, compiled=True
    )
    assert after == ["mm", "mm", "sin", "mul", "return"]

    def halves(x, w):
        y = x.sin()
        return x @ w, y.t().cos()

    _, after = around("widen_fusion_regions", halves, X, X.T @ X, compiled=True)
    assert after == ["sin", "t", "cos", "mm", "return"]


def test_recompute_cheap():
    def loss(w, x):
        return (((x @ w).float().sin().exp().bfloat16()) @ w).sum()

    big = torch.ones(1024, 1024, dtype=torch.bfloat16)
    before, after = around("recompute_cheap", fshard.grad(loss), big, big, compiled=True)
    assert [x.count("sin") for x in (before, after)] == [1, 2]
    assert before.count("mm") == after.count("mm")


def test_fold_gradient_casts():
    gradient, reducing = fshard.grad(fshard.fsdp(fshard.cast(chain, torch.bfloat16))), {}
    for device in ("meta", "cpu"):
        args = gradient, weights(device=device), X.bfloat16().to(device)
        reducing[device] = [x.count("_to_copy") for x in around("fold_gradient_casts", *args)]
    assert reducing == {"meta": [2, 0], "cpu": [2, 2]}


def test_rescale_on_use():
    def step(a, b):
        a, b = a * 2, b / 2
        return a.sin(), b.cos()

    _, after = around("rescale_on_use", step, X, X.clone(), donated=1)
    assert after == ["mul", "sin", "div", "cos", "return"]


def test_hoist_selections():
    def step(a, b, keep):
        return [torch.where(keep, new, old) for new, old in [(a.sin(), a), (b.sin(), b)]]

    _, after = around("hoist_selections", step, X, X.clone(), torch.tensor(True), donated=2)
    assert after == ["sin", "where", "sin", "where", "return"]


def test_hoist_producers():
    gradient = fshard.grad(fshard.fsdp(fshard.cast(chain, torch.bfloat16)))
    before, after = around("hoist_producers", gradient, weights(), X)
    assert only(before, "mm", "_to_copy").endswith("mm mm mm _to_copy _to_copy")
    assert only(after, "mm", "_to_copy").endswith("mm _to_copy mm mm _to_copy")


def test_place_reductions():
    before, after = around("place_reductions", GRADIENT, weights("abc"), X)
    assert only(before, "cos", "reduce").startswith("cos cos cos reduce_scatter")
    assert only(after, "cos", "reduce").startswith("cos cos reduce_scatter:c cos")


def test_place_gathers():
    before, after = around("place_gathers", GRADIENT, weights("abc"), X)
    assert only(before, "gather", "sin") == "all_gather:a all_gather:b all_gather:c sin sin sin"
    assert (
        only(after, "gather", "sin")
        == "all_gather:a sin all_gather:b sin all_gather:c sin all_gather:b"
    )


def test_bucket_gathers():
    _, after = around("bucket_gathers", fshard.fsdp(chain), weights("abc"), X, bucket_bytes=128)
    assert only(after, "gather") == "all_gather:ab all_gather:c"


def test_prefetch_of_gathers():
    _, after = around("prefetch all_gather", fshard.fsdp(chain), weights(), X)
    assert (
        only(after, "gather", "mm")
        == "+all_gather:a -all_gather:a +all_gather:b mm -all_gather:b mm"
    )


OFFLOADED = fshard.offload(fshard.fsdp(chain))


def test_insert_fetches():
    before, after = around("insert_fetches", OFFLOADED, fshard.to_host(weights()), X)
    assert not only(before, "fetch")
    assert only(after, "fetch", "+") == "fetch:a +all_gather:a fetch:b +all_gather:b"


def test_prefetch_of_fetches():
    _, after = around("prefetch fetch", OFFLOADED, fshard.to_host(weights()), X)
    assert only(after, ":").startswith("+fetch:a -fetch:a +fetch:b +all_gather:a")


@pytest.mark.parametrize("kind", ["reduce_scatter", "all_reduce", "store"])
def test_bucket_reductions_and_overlap(kind):
    args = fshard.grad(OFFLOADED), fshard.to_host(weights("abcd", replicate=2, shard=2)), X
    before, after = around(f"bucket_reductions {kind}", *args, bucket_bytes=128)
    assert [len(only(program, kind).split()) for program in (before, after)] == [4, 2]
    _, after = around(f"overlap {kind}", *args, bucket_bytes=128)
    assert sorted(word[0] for word in only(after, kind).split()) == ["+", "+", "-", "-"]
    assert (
        kind != "reduce_scatter"
        or " mm " in only(after, kind, "mm").partition("+")[2].partition("-")[0]
    )


def test_hoist_consumers():
    gradient = fshard.grad(fshard.cast(fshard.fsdp(chain), torch.bfloat16))
    before, after = around("hoist_consumers reduce_scatter", gradient, weights("abcd"), X)
    cast_at_once = "-reduce_scatter:d _to_copy"
    assert cast_at_once not in " ".join(before) and cast_at_once in " ".join(after)


def test_overlap_explicit():
    mesh = fshard.abstract_mesh({"shard": 2})
    _, after = around("overlap_explicit", lambda x: fshard.psum(x, mesh).sin(), X)
    assert after == ["+all_reduce:", "-all_reduce:", "sin", "return"]


def test_user_passes():
    def swapped(program):
        return program.running([*program.ops[1::-1], *program.ops[2:]])

    _, after = around("user_passes", lambda x: (x.sin(), x.cos()), X, passes=[swapped])
    assert after == ["cos", "sin", "return"]


def test_reuse_donated():
    before, after = around("reuse_donated", lambda x: x.clone().sin_(), X, donated=1)
    assert (before, after) == (["clone", "sin_", "return"], ["sin_", "return"])


def test_copy_into_donated():
    assert around("copy_into_donated", torch.sin, X, donated=1)[1] == [
        "sin",
        "_overwrite",
        "return",
    ]


def training(gradient, params):
    adamw = fshard.optim.adamw()
    return lambda p, state, x: adamw.step(p, gradient(p, x), state), params, adamw.init(params), X


def test_optimizer_in_backward():
    before, after = around(
        "optimizer_in_backward", *training(GRADIENT, weights("abcd")), donated=13
    )
    assert only(before, "cos", "fused").startswith("cos cos cos cos fused")
    assert after.index("fused") < after.index("+reduce_scatter:a")


def test_batch_updates():
    args = training(GRADIENT, weights("abcd"))
    before, after = around("batch_updates", *args, donated=13, bucket_bytes=128)
    assert [x.count("fused") for x in (before, after)] == [4, 2]
    assert [x.count("_to_copy") for x in (before, after)] == [4, 1]


def test_defer_host_work():
    args = training(fshard.grad(OFFLOADED), fshard.to_host(weights(device="meta")))
    before, after = around("defer_host_work", *args, donated=7)
    assert "synchronize" not in before
    assert only(after, "-store", "synchronize", "fused").endswith(
        "-store:b synchronize fused fused"
    )


def test_insert_frees():
    _, after = around("insert_frees", lambda x: x.sin().cos().tan(), X)
    assert after == ["sin", "cos", "free", "tan", "free", "return"]


def test_every_pass_has_a_test():
    tests = " ".join(name for name in globals() if name.startswith("test_"))
    assert [step.name for step in PASSES if step.run.__name__ not in tests] == []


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
