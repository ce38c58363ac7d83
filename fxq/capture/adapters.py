"""The adapters of peft. A file holds each merged into its layer's weight, so that is the weight to quantize."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.calls import with_forward
from fxq.capture.copying import copy_of
from fxq.errors import FxqError, first_line


def base_model(model: Any) -> Any:
    """Without peft's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def declared_forward(model: nn.Module) -> Callable[..., Any]:
    """The one that names the model's parameters. Without a task, peft's wrapper passes on whatever it is given."""
    parameters = inspect.signature(model.forward).parameters.values()
    names_none = all(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters)
    return base_model(model).forward if names_none else model.forward


def merged_path(model: nn.Module, path: str) -> str:
    """What that of a module or a tensor becomes in `merged(model)`."""
    path = path if base_model(model) is model else re.sub(r"^base_model(\.model)?(\.|$)", "", path)
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.\w+)\b", "", path)


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if _is_adapted(module)}


def merged(model: nn.Module) -> nn.Module:
    """The bare model, as a copy if it has adapters."""
    if not (layers := adapted_layers(model)):
        return model
    bare: Any = copy_of(model)
    try:
        if hasattr(bare, "merge_and_unload"):
            return bare.merge_and_unload()
        for path in reversed(layers):
            if not (layer := bare.get_submodule(path)).disable_adapters:
                layer.merge()
            bare.set_submodule(path, layer.base_layer)
    except (ValueError, NotImplementedError) as error:
        raise FxqError(
            f"The model's adapters do not merge: {first_line(error)}. Merge or remove them first."
        ) from error
    return bare


def run_merged(model: nn.Module) -> None:
    """From now on each LoRA layer makes one call, with the sum of its weights. Gradients still reach the adapters."""
    for path, layer in adapted_layers(model).items():
        if "forward" not in vars(layer):
            if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
                raise FxqError(
                    f"Cannot train {path}: only plain LoRA merges as it trains. Merge or remove that adapter."
                )
            vars(layer)["forward"] = with_forward(layer, _forward)


def tensor_at(model: nn.Module, path: str) -> Tensor:
    """Of a layer that has been given an adapter since its path was noted, the merged weight."""
    *owners, name = path.split(".")
    owner: Any = functools.reduce(getattr, owners, model)
    return _weight(owner) if name == "weight" and _is_adapted(owner) else getattr(owner, name)


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(type(module), "merge") and isinstance(getattr(module, "base_layer", None), nn.Module)


def _active(layer: Any) -> list[str]:
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return [name for name in names if name in layer.lora_A or name in layer.lora_embedding_A]


def _weight(layer: Any) -> Tensor:
    weight = layer.base_layer.weight
    for name in _active(layer):
        weight = weight + layer.get_delta_weight(name).to(weight.dtype)
    return weight


def _forward(layer: Any, values: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    result = torch.func.functional_call(layer.base_layer, {"weight": _weight(layer)}, (values, *args), kwargs)
    for name in _active(layer) if layer.training else ():
        if name in layer.lora_A and isinstance(dropout := layer.lora_dropout[name], nn.Dropout):
            result = result + layer.lora_B[name](layer.lora_A[name](dropout(values) - values)) * layer.scaling[name]
    return result
