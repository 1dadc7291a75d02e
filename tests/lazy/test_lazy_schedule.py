"""What a lazy call gathers, when, and how much it holds; and the five pitfalls of hooks."""

import collections
import itertools
import math
from unittest import mock

import optree
import pytest
import torch

import fshard
from fshard.distributed import transport
from fshard.distributed.transport.base import Work
from fshard.lazy.server import Server

from support.live import Meter, moves
from support.oracle import autograd, batches, close, layer, lazy, mlp, mlp_loss, over, randn
from support.pool import on, on_both, slow, slow_except


def carried(seen, kind):
    """The leaves of each collective of one kind, by layer."""
    buckets = ([at.path for at in comm.layouts] for comm, _ in seen if comm.kind == kind)
    return ["".join(dict.fromkeys(path.split(".")[1] for path in paths)) for paths in buckets]


def most_held(work, kinds=("all_gather", "reduce_scatter")):
    """The peak of the live storages of gathered weights and of full gradients."""
    meter, start = Meter(), transport.start

    def metered(comm, xs):
        pending = start(comm, xs)
        if comm.kind not in kinds or comm.kind == "reduce_scatter":
            return pending

        def finish():
            for x in (results := pending.wait()):
                meter.add(x)
            return results

        return Work(finish)

    class Born(torch.autograd.Function):
        """A layer whose weight's gradient is counted from when it is made."""

        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            meter.add(grad := x.T @ g)
            return g @ w.T, grad

    with mock.patch.object(transport, "start", metered):
        work(Born.apply)
    return meter.peak


WRAPS = {
    "plain": lambda f: lazy(f, bucket_bytes=4096),
    "cast": lambda f: lazy(fshard.cast(f, torch.float32), bucket_bytes=4096),
    "remat": lambda f: lazy(fshard.remat(f), bucket_bytes=4096),
    "offload": lambda f: fshard.offload(lazy(f, bucket_bytes=4096)),
    "offload of a cast": lambda f: fshard.offload(
        fshard.cast(lazy(f, bucket_bytes=4096), torch.float32)
    ),
}


@pytest.mark.parametrize("wrap", slow_except(WRAPS, "plain"))
@on_both(slow(2), "2x2")
def test_live_weights_and_gradients_do_not_grow_with_depth(mesh, wrap):
    def peak(depth, wrap, kinds=("all_gather",)):
        p = fshard.shard([randn(16, 16, seed=i) / 4 for i in range(depth)], mesh)

        def work(multiply):
            def loss(weights, x):
                for w in [w.t() for w in weights]:
                    x = multiply(x.to(w.dtype), w).tanh()
                return x.sum()

            for _ in range(2):
                fshard.grad(wrap(loss))(rested(p), randn(2, 16, seed=0))

        return most_held(work, kinds)

    rested = fshard.to_host if "offload" in wrap else lambda p: p
    kinds = ("all_gather", "fetch")
    shallow, deep = peak(8, WRAPS[wrap], kinds), peak(48, WRAPS[wrap], kinds)
    assert 0 < deep <= max(shallow, 4 * 4096)
    assert peak(48, lambda f: fshard.offload(fshard.fsdp(f))) >= 48 * 16 * 16 * 8


@on_both(2, quick=2)
def test_offload_fetches_a_layer_at_a_time_through_other_transforms(mesh, tmp_path):
    params, xs = mlp(4), batches(mesh)
    p = fshard.to_disk(fshard.shard(params, mesh), tmp_path)
    f = fshard.remat(fshard.cast(lazy(mlp_loss), torch.float32, argnums=(0, 1)))
    with moves() as seen:
        grads = fshard.grad(fshard.offload(fshard.seeded(f)), argnums=1)(0, p, xs[mesh.rank])
    close(grads, autograd(over(mlp_loss, xs), params)[1], 1e-6)
    fetches = [comm for comm, _ in seen if comm.kind == "fetch"]
    assert {comm.dtype for comm in fetches} == {torch.float32}
    assert max(len(comm.layouts) for comm in fetches) < len(optree.tree_leaves(params))
    assert grads["layers"][0]["w"].local_tensor.untyped_storage().filename is not None


ORDER = (2, 0, 3, 1, 0)


def shuffled(params, x):
    return mlp_loss(params | {"layers": [params["layers"][i] for i in ORDER]}, x)


def schedule_of(f, *args):
    with moves() as seen:
        f(*args)
    return [(comm.kind, [at.path for at in comm.layouts]) for comm, _ in seen]


@on_both(2)
def test_prefetch_follows_the_order_of_the_last_call_by_buckets(mesh):
    p, x, events = fshard.shard(mlp(4), mesh), batches(mesh)[mesh.rank], []

    def loss(params, x):
        for i in ORDER:
            x = layer(params["layers"][i], x)
            events.append(carried(seen, "all_gather"))
        return x.sum()

    for prefetch, at_first_use in [(1, None), (1, ["2", "0"]), (2, ["2", "0", "3"]), (0, ["2"])]:
        events.clear()
        rounds = mock.patch.object(Server, "request", autospec=True, side_effect=Server.request)
        with moves() as seen, torch.no_grad(), rounds as requests:
            lazy(loss, prefetch=prefetch)(p, x)
        assert at_first_use in (None, events[0])
    assert events[-1] == list("20310") and requests.call_count == len(ORDER)


@on(2)
def test_kept_weights_are_not_gathered_again(mesh):
    p, x, counts = fshard.shard(mlp(6), mesh), batches(mesh)[mesh.rank], []
    for keep in (0, 0, 3 * 240, math.inf):
        with moves() as seen:
            fshard.grad(lazy(mlp_loss, keep_bytes=keep))(p, x)
        counts.append(len(carried(seen, "all_gather")))
    assert counts[1] > counts[2] > counts[3] == 6


def with_frozen_trunk(params, x):
    first, trunk, more_trunk, last = params["layers"]
    x = layer(first, x)
    with torch.no_grad():
        features = layer(more_trunk, layer(trunk, x))
    return layer(last, x + features).square().mean() * params["gain"]


@on_both(2)
def test_prefetching_across_no_grad_cuts_no_weight_off_from_its_gradient(mesh):
    params, xs = mlp(4), batches(mesh)
    p, expected = fshard.shard(params, mesh), autograd(over(with_frozen_trunk, xs), params)
    for prefetch in (0, 1, 2, math.inf):
        with moves() as seen:
            found = fshard.value_and_grad(lazy(with_frozen_trunk, prefetch=prefetch))(
                p, xs[mesh.rank]
            )
        close(found, expected)
        assert set("".join(carried(seen, "reduce_scatter"))) == {"0", "3"}


@on_both(2)
def test_evaluating_first_or_between_steps_leaves_the_recorded_order_alone(mesh):
    def either(params, x, train):
        return shuffled(params, x) if train else mlp_loss(params, x)

    def twin(params, x, train):
        return either(params, x, train)

    p, x = fshard.shard(mlp(4), mesh), batches(mesh)[mesh.rank]
    fresh = [schedule_of(fshard.grad(lazy(twin)), p, x, True) for _ in range(3)]
    assert fresh[0] != fresh[1] == fresh[2]
    for expected in fresh:
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                lazy(either)(p, x, False)
        assert schedule_of(fshard.grad(lazy(either)), p, x, True) == expected


@pytest.mark.slow
@on_both(2)
def test_recomputed_blocks_may_be_compiled_and_share_a_gather_with_their_backward(mesh):
    activation = torch.compile(lambda x: x.sin() + x, backend="aot_eager")

    def loss(params, x, wrap=fshard.remat):
        for p in params["layers"]:
            x = wrap(lambda p, x: activation(layer(p, x)))(p, x)
        return x.square().mean() * params["gain"]

    params, xs = mlp(6), batches(mesh)
    p, expected = (
        fshard.shard(params, mesh),
        autograd(lambda p: over(loss, xs)(p, lambda f: f), params),
    )
    for _ in range(2):
        with moves() as seen:
            found = fshard.value_and_grad(lazy(loss))(p, xs[mesh.rank])
        close(found, expected)
    gathered = [at.path for comm, _ in seen if comm.kind == "all_gather" for at in comm.layouts]
    assert list(collections.Counter(gathered).values()) == [2] * 12


@on_both(2)
def test_casting_inputs_keeps_their_gradients(mesh):
    params, x = mlp(dtype=torch.float32), batches(mesh, dtype=torch.float32)[mesh.rank]

    def narrow(f):
        return fshard.cast(f, torch.bfloat16, argnums=(0, 1))

    def by_hand(x):
        return mlp_loss(optree.tree_map(lambda w: w.bfloat16(), params), x.bfloat16())

    expected = autograd(by_hand, x)[1]
    assert expected.any() and expected.dtype == torch.float32
    for f in (lazy(narrow(mlp_loss)), narrow(lazy(mlp_loss))):
        close(fshard.grad(f, argnums=(0, 1))(fshard.shard(params, mesh), x)[1], expected, 0)


@pytest.mark.slow
@on_both(2, "2x2")
def test_accumulation_is_right_under_every_offload_and_cast(mesh, tmp_path):
    params, xs = mlp(), batches(mesh, 6)
    narrow = fshard.cast(mlp_loss, torch.float32)
    # The first microbatch of each rank is all NaN, and has no weight.
    x = torch.cat([torch.full_like(xs[0][:2], math.nan), xs[mesh.rank][2:]])
    expected, p = autograd(over(mlp_loss, [x[2:] for x in xs]), params), fshard.shard(params, mesh)
    for rested, reduce, f in itertools.product(
        (p, fshard.to_host(p), fshard.to_disk(p, tmp_path)),
        ("each", "once"),
        (lazy(mlp_loss), lazy(narrow), fshard.cast(lazy(mlp_loss), torch.float32)),
    ):
        options = {"reduce": reduce, "weight": lambda x: x.isfinite().sum()}
        value, grads = fshard.accumulate(fshard.offload(f), 3, **options)(rested, x)
        close((value.double(), grads), expected, 1e-6)
        assert grads["layers"][0]["w"].layout == rested["layers"][0]["w"].layout
