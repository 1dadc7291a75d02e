"""`jit` follows the Python state that it read, and records again only when that has changed."""

import collections
import dataclasses
import gc
import itertools
import random
import sys
import traceback
import types
import warnings
import weakref

import pytest
import torch
import transformers

import fshard
from fshard.distributed.connections import connections
from fshard.sharding import pytree

from support import training
from support.loops import LOOPS, Config, full, gradient, params
from support.oracle import close, counted, eager, recordings, refused
from support.pool import long, on, on_both, run, slow


def outcomes(loop, jit, mesh):
    copied = lambda x: x.clone() if torch.is_tensor(x) else x  # noqa: E731
    found = (pytree.flatten(fshard.gather(x)) for x in loop(jit, mesh))
    return [(hash(structure), list(map(copied, leaves))) for leaves, structure in found]


@pytest.mark.slow
@on_both(long(1), 2)
def test_every_loop_matches_eager_mode_with_few_recordings(mesh):
    warnings.filterwarnings("ignore", "jit keeps recording")
    failures = []
    for name, (loop, most) in LOOPS.items():
        counts = []

        def jit(f, **options):
            jitted, recordings = counted(f, **options)
            counts.append(recordings)
            return jitted

        try:
            expected = outcomes(loop, eager, mesh)
            assert len(expected) >= 8
            close(outcomes(loop, jit, mesh), expected, 1e-6)
            assert 0 < sum(map(len, counts)) <= most, counts
        except Exception:
            failures.append(f"{name}: {traceback.format_exc(-3)}")
    assert not failures, "\n".join(failures)


@dataclasses.dataclass
class Record:
    a: object
    b: object


class Plain:
    def __init__(self, a, b):
        self.a, self.b = a, b


class Holder(torch.nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.a, self.b = a, b


def in_cells(a, b):
    def place(name, *new):
        nonlocal a, b
        if new and name == "a":
            (a,) = new
        elif new:
            (b,) = new
        return a if name == "a" else b

    return place


Pair = collections.namedtuple("Pair", "a b")
NODES = [
    *(Record, Plain, Holder, Pair, in_cells, lambda a, b: [a, b], lambda a, b: {"a": a, "b": b}),
    *(lambda a, b: types.SimpleNamespace(a=a, b=b), lambda a, b: collections.UserDict(a=a, b=b)),
]


def get(node, name, style=0):
    if isinstance(node, types.FunctionType):
        return node(name)
    if isinstance(node, list):
        return (node[:] if style else node)["ab".index(name)]
    if isinstance(node, dict | collections.UserDict):
        return dict(node.items())[name] if style else node[name]
    return getattr(node, name) if style else node.a if name == "a" else node.b


def put(node, name, value):
    if isinstance(node, types.FunctionType):
        node(name, value)
    elif isinstance(node, list | dict | collections.UserDict):
        node[int(name == "b") if isinstance(node, list) else name] = value
    elif not isinstance(node, tuple):
        if isinstance(node, Holder) and isinstance(getattr(node, name), Holder):
            delattr(node, name)  # Only a module may be assigned in place of a module.
        setattr(node, name, value)


def random_run(seed, jit):
    """A step reads and writes a random tree of state, which also changes between its calls."""
    rng = random.Random(seed)
    kinds = collections.defaultdict(lambda: rng.choice(NODES))

    def make(path):
        if len(path) == 3:
            value = rng.choice([1.0, 2.0, 3])
            return value if (seed + path.count("a")) % 3 == 0 else torch.full((2,), float(value))
        return kinds[path](make(path + "a"), make(path + "b"))

    def walk(path, style=0):
        node = root
        for name in path:
            node = get(node, name, style)
        return node

    def pick(depth):
        return "".join(rng.choices("ab", k=depth))

    root = make("")
    program = [(rng.choice("rrrrwwc"), pick(3), rng.random() < 0.3) for _ in range(4)]

    def step(x):
        for action, path, style in program:
            if action == "r":
                x = x * 0.5 + walk(path, style)
            else:
                put(walk(path[:2], style), path[2], x + 1 if action == "w" else walk(path) + 1)
        return x

    step = jit(step)
    for i in range(14):
        path = pick(rng.choice([1, 2, 3, 3]))
        match rng.choice(["keep", "new", "new", "alias", "write", "root"]):
            case "new":
                put(walk(path[:-1]), path[-1], make(path))
            case "alias":
                put(walk(path[:-1]), path[-1], walk(pick(len(path))))
            case "write" if torch.is_tensor(x := walk(pick(3))):
                x.add_(1)
            case "root":
                root = make("")
        result = step(torch.full((2,), float(i)))
        yield [x * 1 for x in (result, *map(walk, itertools.product("ab", repeat=3)))]


@pytest.mark.filterwarnings("ignore:jit keeps recording")
@pytest.mark.parametrize("seeds", [range(20), slow(range(20, 60)), long(range(60, 600))])
def test_random_changes_of_random_state_give_eager_values(seeds):
    for seed in seeds:
        ours, expected = (list(random_run(seed, jit)) for jit in (fshard.jit, eager))
        torch.testing.assert_close(ours, expected, msg=lambda text: f"seed {seed}: {text}")


@on(1)
def test_a_hugging_face_step_in_a_trainer_is_recorded_once(mesh):
    @dataclasses.dataclass
    class Trainer:
        apply: object
        buffers: dict
        optimizer: object
        step: int = 0
        log: list = dataclasses.field(default_factory=list)

        def loss(self, p, tokens):
            return self.apply(p, self.buffers, input_ids=tokens, labels=tokens)[0].loss

        def update(self, p, moments, tokens):
            value, grads = fshard.value_and_grad(fshard.fsdp(self.loss))(p, tokens)
            return *self.optimizer.step(p, grads, moments), value

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    apply, p, _, buffers = fshard.from_module(model)
    t, p = Trainer(apply, buffers, fshard.optim.adamw(0.01)), fshard.shard(p, mesh)
    moments, (update, recordings) = t.optimizer.init(p), counted(t.update, donate=(0, 1))
    for t.step in range(100):
        p, moments, value = update(p, moments, torch.arange(8)[None])
        t.log.append(float(value))
    assert len(recordings) == 1 and t.log[-1] < t.log[0] / 2


def most_recordings(mesh, *words):
    with recordings() as counts:
        assert training.on_rank(mesh, *words)[0] == 0
    return max(counts.values())


@pytest.mark.parametrize("pretrained", [False, slow(True)])
def test_the_command_records_each_function_once(pretrained, tmp_path):
    (tmp_path / "data.txt").write_text("Some words to train on.\n" * 200)
    if pretrained:
        training.save_tiny_llama(tmp_path / "model")
    model = ["--model", tmp_path / "model", *training.SHORT] if pretrained else training.TINY
    words = "--data", tmp_path / "data.txt", "--steps", 4, "--out", tmp_path / "run", *model
    assert run(1, most_recordings, *words) == [1]


@on_both(2)
def test_one_rank_records_again_under_a_budget(mesh):
    c, p = Config(), params(mesh)
    f = gradient(lambda p: (p["w"] * full(1, 2 * c.step + 2).view(-1, 2)).square().sum())
    step, recordings = counted(f, schedule=fshard.Schedule(memory=2**26))
    for c.step in (0, 0, 5 * mesh.rank, 5 * mesh.rank, 0):
        close(step(p), fshard.gather(f(p)))
    assert len(recordings) == 1 + mesh.rank


@on(2)
def test_state_that_gives_one_rank_other_collectives_is_an_error_on_all(mesh):
    c, p = Config(), params(mesh)
    step = fshard.jit(lambda p: fshard.gather(p)["w"] if c.step else p["w"].local * 2)
    step(p)
    c.step = mesh.rank
    with refused("all_gather"):
        step(p)
    c.step = 1
    close(step(p), full(1).cumsum(0))


@on(2)
def test_an_adjoint_that_one_call_forced_is_not_run_in_the_next(mesh):
    def loss(w, uneven):
        if uneven:
            y = fshard.psum(w.sum(), mesh)
            return (y if mesh.rank == 0 else w.sum()), y.detach()
        return w.sum(), fshard.psum(w.abs().sum().sqrt(), mesh)

    step, p = fshard.jit(fshard.grad(fshard.fsdp(loss), has_aux=True)), fshard.shard(full(0), mesh)
    for uneven, expected in (False, 1), (True, 1.5), (False, 1):
        close(step(p, uneven)[0], full(expected))

    def by_state(w):
        metric = fshard.psum(w.abs().sum().sqrt() if c.step == 0 else w.sum(), mesh)
        return metric if c.step and mesh.rank == 0 else w.sum()

    # Rank 1 keeps one plan throughout, and so cannot tell by itself when rank 0 needs the adjoint.
    c, step, rounds = Config(), fshard.jit(gradient(by_state)), []
    for used in 1, 1, 0, 0, 1:
        c.step, before = used * (mesh.rank == 0), connections(mesh).votes
        grads = step(p)
        rounds.append(connections(mesh).votes - before)
        assert used or grads.local.item() == 1
    assert rounds[0] > rounds[1] == rounds[3]


def test_what_keeps_changing_is_named_once():
    c = Config()
    step = fshard.jit(lambda x: x * c.beta)
    with pytest.warns(match=r"`beta`, at .*test_guards\.py:\d+, keeps changing") as seen:
        for c.beta in range(9):
            step(full(1))
    assert len(seen) == 1


def test_a_symbol_is_not_stored():
    log = []

    def step(x):
        log.append(norm := x.norm().item())
        return x / norm

    with refused(r"test_guards\.py:\d+", "symbol in `log`", "fshard.debug"):
        fshard.jit(step)(full(1))
    assert log == []


def test_a_write_to_what_is_both_an_argument_and_closed_over_is_refused():
    state = {"x": full(0)}

    def f(given):
        given["x"] = given["x"] + 1
        return state["x"]

    with refused(r"test_guards\.py:\d+", "both closes over"):
        fshard.jit(f)(state)


def test_a_recording_that_does_not_run_changes_nothing():
    c, log, items = Config(), [], itertools.count()

    def f(x, w, fail=None):
        c.step, c.last = c.step + 1, x * 2
        log.append(x)
        return x * w * c.step if fail is None else fail(x)

    fshard.jit(f).plan(full(1), 1)
    with refused("values in Python"):
        fshard.jit(f)(full(1, 1), 1, bool)
    assert (vars(c), log) == (vars(Config()), [])
    learned = full(1).requires_grad_()
    fshard.jit(lambda x: f(x, learned))(full(3)).sum().backward()
    assert (c.step, len(log), learned.grad.tolist()) == (1, 1, [3, 3])
    with pytest.raises(ZeroDivisionError):
        fshard.jit(f)(full(1), 1, lambda x: 1 / 0)
    assert (c.step, c.last.tolist()) == (2, [6, 6])
    with refused("iterator", "as an argument"):
        fshard.jit(lambda x: x * next(items)).plan(full(1))


@on(1)
def test_plans_keep_no_replaced_tensor_and_no_trainer_alive(mesh):
    class Trainer:
        @fshard.jit
        def evaluate(self):
            return self.read()["w"] * 2

    def fresh(t):
        t.teacher, t.read = params(mesh), lambda: fshard.gather(t.teacher)
        t.evaluate()
        return weakref.ref(t.teacher["w"].local_tensor)

    t = Trainer()
    references = [fresh(t), fresh(t)]
    for _ in range(3):
        t.teacher = params(mesh)
        t.evaluate()
        references.append(weakref.ref(t.teacher["w"].local_tensor))
    references += weakref.ref(t), weakref.ref(t.evaluate.plan())
    del t
    fresh(Trainer())
    gc.collect()
    fresh(Trainer())
    gc.collect()
    assert [x() for x in references] == [None] * 7


def test_a_debugger_sees_the_step_and_stays_installed():
    c, lines = Config(), []

    def f(x):
        y = x * c.beta
        return y

    def trace(frame, event, _):
        if frame.f_code is f.__code__:
            lines.append((event, frame.f_lineno - f.__code__.co_firstlineno))
            return trace

    (step, recordings), outer = counted(f), sys.gettrace()
    sys.settrace(trace)
    try:
        step(full(1)), step(full(1))
        assert sys.gettrace() is trace
    finally:
        sys.settrace(outer)
    assert lines == [("call", 0), ("line", 1), ("line", 2), ("return", 2)] and len(recordings) == 1
    c.beta = 3.0
    close(step(full(1)), full(3))


def test_what_cannot_be_followed_is_recorded_on_every_call():
    c = Config()

    def untraced(x):
        sys.settrace(None)
        return x * c.beta

    for f in untraced, lambda x: x * locals()["c"].beta if c else x:
        step, recordings = counted(f)
        for c.beta in 1.0, 2.0, 2.0:
            close(step(full(1)), full(c.beta))
        assert len(recordings) == 3
