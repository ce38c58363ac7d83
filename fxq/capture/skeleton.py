"""All of a transformers model that its graph does not hold, from which it can be built again."""

import dataclasses
import itertools
import json
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.deferred import Deferred
from fxq._support.extras import require
from fxq.capture.experts import separate_experts
from fxq.capture.revisions import revision_of
from fxq.errors import FxqError
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers

REVISION = "_commit_hash"  # its key in a configuration, where transformers itself tolerates it
# Any other name may fetch code from a hub.
_ATTENTIONS = ("sdpa", "eager")
_PLAIN_LAYERS = ("Linear", "Conv1D", "Conv1d", "Conv2d", "Conv3d")


def is_transformers_model(model: object) -> bool:
    modelling = sys.modules.get("transformers.modeling_utils")
    return modelling is not None and isinstance(model, modelling.PreTrainedModel)


def is_plain_layer(module: nn.Module) -> bool:
    """Whether it computes one product with its own weight, and nothing else."""
    maker = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return (
        maker.__module__.startswith(("torch.", "transformers."))
        and (maker.__name__ in _PLAIN_LAYERS or (issubclass(maker, nn.Linear) and _is_only_linear(maker)))
        and getattr(module, "padding_mode", "zeros") == "zeros"
    )


def is_transposed(module: nn.Module) -> bool:
    """Whether a plain layer holds a column for each output channel, as GPT-2's do."""
    return type(module).__name__ == "Conv1D"


def weight_of(module: Any) -> Tensor:
    """That of a plain layer, with a row for each output channel."""
    return module.weight.T if is_transposed(module) else module.weight


def _is_only_linear(cls: Any) -> bool:
    """Some subclasses only spell the product out. Others, such as routers, read more than a weight and a bias."""
    values, weight, bias = torch.arange(-10.0, 11, device="cpu").view(7, 3).split([3, 3, 1])
    try:
        result = cls.forward(types.SimpleNamespace(weight=weight, bias=bias[0]), values)
    except (AttributeError, TypeError):
        return False
    return isinstance(result, Tensor) and result.equal(nn.functional.linear(values, weight, bias[0]))


@dataclass(frozen=True)
class Skeleton:
    """The graph's own tensors complete it.

    Attributes:
        name: of the class, as "module:name".
        tensors: "own/PATH" is one that the graph lacks, or holds transformed, as "start/PATH" before any pass.
            "gain/OPERATION" and "shift/OPERATION" are what was folded into a layer.
    """

    name: str
    config: dict[str, Any]
    generation: dict[str, Any] | None
    attention: str
    dtype: str
    tensors: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    cls: type | None = None

    @staticmethod
    @torch.no_grad()
    def of(model: Any, placed: Graph, graph: Graph) -> "Skeleton | None":
        """`graph` is the model's, normalized and with no value changed since. `placed` tells what is quantized."""
        if not is_transformers_model(model):
            return None
        tensors, spared = dict[str, Tensor](), set[int]()
        quantized = {layer.op.name for layer in all_layers(placed) if layer.weight_quantizer}
        for layer in all_layers(graph):
            if not layer.is_helper and is_plain_layer(module := model.get_submodule(layer.op.module)):
                tensors |= _folded(layer, module) if layer.op._origin.get("fused") else {}
                spared.update(map(id, module.parameters() if layer.op.name in quantized else ()))
        for path, original in itertools.chain(model.named_parameters(), model.named_buffers()):
            held = held_by(graph, path)
            if id(original) in spared or (held is not None and _is_same(held, original)):
                continue
            tensors[f"own/{path}"] = original.detach().to("cpu", copy=True)
            if held is not None and held.shape == original.shape:
                tensors[f"start/{path}"] = held.to("cpu", copy=True)
        cls, generation = type(model), getattr(model, "generation_config", None)
        origin = {"_name_or_path": model.name_or_path, REVISION: revision_of(model)}
        return Skeleton(
            f"{cls.__module__}:{cls.__qualname__}",
            json.loads(model.config.to_json_string(use_diff=False)) | origin,
            generation and json.loads(generation.to_json_string()),
            model.config._attn_implementation,
            str(model.dtype).removeprefix("torch."),
            tensors,
            cls,
        )

    @staticmethod
    def from_data(data: Mapping[str, Any] | None, tensors: Mapping[str, Tensor]) -> "Skeleton | None":
        """`tensors` are all those of a file."""
        return Skeleton(**data, tensors={name: tensors[name] for name in tensors if "/" in name}) if data else None

    def as_data(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("name", "config", "generation", "attention", "dtype")}

    def hollow_model(self, **settings: Any) -> Any:
        """On the meta device."""
        transformers, cls = require("transformers", "transformers"), self.cls or self._class()
        config = cls.config_class.from_dict(_without_code(_with_floats(self.config)))  # type: ignore[attr-defined]
        attention = self.attention if self.attention in _ATTENTIONS else None
        with torch.device("meta"):
            model = cls._from_config(config, dtype=torch.float32, **{"attn_implementation": attention} | settings)  # type: ignore[attr-defined]
            model.tie_weights()  # transformers 5.0 leaves that out on this device
            separate_experts(model)
        if self.generation is not None:
            model.generation_config = transformers.GenerationConfig.from_dict(dict(self.generation))
        return model.eval()

    def tensor(self, graph: Graph, path: str) -> Tensor | None:
        """As the model's code must see it, with what passes have done to it."""
        held, original = held_by(graph, path), self.tensors.get(f"own/{path}")
        if original is None:
            return held
        original, start = original.to(graph.device), self.tensors.get(f"start/{path}")
        if held is None or start is None or not original.is_floating_point():
            return original
        return original + (held - start.to(graph.device))

    def _class(self) -> type:
        """One of transformers' own, or one that the program has imported already. Importing another would run code."""
        module, _, name = self.name.partition(":")
        transformers = require("transformers", "transformers")
        home = transformers if module.startswith("transformers.") else sys.modules.get(module)
        if not (isinstance(cls := getattr(home, name, None), type) and issubclass(cls, transformers.PreTrainedModel)):
            raise FxqError(f"The model's class is {name} of {module}. Import that first.")
        return cls


def held_by(graph: Graph, path: str) -> Tensor | None:
    variable = graph.variables.get(storage.free_path(nn.Module(), path))
    return variable.value.detach() if variable and variable.is_parameter else None


def _is_same(held: Tensor, original: Tensor) -> bool:
    """What a rule has changed is deferred no more."""
    return held.shape == original.shape and (isinstance(held, Deferred) or held.equal(original.to(held)))


def _with_floats(config: dict[str, Any]) -> Any:
    """A copy. JSON has no infinity, so transformers writes one as {"__float__": "Infinity"}."""
    return json.loads(
        json.dumps(config), object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item
    )


def _without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    keys = (key for key in config if "_implementation" not in str(key) and key != "auto_map")
    return {key: _without_code(config[key]) for key in keys}


def _folded(layer: Layer, module: Any) -> dict[str, Tensor]:
    """A layer in the graph gives `gain * output + shift`, of the module's output."""
    if (weight := weight_of(module)).shape != layer.weight.shape:
        return {}
    old, new = (one.flatten(1).to("cpu", torch.float64) for one in (weight, layer.weight.value))
    gain = ((old * new).sum(1) / old.square().sum(1)).nan_to_num(1.0).float()
    before, after = (
        bias.to("cpu", torch.float32) if bias is not None else 0 * gain
        for bias in (module.bias, layer.bias.value if layer.bias else None)
    )
    shift = after - gain * before
    return {f"gain/{layer.op.name}": gain, f"shift/{layer.op.name}": shift} if (gain != 1).any() or shift.any() else {}
