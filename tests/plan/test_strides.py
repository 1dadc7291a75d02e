"""A plan's kernels get the strides that they were recorded with, and those are eager mode's."""

import contextlib
import functools
import itertools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

import fshard
from fshard.utils.errors import CannotRecordError

from support.oracle import close, randn
from support.pool import in_a_new_process, long, on_both


def in_memory_order(x):
    """A kernel that trusts the strides that it was recorded with, as attention's does."""
    x = x.contiguous()
    return x.as_strided((x.numel(),), (1,)).clone()


def as_recorded(x):
    return x.as_strided(x.shape, x.stride())


def normed(x):
    """The fake result of batch norm is transposed, and the real one is not."""
    return F.batch_norm(x.transpose(1, 2), None, None, training=True)


def attention(x):
    heads = normed(x).transpose(1, 2).contiguous().unflatten(2, (3, 2, 4))
    return F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))


def written_through_an_alias(x):
    y = normed(x)
    y.contiguous().mul_(2)
    return y


def channels_last(x):
    return x.unflatten(2, (4, 6)).permute(0, 3, 1, 2)


USES = {
    "attention": attention,
    "complex": lambda x: torch.view_as_complex(
        normed(x).mT.contiguous().unflatten(2, (-1, 2))
    ).abs(),
    "view": lambda x: normed(x).view(len(x), -1),
    "alias": written_through_an_alias,
    "dropout": lambda x: F.dropout(normed(x), 0.5),
    "checkpoint": lambda x: checkpoint(lambda x: F.dropout(normed(x)), x, use_reentrant=False),
    "logsigmoid": lambda x: F.dropout(F.logsigmoid(x.mT), 0.5),
    "max_pool1d": lambda x: F.dropout(F.max_pool1d(x.detach().mT, 2), 0.5) * x[0, 0, 0],
    "roll": lambda x: F.dropout(channels_last(x).roll(1, 2), 0.5),
}


def same_as_eager(f, step, x):
    results = []
    for g in (f, step):
        torch.manual_seed(0)
        results.append(g(x))
    close(*results)


@pytest.mark.parametrize("use", USES)
@on_both(1)
def test_values_and_draws_are_those_of_eager_mode(mesh, use):
    def loss(x):
        y = USES[use](x)
        return (y * torch.arange(y.shape[-1], device=x.device)).sin().sum()

    f = fshard.value_and_grad(loss)
    same_as_eager(f, fshard.jit(f), randn(4, 6, 24, seed=0))


def test_that_holds_for_large_and_for_dynamic_sizes():
    f = USES["dropout"]
    same_as_eager(f, fshard.jit(f), randn(40, 300, 24, seed=0))
    for f in (attention, USES["dropout"]):
        step = fshard.jit(f, dynamic=lambda path, x: [0, 1])
        for shape in ((4, 6), (3, 9)):
            same_as_eager(f, step, randn(*shape, 24, seed=0))


@pytest.mark.slow
def test_that_holds_in_a_compiled_region():
    def f(x):
        y = F.logsigmoid(x.mT.sin().cos()).exp()
        return y.view(len(x), -1).tanh(), in_memory_order(y)

    same_as_eager(f, fshard.jit(f, compile=True), randn(4, 6, 24, seed=0))
    step = fshard.jit(f, compile=True, dynamic=lambda path, x: [1])
    same_as_eager(f, step, randn(4, 6, 24, seed=0))
    with torch.compiler.set_stance("fail_on_recompile"):
        same_as_eager(f, step, randn(4, 9, 24, seed=0))


LAYOUTS = {
    "contiguous": lambda x: x.new_empty(x.shape),
    "transposed": lambda x: x.new_empty(x.shape[::-1]).T,
    "padded": lambda x: x.new_empty(len(x), x.shape[1] + 3)[:, :-3],
}


@torch.library.custom_op("tests::laid_out", mutates_args=())
def laid_out(x: torch.Tensor, real: str, claimed: str) -> tuple[torch.Tensor, torch.Tensor]:
    return LAYOUTS[real](x).copy_(x), LAYOUTS[real](x).copy_(-x)


laid_out.register_fake(lambda x, real, claimed: (LAYOUTS[claimed](x), LAYOUTS[claimed](x)))


@pytest.mark.parametrize(("real", "claimed"), list(itertools.permutations(LAYOUTS, 2)))
@on_both(1)
def test_a_fake_kernel_may_claim_any_strides(mesh, real, claimed):
    def f(x):
        ys = laid_out(x, real, claimed)
        return list(map(as_recorded, ys)), in_memory_order(ys[0])

    x = randn(3, 4, seed=0)
    close(fshard.jit(f)(x), ([x, -x], x.flatten()))


@functools.cache
def operators():
    """torch's own table of operators, with sample inputs for each."""
    from torch.testing._internal.common_methods_invocations import op_db

    # These read memory that nothing wrote, or are called only by autograd, which draws nothing.
    left_out = ("empty", "new_empty", "resize", "as_strided", "native_dropout_backward")
    usable = (x for x in op_db if torch.float64 in x.supported_dtypes("cpu"))
    return [x for x in usable if not x.name.startswith(left_out)]


def permuted(x, order):
    if not torch.is_tensor(x) or x.ndim < 2 or x.layout != torch.strided:
        return x
    dims = [0, *range(2, x.ndim), 1] if order == "channels last" else range(x.ndim)[::-1]
    return torch.empty_permuted(x.shape, list(dims), dtype=x.dtype).copy_(x)


def samples(operator, count):
    """Those with the most dims that could be permuted."""

    def dims(sample):
        tensors = filter(torch.is_tensor, tree_leaves(sample))
        return max((sum(n > 1 for n in x.shape) for x in tensors if x.numel()), default=0)

    found = itertools.islice(operator.sample_inputs("cpu", torch.float64), 50)
    found = [((x.input, *x.args), x.kwargs) for x in found]
    if not any(dims(x) > 1 for x in found):  # Elementwise operators have only vectors.
        found = tree_map_only(
            torch.Tensor, lambda x: x.repeat(2, 3, 2, 1) if x.ndim == 1 else x, found
        )
    return sorted((x for x in found if dims(x) > 1), key=dims, reverse=True)[:count]


def difference(operator, sample, order):
    """How `jit` differs from eager mode, in results, gradients or a later draw. None if not run."""
    leaves, structure = tree_flatten(sample)
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]

    def f(*tensors):
        tensors = [x.clone() for x in tensors]
        inputs = [x.requires_grad_() for x in tensors[:1] if differentiable]
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        ys = list(filter(torch.is_tensor, tree_leaves(operator.op(*args, **kwargs))))
        draws = [torch.rand_like(y, dtype=torch.float32) for y in ys]
        if outs := [y for y in ys if y.requires_grad]:
            seeds = [permuted(y.detach().cos(), order) for y in outs]
            ys += filter(
                torch.is_tensor, torch.autograd.grad(outs, inputs, seeds, allow_unused=True)
            )
        return [(as_recorded(y), in_memory_order(y)) for y in map(torch.detach, ys)], draws

    tensors, results = [permuted(leaves[i], order) for i in places], []
    differentiable = operator.supports_autograd and tensors[0].is_floating_point()
    for step, excuse in ((f, Exception), (fshard.jit(f), CannotRecordError)):
        torch.manual_seed(0)
        with contextlib.suppress(excuse):
            results.append(step(*tensors))
            continue
        return None
    try:
        torch.testing.assert_close(*results, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return ""


def differences(share, count):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return {
        (operator.full_name, i, order): difference(operator, sample, order)
        for operator in random.Random(0).sample(operators(), int(share * len(operators())))
        for i, sample in enumerate(samples(operator, count))
        for order in ("reversed", "channels last")
    }


@pytest.mark.slow
@pytest.mark.parametrize(("share", "count", "least"), [(0.08, 1, 60), long(1, 4, 3400)])
def test_torchs_operators_on_permuted_inputs(share, count, least):
    # Importing the samples freezes the flags of torch's backends, for good.
    found = in_a_new_process(differences, share, count)
    assert {case: how for case, how in found.items() if how} == {}
    assert list(found.values()).count("") >= least
