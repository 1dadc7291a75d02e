"""State that a module keeps, changes to it after `from_module`, and gradients outside the graph."""

import copy
import itertools
import warnings

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fshard

from support.oracle import F64, close, eager, lazy, randn, refused
from support.pool import on, on_both, slow, slow_except
from support.versions import RECORDABLE_EXPERTS

WAYS = [(eager, fshard.fsdp), (fshard.jit, fshard.fsdp), (eager, lazy)]


class Stateful(nn.Linear):
    """`update(self, x)` changes its state, and returns what to add to `x`."""

    def __init__(self, update):
        super().__init__(2, 2, dtype=F64)
        self.update, self.calls, self.history, self.last = update, 0, [], None
        self.register_buffer("centre", None)
        self.register_buffer("code", torch.zeros(2, dtype=F64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("alias", self.code)

    def forward(self, x):
        return super().forward(x + self.update(self, x)).sin()


def none_then_tensor(m, x):
    m.centre = x if m.centre is None else (m.centre + x) / 2
    return m.centre


def tensor_then_none(m, x):
    before, m.code = m.code, x if m.code is None else None
    return 1 if before is None else before


def assigned_data(m, x):
    before = m.code + 0
    m.code.data = x + 1
    return before


def integer_data(m, x):
    m.count.data.add_(1)
    return m.count


def growing_data(m, x):
    m.code.data = torch.cat([m.code, x])
    return m.code.sum()


def resized(m, x):
    before = m.code.sum()
    m.code.resize_(len(m.code) + 9).copy_(x[0])
    return before


def alias_left_behind(m, x):
    m.code = m.code + x
    return m.code + 3 * m.alias


def counter(m, x):
    m.calls += 1
    return m.calls


def history(m, x):
    m.history.append({"x": x})
    return sum(entry["x"] for entry in m.history)


def attribute(m, x):
    before, m.last = m.last, x
    return 0 if before is None else before


def new_attribute(m, x):
    m.total = getattr(m, "total", 0) + x
    return m.total


def new_buffer(m, x):
    m.register_buffer("seen", getattr(m, "seen", 0) + x, persistent=False)
    return m.seen


UPDATES = [
    *(none_then_tensor, tensor_then_none, assigned_data, integer_data, growing_data, resized),
    *(alias_left_behind, counter, history, attribute, new_attribute, new_buffer),
]


def gradient_of(apply, jit, fsdp):
    def loss(params, buffers, x):
        y, changed = apply(params, buffers, x)
        return y.sum(), changed

    return jit(fshard.grad(fsdp(loss), has_aux=True))


def follows(mesh, module, ways=WAYS, **options):
    for jit, fsdp in ways:
        apply, params, _, buffers = fshard.from_module(copy.deepcopy(module), **options)
        reference, gradient = copy.deepcopy(module), gradient_of(apply, jit, fsdp)
        p = fshard.shard(params, mesh)
        for step in range(3):
            reference.zero_grad()
            reference(x := randn(2, seed=step)).sum().backward()
            grads, changed = gradient(p, buffers, x)
            buffers = buffers | changed
            close(grads, {name: w.grad for name, w in reference.named_parameters()})


@pytest.mark.parametrize("update", slow_except(UPDATES, none_then_tensor, counter, attribute))
@on(2, slow("sim 2"))
def test_state_of_every_kind_is_carried(mesh, update):
    ways = WAYS[::2] if update is resized else WAYS
    for remat in ((), Stateful):
        follows(mesh, nn.Sequential(Stateful(update)).to(mesh.device), ways, remat=remat)


def test_a_call_is_pure_and_a_misspelt_name_is_refused():
    module, x = Stateful(history), randn(2, seed=0)
    apply, params, _, buffers = fshard.from_module(module)
    buffers |= apply(params, buffers, x)[1]
    close(apply(params, buffers, x), apply(params, buffers, x))
    assert (len(buffers["history"]), module.history) == (1, [])
    for name in ("histor", "nobody.history"):
        with refused(name):
            apply(params, buffers | {name: []}, x)


def test_a_weight_that_a_hook_derives_is_not_state():
    module = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 2)))
    apply, params, _, buffers = fshard.from_module(module)
    assert set(apply(params, buffers, torch.ones(2))[1]) == {"0.weight_u", "0.weight_v"}


def new_submodule(m, x):
    if not m.calls:
        m.calls, m.activation = 1, nn.Tanh()
    return m.activation(x)


def cached_view(m, x):
    m.last = m.weight[0] if m.last is None else m.last
    return m.last


def new_hook(m, x):
    m.register_forward_hook(lambda module, args, y: 2 * y)
    return 0


@pytest.mark.parametrize(
    ("update", "name"), [(new_submodule, "activation"), (cached_view, "last"), (new_hook, "hooks")]
)
@on(1)
def test_what_cannot_be_carried_stops_the_call_that_needs_it(mesh, update, name):
    for way, remat in itertools.product(WAYS, ((), Stateful)):
        with refused("earlier call", name, "before from_module"):
            follows(mesh, nn.Sequential(Stateful(update)), [way], remat=remat)


def stashed_object(m, x):
    m.last = torch.distributions.Normal(m.bias + x, 1, validate_args=False)
    return m.last.mean


def changes_its_mode(m, x):
    was = m.training
    m.train(not was)
    return x * was


def converts_nothing(m, x):
    m.to(x.dtype).double().to(x.device)
    return 0


@pytest.mark.parametrize("update", [stashed_object, changes_its_mode, converts_nothing])
@on(1)
def test_changes_that_do_no_harm_are_not_refused(mesh, update):
    for remat in ((), Stateful):
        follows(mesh, nn.Sequential(Stateful(update)), remat=remat)


def clamped_data(m, x):
    m.weight.data.clamp_(-0.01, 0.01)
    return 0


def clamped_row(m, x):
    m.weight[1].data.mul_(2)
    return 0


def replaced_data(m, x):
    m.weight.data = m.weight.data.clamp(-0.01, 0.01)
    return 0


def converted(m, x):
    m.float()
    return 0


@pytest.mark.parametrize("update", [clamped_data, clamped_row, replaced_data, converted])
@on_both(2)
def test_a_write_to_a_weight_is_refused(mesh, update):
    module, x = Stateful(update).to(mesh.device), randn(2, seed=0)
    apply, params, _, buffers = fshard.from_module(module)
    p = fshard.shard(params, mesh)
    narrow = {name: w.bfloat16() for name, w in params.items()}
    for jit, fsdp in WAYS:
        with refused("weight"):
            gradient_of(apply, jit, fsdp)(p, buffers, x)
        with refused("weight"):
            jit(fsdp(fshard.cast(apply, F64)))(fshard.shard(narrow, mesh), buffers, x)
    close(p, params, 0)


@on_both(2)
def test_a_function_may_not_write_through_data_unless_that_changes_nothing(mesh):
    p = fshard.shard(w := randn(4, 2, seed=0), mesh)
    for gradient in (fshard.grad, eager):
        with refused("wrote in place"):
            gradient(fshard.fsdp(lambda w: (w.data[3].zero_(), w.sum())[1]))(p)
    close(fshard.fsdp(lambda w: (w.data.clamp_(-9, 9), w.sum())[1])(p), w.sum())


def test_big_bird_cannot_swap_its_attention_for_good():
    """On a short batch it replaces its sparse attention, and in PyTorch never goes back."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = hf.BigBirdModel(hf.BigBirdConfig(**sizes, num_hidden_layers=1, block_size=2)).eval()
    apply, params, _, buffers = fshard.from_module(model)
    ids = torch.ones(1, 4, dtype=torch.int64)
    first, changed = apply(params, buffers, ids)
    with refused("attention.self", "calling the module once"):
        apply(params, buffers | changed, ids)
    close(first.last_hidden_state, model(ids).last_hidden_state, 0)
    apply, params, _, buffers = fshard.from_module(model)
    assert apply(params, buffers, ids)[1] == {}


def test_transformers_still_captures_hidden_states_on_a_second_call():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = hf.LlamaModel(hf.LlamaConfig(**sizes, num_hidden_layers=2))
    apply, params, _, buffers = fshard.from_module(model)
    ids = torch.ones(1, 4, dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", fshard.FshardWarning)
        for _ in range(2):
            output, changed = apply(params, buffers, ids, output_hidden_states=True)
            buffers |= changed
            close(output.hidden_states, model(ids, output_hidden_states=True).hidden_states, 1e-6)


def adapted():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    return peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), config).double()


def test_an_adapter_is_switched_off_only_within_the_call():
    x = randn(2, seed=0)
    for jit in (eager, fshard.jit):
        apply, params, frozen, buffers = fshard.from_module(model := adapted())
        f = jit(lambda weights: apply(weights, buffers, x)[0])
        f(params | frozen)
        with refused("apply.method"), model.disable_adapter():
            f(params | frozen)
        close(f(params | frozen), model(x))
    with refused("context manager"):
        apply.method("disable_adapter")(params | frozen, buffers)


@on_both(2)
def test_method_takes_a_function_of_the_module_or_a_dotted_name(mesh):
    def distance(model, x):
        with model.disable_adapter():
            base = model(x)
        return (model(x) * base).sum()

    model, x = adapted().to(mesh.device), randn(2, seed=0)
    apply, params, frozen, buffers = fshard.from_module(model)
    expected = torch.autograd.grad(distance(model, x), [model.get_parameter(k) for k in params])
    p, q = fshard.shard((params, frozen), mesh)
    for (jit, fsdp), grad in itertools.product(WAYS, (fshard.grad, torch.func.grad)):
        loss = fsdp(lambda p, q: apply.method(distance)(p | q, buffers, x)[0])
        close(jit(grad(loss))(p, q), dict(zip(params, expected, strict=True)))
    inner = apply.method("base_model.model.0.base_layer")(params | frozen, buffers, x)[0]
    close(inner, model.base_model.model[0].base_layer(x))
    assert not any(map(vars, params.values()))


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
@on(2)
def test_lora_on_experts(mesh, remat):
    import peft

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    routing = {"num_experts": 4, "num_experts_per_tok": 2} | RECORDABLE_EXPERTS
    base = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **heads, **routing))
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=experts, init_lora_weights=False
    )
    model, ids = peft.get_peft_model(base, config), torch.randint(9, (2, 5))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    blocks = [type(base.model.layers[0])] * remat
    apply, params, frozen, buffers = fshard.from_module(model, remat=blocks)
    expected = torch.autograd.grad(model(**batch).loss, [model.get_parameter(k) for k in params])
    for jit, fsdp in WAYS:
        gradient = fshard.grad(fsdp(lambda p, q: apply(p | q, buffers, **batch)[0].loss))
        with warnings.catch_warnings():
            warnings.simplefilter("error", fshard.FshardWarning)
            grads = jit(gradient)(*fshard.shard((params, frozen), mesh))
        close(grads, dict(zip(params, expected, strict=True)), 1e-6)


class Chunked(nn.Linear):
    def forward(self, x):
        for scale in (1, 2):
            super().forward(scale * x).sin().sum().backward()
        return self.bias.square()


class Replayed(torch.autograd.Function):
    """A hand-written checkpoint, whose weights get their gradients by a backward in backward."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            ctx.layer(x := ctx.x.detach().requires_grad_()).backward(cotangent)
        return x.grad, None


class Reversible(nn.ModuleList):
    def forward(self, x):
        return self[2](Replayed.apply(self[0](x), self[1]).sin())


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.bags = nn.Embedding(5, 2, sparse=True), nn.EmbeddingBag(5, 2, sparse=True)

    def forward(self, x):
        ids = (x > 0).long()[None]
        return (self.rows(ids) * self.bags(ids + 2)).sin()


@pytest.mark.slow
@on_both(2)
def test_an_inner_backward_counts(mesh):
    check_accumulated(mesh, Chunked(2, 2))
    check_accumulated(mesh, Reversible(nn.Linear(2, 2) for _ in range(3)))


@pytest.mark.slow
@on(2)  # The simulated GPU has no sparse tensors.
def test_sparse_gradients_count(mesh):
    check_accumulated(mesh, Lookup())


def check_accumulated(mesh, module):
    module.to(mesh.device, F64)
    apply, params, _, buffers = fshard.from_module(module)
    xs, p = randn(3, 2, seed=1), fshard.shard(params, mesh)
    for x in xs:
        module(x).sum().backward()
    expected = {name: w.grad.to_dense() / 3 for name, w in module.named_parameters()}
    for (jit, fsdp), reduce in itertools.product(WAYS, ("each", "once")):
        loss = fsdp(lambda p, x: sum(apply(p, buffers, row)[0].sum() for row in x) / len(x))
        if isinstance(module, Lookup):  # Pieces of two rows and of one.
            close(jit(fshard.accumulate(loss, 2, reduce=reduce))(p, xs)[1], expected)
        options = {"reduce": reduce, "weight": lambda x: 2.0}
        close(jit(fshard.accumulate(loss, 3, **options))(p, xs)[1], expected)


class Scaled(nn.Parameter):
    """As in bitsandbytes, the layer reads an attribute of its weight."""

    scale = 2.0


@on(2)
def test_weights_that_are_not_plain_work_or_name_the_cause(mesh):
    module, x = nn.Linear(2, 2), torch.ones(2)
    module.weight = Scaled(torch.ones(2, 2), requires_grad=False)
    apply, _, frozen, buffers = fshard.from_module(module)
    for jit, fsdp in WAYS:
        p = fshard.shard({"weight": frozen["weight"], "bias": torch.zeros(2)}, mesh)
        close(jit(fsdp(lambda p: apply(p, buffers, x)[0]))(p), 2 * x)
        with refused('"weight" was a Scaled', "scale", "Dequantize"):
            jit(fsdp(lambda p: apply.method(lambda m: m.weight.scale)(p, buffers)))(p)
    with refused('"w"', "TwoTensor", "without sharding"):
        fshard.shard({"w": TwoTensor(x, x.clone())}, mesh)


def test_an_inner_backward_that_would_go_astray_is_refused():
    w = torch.ones(2, requires_grad=True)
    with refused("calls backward", "Detach"):
        fshard.grad(lambda w: (w.sum().backward(), w.sum())[1])(w)
    with refused("calls backward", "Detach"):
        fshard.grad(lambda w: Replayed.apply(w, lambda x: x * w).sum())(w)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_weight_is_refused_when_a_gradient_is_taken(register, late):
    module, x = nn.Linear(2, 2), torch.ones(2)
    early = fshard.from_module(module)
    getattr(module.bias, register)(lambda _: None)
    apply, params, _, buffers = early if late else fshard.from_module(module)
    close(apply(params, buffers, x)[0], module(x))
    for jit in (eager, fshard.jit):
        with refused("hook on bias", "tree.map"):
            jit(fshard.grad(lambda p: apply(p, buffers, x)[0].sum()))(params)
