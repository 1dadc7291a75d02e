"""Every private name of torch that fshard uses.

Names are looked up when first used, so one that a release has dropped breaks only what needs it.
"""

import contextlib
import functools
import itertools
import pkgutil
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from fshard.utils.errors import FshardError

OpOverload = torch._ops.OpOverload
OPERATORS = OpOverload, torch._ops.OpOverloadPacket
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
"""The names under which FSDP1, checkpoint wrappers and `torch.compile` hold what they wrap."""

NAMES = {
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "CheckpointNode": "torch.utils.checkpoint:CheckpointFunction._backward_cls",
    "AccumulateGrad": "torch._C:_functions.AccumulateGrad",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "DataDependentGuard": "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode",
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FlatParamHandle": "torch.distributed.fsdp._flat_param:FlatParamHandle",
    "FSDPParamGroup": "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "SYMPY_INTERP": "torch.fx.experimental.symbolic_shapes:SYMPY_INTERP",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "TransformType": "torch._C._functorch:TransformType",
    "UnsupportedOperator": "torch._subclasses.fake_tensor:UnsupportedOperatorException",
    "assume": "torch:_check",
    "batch_dim": "torch._C._functorch:maybe_get_bdim",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "compiling_flag": "torch.compiler:_is_compiling_flag",
    "compiled_call": "torch.nn:Module._compiled_call_impl",
    "cond_op": "torch._higher_order_ops.cond:cond_op",
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "dual_level": "torch.autograd.forward_ad:_current_level",
    "eval_frame": "torch._C:_dynamo.eval_frame",
    "fake_tensor_log": "torch._subclasses.fake_tensor:log",
    "flatten_rnn_weights": "torch:_cudnn_rnn_flatten_weight",
    "flex_attention_op": "torch._higher_order_ops.flex_attention:flex_attention",
    "foreach_add_": "torch:_foreach_add_",
    "foreach_copy_": "torch:_foreach_copy_",
    "foreach_div_": "torch:_foreach_div_",
    "forward_grad_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "fused_adamw_": "torch:_fused_adamw_",
    "get_unwrapped": "torch._C._functorch:get_unwrapped",
    "current_node": "torch._C:_current_autograd_node",
    "next_node_number": "torch._C._autograd:_get_sequence_nr",
    "graph_task_id": "torch._C:_current_graph_task_id",
    "hybrid_without_reshard": "torch.distributed.fsdp:ShardingStrategy._HYBRID_SHARD_ZERO2",
    "interpreter_stack": "torch._C._functorch:get_interpreter_stack",
    "is_copy_on_write": "torch._C:_is_cow_tensor",
    "is_wrapped": "torch._C._functorch:is_functorch_wrapped_tensor",
    "jacfwd": "torch._functorch.eager_transforms:jacfwd",
    "jacrev": "torch._functorch.eager_transforms:jacrev",
    "lazy_clone": "torch:_lazy_clone",
    "no_autocast": "torch._C:_DisableAutocast",
    "no_dispatch_modes": "torch._C:_DisableTorchDispatch",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    "no_torch_function_modes": "torch._C:DisableTorchFunction",
    "no_transforms": "torch._C:_DisableFuncTorch",
    "profiler_enabled": "torch._C._autograd:_profiler_enabled",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "queue_callback": "torch.autograd:Variable._execution_engine.queue_callback",
    "register_pytree_node": "torch.utils._pytree:register_pytree_node",
    "pytree_nodes": "torch.utils._pytree:SUPPORTED_NODES",
    "GetAttrKey": "torch.utils._pytree:GetAttrKey",
    "sdp_priority_order": "torch._C:_get_sdp_priority_order",
    "set_cudnn_enabled": "torch._C:_set_cudnn_enabled",
    "shapes_log": "torch.fx.experimental.symbolic_shapes:log",
    "statically_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "is_all_true": "torch:_is_all_true",
    "tensor_check_function": "torch:_check_tensor_all_with",
    "unfused_flex_attention": "torch._higher_order_ops.flex_attention:math_attention",
    "unflatten_tensors": "torch._C._nn:unflatten_dense_tensors",
    "transforms_active": "torch._C:_are_functorch_transforms_active",
    "varlen_flash": "torch:ops.aten._flash_attention_forward",
    "varlen_flash_backward": "torch:ops.aten._flash_attention_backward",
    "wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
}


def lookup(name: str) -> Any:
    """The present value of the private name that we call `name`."""
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise _gone(NAMES[name].replace(":", ".")) from error


def _gone(what: str) -> FshardError:
    return FshardError(
        f"This feature needs {what}, which torch {torch.__version__} does not have. Install a "
        "torch version that fshard's README lists as tested."
    )


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    globals()[name] = lookup(name)
    return globals()[name]


_self: Any = sys.modules[__name__]


def layers(x: Tensor) -> list[Tensor]:
    """`x` as each `torch.func` transform sees it, from the innermost to the bare tensor."""
    found = [x]
    while _self.is_wrapped(found[-1]):
        found.append(_self.get_unwrapped(found[-1]))
    return found


def bare(x: Tensor) -> Tensor:
    """`x` without the wrappers of `torch.func`."""
    while _self.is_wrapped(x):
        x = _self.get_unwrapped(x)
    return x


def batch_dims(x: Tensor) -> list[int]:
    """The dim that each `vmap` has taken out of `x`, counted from the end."""
    found = [(_self.batch_dim(outer), inner.ndim) for outer, inner in itertools.pairwise(layers(x))]
    return [dim - ndim for dim, ndim in found if dim >= 0]


def storage_users(x: Tensor) -> int:
    """How many tensors share the memory of `x`, itself included."""
    storage = x.untyped_storage()
    return int(_self.storage_use_count(storage._cdata)) - 1


def version(x: Tensor) -> int:
    """A count that rises when `x` is written in place."""
    return bare(x)._version


def storage_id(x: Tensor) -> int:
    """The identity of the storage under `x`, for as long as that lives. Fake tensors have one."""
    return int(x.untyped_storage()._cdata)


def forward_mode() -> bool:
    """Whether tangents are being carried, by `torch.func.jvp` or `forward_ad`."""
    _self.dual_level  # noqa: B018 (raises our error if the name has gone)
    return torch.autograd.forward_ad._current_level >= 0


def set_dual_level(level: int) -> None:
    """Says which level of forward mode is the present one, without entering or leaving any."""
    torch.autograd.forward_ad._current_level = level


def global_flags() -> list[tuple[Any, str]]:
    """The variables, each with its module, that torch's context managers set for all threads."""
    names = {
        "torch.autograd.forward_ad": ["_current_level"],
        "torch._functorch.eager_transforms": ["JVP_NESTING"],
        "torch.utils._device": ["CURRENT_DEVICE"],
        "torch.utils.checkpoint": ["_enable_checkpoint_early_stop"],
        "torch.utils._python_dispatch": [
            "_is_in_torch_dispatch_mode",
            "_is_in_non_infra_torch_dispatch_mode",
            "_is_in_any_mode_without_ignore_compile_internals",
        ],
    }
    return [(pkgutil.resolve_name(module), x) for module, some in names.items() for x in some]


def innermost_transform_is_grad() -> bool:
    stack = _self.interpreter_stack()
    return bool(stack) and bool(stack[-1].key() == _self.TransformType.Grad)


def only_grad_transforms() -> bool:
    """Whether nothing batches this or carries tangents through it."""
    kinds = {layer.key() for layer in _self.interpreter_stack() or ()}
    return kinds <= {_self.TransformType.Grad} and not forward_mode()


def run_when_ready(node: Any) -> None:
    """Puts an autograd node ahead of all that are merely newer."""
    node._set_sequence_nr(2**62)


def node_module(node: Any) -> str:
    """Where an autograd node is defined. For a `Function`'s, that is the module of its class."""
    return str(getattr(node, "_forward_cls", type(node)).__module__)


@functools.cache
def hide_from_dynamo(code: CodeType) -> None:
    """As `torch.compiler.disable`, without importing the compiler or costing a call."""
    frames = _self.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def has_grad_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def in_backward() -> bool:
    return bool(_self.graph_task_id() != -1)


def running_node_number() -> int | None:
    """The sequence number of the autograd node whose backward is running, if one is."""
    node = _self.current_node()
    return None if node is None else node._sequence_nr()


def building_jacobian_basis() -> bool:
    """Whether the running pytree call was made by `torch.func` to lay out a one-hot basis."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.endswith("_pytree.py"):
        frame = frame.f_back
    return frame is not None and frame.f_code in _basis_builders()


@functools.cache
def _basis_builders() -> set[CodeType]:
    def within(code: CodeType) -> Iterator[CodeType]:
        for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
            yield from (inner, *within(inner))

    found: set[CodeType] = set()
    for owner, prefix in ((_self.jacfwd, "wrapper_fn"), (_self.jacrev, "compute_jacobian_")):
        if not (some := [x for x in within(owner.__code__) if x.co_name.startswith(prefix)]):
            raise _gone(f"{prefix} in torch.func.{owner.__name__}")
        found.update(some)
    return found


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, so that libraries skip their checks of data."""
    before = lookup("compiling_flag")
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def fake_mode(shape_env: Any) -> Any:
    """A mode for fake tensors, which raise if a kernel asks for their memory."""
    mode = _self.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False
    return mode


def open_block_mask(mask: Any) -> tuple[list[Any], Any]:
    """The tensors of a `BlockMask`, with those that its function closes over, and all the rest."""
    tensors, context = mask._flatten()
    # torch 2.11 leaves those in the function, and raises when it compares two that hold tensors.
    opened = any(hasattr(x, "callable_spec") for x in context)
    return list(tensors), (type(mask), opened or id(mask.mask_mod), context)


def close_block_mask(tensors: Any, rest: Any) -> Any:
    cls, _, context = rest
    return cls._unflatten(tuple(tensors), context)


def kernel(op: Any) -> Any:
    """The callable under an operator overload, without its Python wrapper."""
    return getattr(op, "_op", op)


@functools.cache
def parameters(op: Any) -> tuple[tuple[str, bool], ...]:
    """The name of each parameter of an operator, and whether its schema says it is written."""
    return tuple(
        (argument.name, argument.alias_info is not None and argument.alias_info.is_write)
        for argument in op._schema.arguments
    )


def raw_expression(size: Any) -> Any:
    """The sympy expression of a symbolic number, before any equality is substituted."""
    return size.node._expr


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def module_hooks(module: torch.nn.Module) -> list[Any]:
    forward = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return [*forward, *module._backward_hooks.values(), *module._backward_pre_hooks.values()]


@functools.cache
def module_attributes() -> frozenset[str]:
    """The attributes that every module has, for torch's own use."""
    return frozenset(vars(torch.nn.Module()))


MODULE_CONVERSION = "_apply"
"""The method through which `Module.to` and its kin convert each tensor."""


def script_replica(module: Any) -> Any:
    """A shallow copy of a scripted module, whose tensors and children can be set apart."""
    return module._replicate_for_data_parallel()


def script_code(module: Any) -> str:
    """The graphs of a scripted module's own methods, as text."""
    return "".join(str(module._c._get_method(name).graph) for name in module._c._method_names())


def compiled_call_name() -> str:
    """The attribute in which `Module.compile` keeps a bound method."""
    _self.compiled_call  # noqa: B018 (raises our error if the name has gone)
    return "_compiled_call_impl"


def running_fsdp_unit() -> Any:
    """The module for which one of torch's FSDPs is communicating, if any. Neither has an API."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            for owner in map(frame.f_locals.get, ("self", "handle")):
                if isinstance(owner, _self.FSDPParamGroup):
                    return vars(owner)["modules"][0]
                if isinstance(owner, _self.FlatParamHandle):
                    return vars(owner)["_fully_sharded_module"]
        frame = frame.f_back
    return None
