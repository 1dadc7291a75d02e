"""Calls that reach a tensor's memory without an operator, and what a recording leaves behind."""

import contextlib
import copy
import ctypes
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import get_rng_state, manual_seed, set_rng_state, tensor
from torch.nn.functional import scaled_dot_product_attention

import fshard
from fshard.cli.train.trainer import JitOrLazy
from fshard.utils.errors import CannotRecordError

from support.attention_calls import AttentionCalls
from support.oracle import autograd, close, lazy, randn, refused
from support.pool import on, on_both

TABLE = torch.arange(4.0)


def copied(x, address=lambda x: x.data_ptr()):
    """A kernel that takes raw pointers."""
    x = x.contiguous()
    y = torch.empty_like(x)
    ctypes.memmove(address(y), address(x), x.nbytes)
    return y


def with_fallback(x):
    with contextlib.suppress(Exception):
        return copied(x)
    return torch.zeros_like(x)


def with_its_own_error(x):
    try:
        return copied(x)
    except Exception:
        raise ValueError("the kernel failed") from None


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return with_fallback(g)


@pytest.mark.parametrize(
    "kernel",
    [
        copied,
        with_fallback,
        with_its_own_error,
        InBackward.apply,
        lambda x: copied(x, lambda x: x.untyped_storage().data_ptr()),
        lambda x: copied(x, lambda x: int(x.data_ptr())),
        lambda x: torch.cond(x.sum() > 0, copied, torch.sin, (x,)),
        lambda x: x + torch.as_tensor(np.from_dlpack(TABLE) * 2),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
    ],
)
def test_a_kernel_that_takes_raw_pointers_is_refused(kernel):
    with refused(r"test_recording\.py:\d+", "takes the address", "lazy=True") as caught:
        fshard.jit(fshard.grad(lambda x: (x * kernel(x + 1)).sum()))(torch.ones(4))
    assert caught.type is CannotRecordError


@on(2)
def test_such_a_kernel_runs_with_lazy_weights_or_as_an_operator(mesh):
    w = randn(4, seed=0)
    op = torch.library.custom_op("tests::copied", mutates_args=(), schema="(Tensor x) -> Tensor")
    op = op(lambda x: copied(x))
    op.register_fake(torch.empty_like)
    for f in (lazy(lambda w: copied(w * 2)), fshard.jit(fshard.fsdp(lambda w: op(w * 2)))):
        close(f(fshard.shard(w, mesh)), 2 * w)


@on(2)
def test_fshard_train_falls_back_even_if_a_library_hides_the_refusal(mesh):
    w, said = randn(4, seed=0), []
    call = JitOrLazy(mesh, said.append, budget=False)
    step = fshard.jit(fshard.grad(lazy(lambda w: InBackward.apply(w * w).sum())))
    for _ in range(2):
        close(call(step, fshard.shard(w, mesh)), 2 * w)
    assert len(said) == 1 and "takes the address" in said[0]


def test_a_kernel_on_closed_over_tensors_alone_is_refused_before_it_runs():
    count = torch.zeros(1, dtype=torch.uint8)
    with refused("takes the address"):
        fshard.jit(lambda x: (ctypes.memset(count.data_ptr(), 1, 1), x + count)[1])(torch.ones(1))
    assert count == 0


@on_both(1)
def test_addresses_compare_as_real_ones_do(mesh):
    def f(x, other):
        y = x * 2
        tensors = [x, other, table, y, y.view(2, 4), y[1:], y.detach(), y + 1, y[:0]]
        return (
            [a.data_ptr() == b.data_ptr() for a in tensors for b in tensors],
            [y.is_set_to(a) for a in tensors],
            len({a.data_ptr() for a in tensors}),
            len({a.untyped_storage().data_ptr() for a in tensors}),
            (y.data_ptr() + 4 == y[1:].data_ptr(), y.data_ptr() != 0, y[1:].data_ptr() % 16),
        )

    x, other, table = (torch.ones(8, device=mesh.device) for _ in range(3))
    step = fshard.jit(f)
    assert step(x, other) == f(x, other)
    with refused("compares the addresses", "share memory"):
        step(x, x)


def test_a_recording_that_saw_a_storage_is_freed_with_its_plan():
    def make(table):
        return lambda x: (x + table) * ((x + 1).untyped_storage().data_ptr() != 0)

    alive = weakref.ref(table := torch.ones(1))
    assert fshard.jit(make(table))(torch.ones(1)) == 2
    del table
    gc.collect()
    assert alive() is None


def test_a_caught_refusal_is_not_taken_for_the_functions_own_path():
    def f(x):
        try:
            return x * float(x.sum())
        except Exception:
            return x

    with refused(r"test_recording\.py:\d+: `return x \* float", "values in Python"):
        fshard.jit(f)(torch.ones(2))


def test_an_error_that_real_tensors_raise_too_is_left_as_it_is():
    with pytest.raises(RuntimeError, match="size") as caught:
        fshard.jit(lambda x: x.view(5))(torch.ones(2))
    assert not isinstance(caught.value, fshard.FshardError)


@pytest.mark.parametrize(
    "read",
    [
        lambda lr: tensor([lr]),
        lambda lr: torch.tensor(data=[[lr, 2.0]]),
        lambda lr: torch.as_tensor((lr,), dtype=torch.float64),
        lambda lr: torch.asarray(obj=[lr]),
        lambda lr: lr.new_tensor(data=[lr]),
        lambda lr: torch.Tensor.tolist(lr),
        copy.deepcopy,
        lambda lr: torch.histogramdd(lr.expand(2, 1), [TABLE]).hist[0],
    ],
)
def test_a_closed_over_tensor_is_read_on_every_call(read):
    lr, x = torch.tensor(1.0), torch.ones(1)
    step = fshard.jit(lambda x: x * read(lr))
    step(x)
    lr.fill_(5)
    close(step(x), x * read(lr))


@pytest.mark.parametrize(
    "read", [lambda n: torch.Tensor([n]), lambda n: torch.LongTensor([n]), np.asarray, float]
)
def test_a_read_that_would_freeze_it_is_refused(read):
    n = torch.tensor(1)
    with refused(r"test_recording\.py:\d+", "values in Python"):
        fshard.jit(lambda x: x * read(n))(torch.ones(1))


def test_attention_is_seen_under_an_imported_name():
    def loss(q):
        return scaled_dot_product_attention(q, q, q, torch.ones(5, 5).tril() > 0).sin().sum()

    q, step = randn(1, 2, 5, 4, seed=0), fshard.jit(fshard.value_and_grad(loss))
    close(step(q), autograd(loss, q))
    with AttentionCalls() as seen:
        step(q)
    assert [call[1:3] for call in seen.calls] == [(False, True)] * 2


@on_both(1)
def test_seeding_is_recorded_under_an_imported_name(mesh):
    def f(x):
        state, first = get_rng_state(), torch.rand(2)
        set_rng_state(state)
        again = torch.rand(2)
        manual_seed(0)
        return first, again, torch.rand_like(x)

    step = fshard.jit(f)
    for seed in range(2):
        results = []
        for g in (f, step):
            torch.manual_seed(seed)
            results.append(g(randn(2, seed=0)))
        close(*results)


def test_a_seed_that_was_read_is_not_frozen():
    step, x = fshard.jit(lambda x: x * torch.initial_seed()), torch.ones(1)
    torch.manual_seed(3)
    assert step(x) == step(x) == 3
    torch.manual_seed(4)
    with refused(r"test_recording\.py:\d+", "seeded since"):
        step(x)


def process_state():
    return (
        *(torch.tensor, torch.manual_seed, F.scaled_dot_product_attention, torch.Tensor.reshape),
        *(random.random, random.Random.random, type(np.random), torch.SymFloat.__repr__),
        *(torch.compiler.is_compiling(), torch._dynamo.eval_frame._stance.stance),
        *(torch.backends.cudnn.enabled, torch.random.default_generator),
    )


def test_threads_that_record_at_once_leave_the_process_as_it_was():
    def first(x):
        begun.set()
        second_begun.wait(0.3)  # Unless it had to wait for its turn, the other would end last.
        return x + tensor([1.0])

    def second(x):
        second_begun.set()
        ended.wait(5)
        return x + tensor([2.0])

    fshard.jit(torch.sin)(x := torch.ones(1))
    before, (begun, second_begun, ended) = process_state(), (threading.Event() for _ in range(3))
    with ThreadPoolExecutor() as pool:
        later = pool.submit(lambda: begun.wait() and fshard.jit(second)(x))
        assert fshard.jit(first)(x) == 2
        ended.set()
        assert later.result() == 3
    assert process_state() == before


def test_another_thread_may_draw_and_read_tensors_during_a_recording():
    def loader():
        return np.random.rand(), random.random(), tensor([x[0]]).numpy().item()

    def f(x):
        with ThreadPoolExecutor() as pool:
            return x + pool.submit(loader).result()[2]

    x = torch.ones(1)
    assert fshard.jit(f)(x) == 2
