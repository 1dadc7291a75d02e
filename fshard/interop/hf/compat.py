"""Every private name of transformers that fshard uses. One that has gone raises our error."""

import importlib
from typing import Any

from fshard.utils.errors import FshardError

OF_MODELS = {
    "block_names": "_no_split_modules",
    "dtype_plan": "_get_dtype_plan",
    "ep_plan": "_ep_plan",
    "from_config": "_from_config",
    "ignorable_keys": "_keys_to_ignore_on_load_unexpected",
    "init_weights": "_init_weights",
    "optional_keys": "_keys_to_ignore_on_load_missing",
    "tp_plan": "_tp_plan",
    "wide_modules": "_keep_in_fp32_modules",
}
OF_LOADING = {
    "conversion_rules": "conversion_mapping.get_model_conversion_mapping",
    "Converter": "core_model_loading.WeightConverter",
    "is_converted": "quantizers.quantizers_utils.should_convert_module",
    "natural_order": "core_model_loading.dot_natural_key",
    "Quantizer": "quantizers.base.HfQuantizer",
    "rename_key": "core_model_loading.rename_source_key",
    "Renaming": "core_model_loading.WeightRenaming",
    "revert_conversion": "core_model_loading.revert_weight_conversion",
}


def of(model: Any, name: str) -> Any:
    """The member of a model, or of its class, that we call `name`."""
    return _member(model, OF_MODELS[name])


def takes_routes(experts: Any) -> bool:
    """Whether a module has transformers' common `forward(tokens, routes, weights)` for experts."""
    return hasattr(experts, "_apply_gate")


def keep_experts(experts: Any, count: int) -> None:
    """Tells a module that it holds only `count` experts, and must skip routes beyond them."""
    experts.num_experts, experts._is_expert_parallel = count, True
    # "auto" would choose by the number of tokens that arrive, which a recording does not know.
    if experts.config._experts_implementation == "auto":
        experts.config._experts_implementation = "grouped_mm"


def __getattr__(name: str) -> Any:
    if name not in OF_LOADING:
        raise AttributeError(name)
    module, _, member = OF_LOADING[name].rpartition(".")
    return _member(library(f"transformers.{module}"), member)


def _member(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise FshardError(
            f"This feature needs {name}, which transformers {library('transformers').__version__} "
            "does not have. Install a version that fshard's README lists as tested."
        )
    return getattr(owner, name)


def library(name: str, extra: str = "hf") -> Any:
    """A module of one of fshard's extras."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise FshardError(
            f"This model needs {name}, which cannot be imported ({error}). "
            f"In a clone of fshard, run: pip install '.[{extra}]'"
        ) from error
