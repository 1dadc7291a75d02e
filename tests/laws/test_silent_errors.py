"""Programs that could give a wrong number without a word. Each is right, refused or warned of."""

import functools
import json
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.utils._pytree as torch_tree
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fshard

from support.oracle import MODES, close, counted, randn, refused
from support.pool import on, on_both, slow


def warned(words):
    return pytest.warns(fshard.FshardWarning, match=words)


@on_both(slow(1), 2)
def test_each_microbatch_reads_its_own_python_state(mesh):
    def step(p, x, keys):
        keys = iter(keys)
        loss = fshard.fsdp(lambda w, x: (w * (x + next(keys))).mean())
        return fshard.accumulate(loss, 3)(p, x)[1]

    p, x = fshard.shard(torch.ones(1), mesh), torch.zeros(3, device=mesh.device)
    for keys in (torch.tensor([1.0, 2.0, 6.0], device=mesh.device), [1.0, 1.0, 7.0]):
        close(fshard.jit(step)(p, x, keys), torch.tensor([3.0]), 1e-6)


@on_both(2)
def test_an_alias_of_a_donated_tensor_keeps_its_value_or_raises(mesh):
    def new():
        return fshard.shard(torch.ones(4), mesh)

    step = fshard.jit(lambda p: fshard.tree.map(lambda w: w - 1, p), donate=0)
    anchor = fshard.tree.map(torch.detach, p := new())
    close((step(p), anchor), (torch.zeros(4), torch.ones(4)))
    teacher = fshard.jit(functools.partial(fshard.gather, p := new()))
    teacher(), step(p)
    with refused("closes over", "donated"):
        teacher()
    count = fshard.jit(lambda n: n + 1, donate=0)
    count(first := torch.zeros((), device=mesh.device))
    with refused("donated"):
        first + 1
    assert "donated" in repr(first)

    held = new()  # Holding the first step's state costs no copy.
    address = held.local.data_ptr()
    assert step(step(step(held))).local.data_ptr() == address


@on_both(1)
def test_closed_over_tensors_are_read_on_each_call_or_refused(mesh):
    rate, x = torch.ones(()), torch.ones(2)
    with refused("test_silent_errors.py", "values in Python"):
        fshard.jit(lambda x: x * float(rate.numpy()))(x)
    steps = [
        fshard.jit(lambda x: x * torch.tensor([rate, 2 * rate])),
        fshard.jit(lambda x: torch.as_tensor([[rate, 10]], dtype=x.dtype)[0]),
        fshard.jit(lambda x: x.new_tensor((x[0] * rate, 10))),
    ]
    for step in steps:
        rate.fill_(1), step(x), rate.fill_(5)
        close(step(x), torch.tensor([5.0, 10.0]))
    stats = torch.zeros(2, device=mesh.device)
    total = stats[0]
    with refused("shared", "take the view inside"):
        fshard.jit(lambda: (stats.clone(), total.add_(1)))()


@on_both(2)
def test_a_fake_tensor_that_escapes_names_where_it_was_made(mesh):
    ramp = functools.lru_cache(lambda n: torch.linspace(1, 2, n, device=mesh.device))
    line = ramp.__wrapped__.__code__.co_firstlineno
    gradient = fshard.grad(fshard.fsdp(lambda w: (w * ramp(4)).sum()))
    fshard.jit(gradient)(p := fshard.shard(torch.ones(4), mesh))
    for mode in MODES:
        with refused(f"made at .*test_silent_errors.py:{line}", "cache"):
            mode(gradient)(p)


def test_eval_is_seen_wherever_the_module_is_kept():
    models, x = types.ModuleType("models"), torch.ones(1)
    models.nets = [nn.Dropout(1.0), nn.Dropout(1.0), torch.jit.script(nn.Dropout(1.0))]
    calls = [
        lambda x: vars(models)["nets"][0](x),
        lambda x: x * (not vars(models)["nets"][1].training),
        lambda x: vars(models)["nets"][2](x),
    ]
    for net, step in zip(models.nets, map(fshard.jit, calls), strict=True):
        assert step(x) == 0
        net.eval()
        assert step(x) == 1
    assert "training" not in vars(nn.Module)


def test_a_draw_is_blamed_on_the_thread_that_made_it():
    hidden, x = types.ModuleType("hidden"), torch.ones(1)
    hidden.python, hidden.numpy = random.Random(0), np.random.default_rng(0)
    for draw in (lambda: vars(hidden)["python"].gauss(), lambda: hidden.numpy.random()):
        with refused("drew from"):
            fshard.jit(lambda x, draw=draw: x * draw())(x)
    assert fshard.jit(lambda x: x * random.Random(0).random())(x) == x * random.Random(0).random()

    asked, shuffled, over = threading.Event(), threading.Event(), threading.Event()

    def loader():
        asked.wait()
        for shuffle in (random.shuffle, np.random.shuffle, hidden.python.shuffle):
            shuffle(list(range(9)))
        torch.randperm(9)
        shuffled.set(), over.wait()

    threading.Thread(target=loader, daemon=True).start()
    assert fshard.jit(lambda x: (asked.set(), shuffled.wait(), hidden.python, x + 1)[-1])(x) == 2
    over.set()


@on_both(1)
def test_remat_sees_every_change_of_python_state(mesh):
    def late(x, block, scales):
        for i in range(2):
            x = fshard.remat(lambda x: block(x, scales[i]))(x)
        return x.abs().sum()

    def straight_through(x, k):
        return x.detach() + (x - x.detach()) / k

    def nudged(x, k):
        return (x + torch.arange(len(x), device=x.device).eq(k) * 500).sin()

    x = randn(1000, seed=0)
    for scales in ([2, 3], list(torch.tensor([2.0, 3.0], device=mesh.device))):
        with refused("Python state"):
            torch.func.grad(late)(x, straight_through, scales)
    with refused("Python state"):
        fshard.grad(late)(x * 1j, lambda x, k: (x / k).sin(), [2, 3])
    with refused("Python state"):
        fshard.grad(late)(x, nudged, [2, 3])


@on_both(2)
def test_check_finds_each_kind_of_state_in_a_file(mesh, tmp_path):
    p, file = fshard.shard(randn(4, seed=0), mesh), tmp_path / str(mesh.rank)
    shifts = [randn(4, seed=1), randn(4, seed=2)]

    def loss(w, x):
        state = json.loads(file.read_text())
        fshard.debug(lambda _: None, w)
        w = fshard.remat(getattr(torch, state["act"]))(w * state["scale"] + shifts[state["shift"]])
        w = w + x.sum()
        return (w * torch.tensor(state["data"], device=w.device)).sum(), state["label"]

    first = {"act": "sin", "scale": 2, "shift": 0, "data": [1.0], "label": "a"}
    later = {"act": "cos", "scale": 3, "shift": 1, "data": [2.0], "label": "b"}
    plain, x = fshard.accumulate(fshard.fsdp(loss), 2, has_aux=True), randn(2, seed=3)
    step = fshard.jit(plain, check=True)
    file.write_text(json.dumps(first)), step(p, x)
    for name, words in zip(later, ("cos", "3", "another", "another", "returns"), strict=True):
        file.write_text(json.dumps(first | ({name: later[name]} if mesh.rank else {})))
        with refused(words, "cannot see"):
            step(p, x)
    file.write_text(json.dumps(first))
    close(step(p, x)[1], fshard.gather(plain(p, x)[1]))


@on_both(2, slow("sockets 3"), quick=2)
def test_ranks_whose_losses_use_different_collectives_get_the_reference(mesh):
    def f(w, x):
        a, b = fshard.psum(w * x, mesh), fshard.psum(10 * w * x, mesh)
        fshard.psum((w - w).sqrt(), mesh)  # A metric, whose derivative is not finite.
        return [a, b, w * 0][mesh.rank].sum()

    p, x = fshard.shard(torch.ones(2), mesh), torch.tensor(1.0 + 2 * mesh.rank, device=mesh.device)
    for mode in MODES:
        step = mode(fshard.grad(fshard.fsdp(f)))
        for _ in range(2):
            close(step(p, x), torch.full((2,), 11.0 * mesh.size), 1e-5)
        with refused("backward undoes|all_reduce"):
            mode(torch.func.grad(fshard.fsdp(f)))(p, x)


@on_both(2)
def test_a_shard_is_not_taken_for_the_full_tensor(mesh):
    p = fshard.shard(w := randn(4, 6, seed=0), mesh)

    def loss(p, mask):
        return (fshard.all_gather(p.local, mesh).sum() * mask).sum() / mask.sum()

    mask = torch.tensor([1.0, mesh.rank], device=mesh.device)
    for mode in MODES:
        close(mode(fshard.accumulate(loss, 2, weight=torch.sum))(p, mask)[1], w**0, 1e-6)

    columns = fshard.shard(w[:, :4].reshape(2, 4, 2), mesh, rule=lambda *_: {"shard": 1})
    for dim in (1, 2):
        with refused("vmap"):
            torch.func.vmap(fshard.fsdp(torch.sum), in_dims=dim)(columns)


@on(2)
def test_fallbacks_are_not_quiet(mesh):
    p, x = fshard.shard(torch.ones(2), mesh), torch.ones(2, requires_grad=True)
    with warned("jit is off"):
        fshard.jit(fshard.fsdp(torch.dot))(p, x)

    step, recordings = counted(lambda q: nn.functional.scaled_dot_product_attention(q, q, q))
    step(q := torch.ones(1, 1, 2, 4))
    with sdpa_kernel(SDPBackend.MATH):
        step(q)
    assert len(recordings) == 2

    class Box:
        def __init__(self, w):
            self.w = w

    fshard.shard(Box(torch.ones(2)), mesh)
    torch_tree.register_pytree_node(Box, lambda x: ([x.w], None), lambda ws, _: Box(*ws))
    assert isinstance(fshard.shard(Box(torch.ones(2)), mesh).w, fshard.Sharded)


@on(2)
def test_keys_with_dots_are_told_from_nested_ones(mesh, tmp_path):
    tree = {"a.b": torch.zeros(2), "a": {"b": torch.ones(2)}}
    fshard.save(tmp_path, p := fshard.shard(tree, mesh))
    close(fshard.load(tmp_path, p), tree)
    with refused("'a.b'"):
        fshard.gather(p["a.b"] if mesh.rank else p["a"]["b"])
    assert fshard.shard({"c.d": torch.ones(2)}, mesh)["c.d"].layout.path == "c.d"
