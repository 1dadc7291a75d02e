"""The verifier, on plans broken by hand and by passes."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fshard
from fshard.distributed.eager import merged
from fshard.plan.experimental import Op, Start, Value, Wait
from fshard.plan.ir.equivalence import checked
from fshard.plan.ir.graph import FREE, split
from fshard.plan.ir.verify import verify

from support.pool import on

aten = torch.ops.aten


def loss(weights, x):
    for weight in weights:
        x = x @ weight
        peek = x.sum()
        x = F.dropout(x.mul_(0.5), 0.25) + peek
    return x.square().mean()


def train(params, moments, x):
    value, grads = fshard.value_and_grad(fshard.fsdp(loss))(params, x)
    return *fshard.optim.adamw(0.1).step(params, grads, moments), value


def arguments(mesh):
    torch.manual_seed(0)
    params = fshard.shard([torch.randn(5, 5, dtype=torch.float64) for _ in range(3)], mesh)
    torch.manual_seed(1 + mesh.rank)
    return params, fshard.optim.adamw().init(params), torch.randn(4, 5, dtype=torch.float64)


def jitted(*passes, f=train):
    return fshard.jit(f, donate=(0, 1), schedule=fshard.Schedule(bucket_bytes=0, passes=passes))


def planned(*passes, f=train):
    return jitted(*passes, f=f).plan(*arguments(fshard.abstract_mesh({"shard": 2})))


def find(ops, target, nth=0):
    return [i for i, op in enumerate(ops) if op.target is target or type(op.target) is target][nth]


def dropped(ops, i):
    return ops[:i] + ops[i + 1 :]


def inserted(ops, i, op):
    return (*ops[:i], op, *ops[i:])


def moved(ops, i, to):
    return inserted(dropped(ops, i), to, ops[i])


def changed(ops, i, **fields):
    return (*ops[:i], ops[i]._replace(**fields), *ops[i + 1 :])


def after_first_start(ops, make):
    return inserted(ops, find(ops, Start) + 1, make(ops[find(ops, Start)]))


BROKEN = {
    "starts and has no wait": lambda ops: after_first_start(
        ops, lambda start: start._replace(reads=(), outs=(Value(),))
    ),
    "was waited for already": lambda ops: inserted(ops, find(ops, Wait), ops[find(ops, Wait)]),
    "waits for what has not started": lambda ops: dropped(ops, find(ops, Start)),
    "does not match its start": lambda ops: changed(
        ops, find(ops, Wait), target=ops[find(ops, Wait, 1)].target
    ),
    "before its wait": lambda ops: moved(ops, find(ops, aten.mm.default), find(ops, Wait)),
    "after its free": lambda ops: inserted(
        ops, find(ops, Wait) + 1, Op(FREE, ops[find(ops, Wait)].outs)
    ),
    "has not been made": lambda ops: dropped(ops, find(ops, aten.mm.default)),
    "writes to the input of a collective in flight": lambda ops: after_first_start(
        ops, lambda start: Op(aten.zero_.default, start.reads, writes=(0,))
    ),
    "frees the input of a collective in flight": lambda ops: after_first_start(
        ops, lambda op: Op(FREE, op.reads)
    ),
    "a second time": lambda ops: after_first_start(ops, lambda start: start),
    "never freed": lambda ops: dropped(ops, find(ops, FREE)),
    "never split": lambda ops: changed(
        ops, find(ops, Start), target=ops[find(ops, Start)].target.comm
    ),
    "does not end in a return": lambda ops: ops[:-1],
    "comes before the end": lambda ops: (*ops, ops[-1]),
}


@pytest.fixture(scope="module")
def program():
    return planned()._program


@pytest.mark.parametrize("fault", BROKEN)
def test_a_malformed_plan_is_refused_with_its_fault(program, fault):
    verify(program)
    with pytest.raises(fshard.FshardError, match=f"The plan is invalid: .*{fault}"):
        verify(program.running(BROKEN[fault](program.ops)))


def write_before_read(ops):
    return moved(ops, find(ops, aten.mul_.Tensor), find(ops, aten.sum.default))


def write_after_read(ops):
    return moved(ops, find(ops, aten.mul_.Tensor), find(ops, aten.mul.Tensor))


def no_write(ops):
    return dropped(ops, find(ops, aten.mul_.Tensor))


def no_update(ops):
    return dropped(ops, max(i for i, op in enumerate(ops) if op.writes))


def no_draw(ops):
    return dropped(ops, find(ops, aten.bernoulli_.float))


def extra_draw(ops):
    return inserted(ops, find(ops, aten.bernoulli_.float), ops[find(ops, aten.bernoulli_.float)])


def no_wait(ops):
    return dropped(ops, find(ops, Wait))


def no_mean_of_the_loss(ops):
    at = next(
        i for i, op in enumerate(ops) if type(op.target) is Start and op.target.comm.is_explicit
    )
    wait = next(op for op in ops if op.reads[:1] == ops[at].outs)
    swaps = {wait.outs[0]: ops[at].reads[0]}
    return [op.reading(swaps) for op in dropped(ops, at) if op is not wait]


def swapped_operands(ops):
    at = find(ops, aten.add.Tensor)
    return changed(ops, at, reads=ops[at].reads[::-1])


def other_operator(ops):
    return changed(ops, find(ops, aten.sum.default), target=aten.max.default)


def own_free(ops):
    return inserted(ops, len(ops) - 1, Op(FREE, ops[find(ops, Wait)].outs))


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (write_before_read, r"sum\.default at .*test_verify\.py:\d+\) reads other data"),
        (write_after_read, "a write in place was moved past it"),
        (no_write, r"drops mul_\.Tensor at .*test_verify\.py:\d+, which is needed"),
        (no_update, "drops .* which is needed"),
        (no_draw, "drops bernoulli_"),
        (extra_draw, "bernoulli_.* out of its turn"),
        (no_wait, "has not been made"),
        (no_mean_of_the_loss, "drops the all_reduce"),
        (swapped_operands, "operands were swapped"),
        (other_operator, "not an operation of the recorded function"),
        (own_free, "left to the planner"),
    ],
)
def test_a_pass_that_changes_the_result_is_refused_by_name(edit, fault):
    def mine(program):
        return program.running(edit(program.ops))

    with pytest.raises(fshard.FshardError, match=f"The pass mine made an invalid plan: .*{fault}"):
        planned(mine)


def test_a_pass_cannot_drop_a_write_that_only_the_caller_sees():
    calls = torch.zeros(())

    def counting(*args):
        calls.add_(1)
        return train(*args)

    with pytest.raises(fshard.FshardError, match=r"drops add_\.Tensor"):
        planned(lambda p: p.running(dropped(p.ops, find(p.ops, aten.add_.Tensor))), f=counting)


def test_what_is_no_pass_is_named():
    with pytest.raises(fshard.FshardError, match=r"Return program\.running"):
        planned(lambda program: program.ops)
    with pytest.raises(fshard.FshardError, match="a tuple of functions"):
        fshard.Schedule(passes=len)


def gather_once_and_together(program):
    gathers = [
        op
        for op in program.ops
        if isinstance(op.target, Start | Wait) and op.target.comm.kind == "all_gather"
    ]
    waits = [op for op in gathers if isinstance(op.target, Wait)]
    each = {op.reads[1]: op for op in waits}
    move = merged([op.target.comm for op in each.values()])
    bucket = Op(move, tuple(each), tuple(op.outs[0] for op in each.values()))
    swaps = {op.outs[0]: each[op.reads[1]].outs[0] for op in waits}
    rest = (op.reading(swaps) for op in program.ops if op not in gathers)
    return program.running([*split(bucket), *rest])


def outcome(step, mesh):
    params, moments, value = step(*arguments(mesh))
    return fshard.gather((params, moments)), value, torch.rand(())


@on(2)
def test_a_pass_may_share_and_regroup_collectives(mesh):
    step = jitted(gather_once_and_together)
    gathers = [c for c in step.plan(*arguments(mesh)).collectives if c.kind == "all_gather"]
    assert [c.paths for c in gathers] == [("0", "1", "2")]
    assert_close(outcome(step, mesh), outcome(jitted(), mesh), rtol=0, atol=0)


@on(2)
def test_every_random_edit_that_the_verifier_accepts_gives_the_same_result(mesh):
    verdicts = []

    def shuffle(program):
        for _ in range(250):
            ops, at = program.ops, draws.randrange(len(program.ops))
            if draws.random() < 0.2:
                edited = dropped(ops, at)
            else:
                edited = moved(ops, at, max(at + draws.randint(-12, 12), 0))
            try:
                program = checked(lambda p, ops=edited: p.running(ops), program)
                verdicts.append(True)
            except fshard.FshardError:
                verdicts.append(False)
        return program

    expected = outcome(jitted(), mesh)
    for seed in range(3):
        draws = random.Random(seed)
        assert_close(outcome(jitted(shuffle), mesh), expected, rtol=0, atol=0)
    assert 0.1 < sum(verdicts) / len(verdicts) < 0.9
