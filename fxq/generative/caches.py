"""Capturing a model's own code with its key-value cache as tensors, under the names that other libraries expect."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support import internals
from fxq._support.extras import require
from fxq.capture.tracing import capture, device_of
from fxq.errors import FxqError, first_line
from fxq.ir.graph import Graph
from fxq.rewrite.engine import normalize

PAST, PRESENT = "past_key_values", "present"
# All differ, and none is 1, so that tracing ties no two axes and takes no shortcut for a single token.
_BATCH, _LENGTH, _PAST, _SOURCE, _KNOWN_SOURCE = 2, 3, 5, 11, 7
_PLAIN_CACHES = ("DynamicLayer", "DynamicSlidingWindowLayer")
_USUAL_CONTEXT = 2048


def context_length(config: Any) -> int:
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
    return next(filter(None, (getattr(config.get_text_config(), name, None) for name in names)), _USUAL_CONTEXT)


@torch.no_grad()
def cache_shapes(model: Any) -> dict[str, tuple[int, int]]:
    """The heads and width of each tensor in the cache, by the end of its name, such as "0.key".

    Raises:
        FxqError: if the model keeps any other state.
    """
    ids, name = torch.zeros(1, 2, dtype=torch.int64, device=device_of(model)), type(model).__name__
    way_out = "Export it as one file, which takes whole sequences"
    try:
        if model.config.is_encoder_decoder:
            states = torch.zeros(1, 2, _encoder_width(model), device=ids.device)
            result = model(encoder_outputs=_encoded(states), decoder_input_ids=ids, use_cache=True)
        else:
            result = model(input_ids=ids, use_cache=True)
    except Exception as error:
        raise FxqError(f"{name} does not generate from tokens alone: {first_line(error)}. {way_out}.") from error
    cache: Any = next((value for name, value in result.items() if name in ("cache", PAST)), None)
    parts = (
        {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
        if hasattr(cache, "cross_attention_cache") and model.config.is_encoder_decoder
        else {"": getattr(cache, "self_attention_cache", cache)}
    )
    layers = [layer for part in parts.values() for layer in getattr(part, "layers", [None])]
    if not layers or any(type(layer).__name__ not in _PLAIN_CACHES or layer.keys is None for layer in layers):
        raise FxqError(f"{name} has no plain key-value cache: its state between tokens is of another kind. {way_out}.")
    return {
        f"{index}.{prefix}{role}": (tensor.shape[1], tensor.shape[3])
        for index in range(len(layers) // len(parts))
        for prefix, part in parts.items()
        for role, tensor in (("key", part.layers[index].keys), ("value", part.layers[index].values))
    }


def _encoder_width(model: Any) -> int:
    config = model.get_encoder().config
    return getattr(config, "d_model", None) or config.hidden_size


def _encoded(states: Tensor) -> Any:
    return require("transformers.modeling_outputs", "transformers").BaseModelOutput(last_hidden_state=states)


@dataclass(frozen=True)
class _Input:
    example: Tensor
    axes: Mapping[int, str]


def decoder_graph(model: Any, *, for_genai: bool) -> Graph:
    """onnxruntime-genai needs only the last token's logits, and knows only one width for all tensors of the cache."""
    shapes, takes = cache_shapes(model), inspect.signature(model.forward).parameters
    widths = [width for _, width in shapes.values()]
    if for_genai and len({heads for heads, _ in shapes.values()}) == 1:
        shapes = {name: (heads, max(widths)) for name, (heads, _) in shapes.items()}

    def tokens(length: int, axis: str) -> _Input:
        return _Input(torch.ones(_BATCH, length, dtype=torch.int64), {0: "batch_size", 1: axis})

    inputs = {"input_ids": tokens(_LENGTH, "sequence_length")}
    if model.config.is_encoder_decoder:
        axes = {0: "batch_size", 1: "encoder_sequence_length"}
        inputs["encoder_hidden_states"] = _Input(torch.zeros(_BATCH, _SOURCE, _encoder_width(model)), axes)
        inputs |= {"encoder_attention_mask": tokens(_SOURCE, axes[1])} if model.main_input_name == "input_ids" else {}
    else:
        inputs["attention_mask"] = tokens(_PAST + _LENGTH, "total_sequence_length")
        inputs |= {"position_ids": tokens(_LENGTH, "sequence_length")} if "position_ids" in takes else {}
    for name, (heads, width) in shapes.items():
        length, axis = (
            (_KNOWN_SOURCE, "past_encoder_sequence_length") if ".encoder." in name else (_PAST, "past_sequence_length")
        )
        inputs[f"{PAST}.{name}"] = _Input(torch.zeros(_BATCH, heads, length, width), {0: "batch_size", 2: axis})
    step = _Step(model, list(inputs), widths, only_last_logits=for_genai)
    graph = _captured(step, inputs, ["logits", *(f"{PRESENT}.{name}" for name in shapes)])
    if model.config.is_encoder_decoder:
        _spell_out_heads(graph)
    return graph


def _spell_out_heads(graph: Graph) -> None:
    """After the first step no state of the encoder is new, and a number of -1 cannot be worked out from nothing."""
    for op in [op for op in graph.operations.values() if op.type == "reshape"]:
        before, after = op["self"].shape, op.output.shape
        if (len(before), len(after)) == (3, 4) and before[:2] == after[:2] and op["shape"][2] == -1:
            op.attrs["shape"] = [*op["shape"][:2], *after[2:]]


def encoder_graph(model: Any, example: Mapping[str, Tensor]) -> Graph:
    """`example` has the arguments of the whole model."""
    name = model.main_input_name
    if name == "input_ids":
        tokens = _Input(torch.ones(_BATCH, _SOURCE, dtype=torch.int64), {0: "batch_size", 1: "encoder_sequence_length"})
        inputs = {name: tokens, "attention_mask": tokens}
    else:
        inputs = {name: _Input(torch.zeros(_BATCH, *example[name].shape[1:]), {0: "batch_size"})}
    return _captured(_Encoding(model.get_encoder(), list(inputs)), inputs, ["last_hidden_state"])


class _Encoding(nn.Module):
    def __init__(self, encoder: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.encoder, self._names = encoder, names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return [self.encoder(**dict(zip(self._names, tensors, strict=True)))[0]]


class _Step(nn.Module):
    """From new tokens and the past, to logits and the present.

    Of the encoder's states, the cache takes in only those that it lacks: all at the first step, and none after. So one
    graph without a branch serves every step. `widths` are the model's own, of each tensor in the cache. One that is
    given wider is padded.
    """

    def __init__(
        self, model: nn.Module, names: Sequence[str], widths: Sequence[int], *, only_last_logits: bool
    ) -> None:
        super().__init__()
        self.model: Any = model
        self._names, self._widths, self._only_last_logits = names, widths, only_last_logits

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(self._names, tensors, strict=True))
        padded = {name: given.pop(name) for name in self._names if name.startswith(PAST)}
        past = dict(zip(padded, map(_with_width, padded.values(), self._widths), strict=True))
        cache = _cache([states for name, states in past.items() if ".encoder." not in name])
        parts = [cache]
        with ExitStack() as stack:
            if self.model.config.is_encoder_decoder:
                cross = [states for name, states in past.items() if ".encoder." in name]
                parts.append(_cache(cross))
                cache = require("transformers", "transformers").EncoderDecoderCache(*parts)
                cache.is_updated = dict.fromkeys(cache.is_updated, False)
                states = given["encoder_hidden_states"]
                internals.require(cross[0].shape[2] <= states.shape[1], "The cache is longer than the source.")
                stack.enter_context(_passing_over(self.model, states, cross[0].shape[2]))
                given = {
                    "decoder_input_ids": given["input_ids"],
                    "encoder_outputs": _encoded(states),
                    "attention_mask": given.get("encoder_attention_mask"),  # type: ignore[dict-item]
                }
            elif self._only_last_logits:
                mask = given["attention_mask"][:, -given["input_ids"].shape[1] :]
                if (head := self.model.get_output_embeddings()) is not None:
                    stack.enter_context(head.register_forward_pre_hook(lambda _, args: _at_last_token(args[0], mask)))
            name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else PAST  # by the version
            logits = self.model(**given, **{name: cache}, use_cache=True).logits
        if self._only_last_logits and not isinstance(logits.shape[1], int):  # the head is no module of its own
            logits = _at_last_token(logits, mask)
        layers = zip(*(part.layers for part in parts), strict=True)
        present = (tensor for alike in layers for layer in alike for tensor in (layer.keys, layer.values))
        return [logits, *map(_with_width, present, (states.shape[3] for states in padded.values()))]


def _with_width(tensor: Tensor, width: int) -> Tensor:
    if width > tensor.shape[3]:
        return nn.functional.pad(tensor, (0, width - tensor.shape[3]))
    return tensor if width == tensor.shape[3] else tensor[..., :width]


def _cache(tensors: Sequence[Tensor]) -> Any:
    """Without the model's configuration, so that a layer with a window keeps all, as the others do."""
    cache = require("transformers", "transformers").DynamicCache()
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def _passing_over(model: nn.Module, states: Tensor, count: Any) -> ExitStack:
    """Inside, blocks get only the positions of `states` from `count` on. Their stack, which makes masks, gets all."""

    def cut(value: Any) -> Any:
        return states.narrow(1, count, states.shape[1] - count) if value is states else value

    def shortened(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(cut, args)), {name: cut(value) for name, value in kwargs.items()}

    stack = ExitStack()
    for module in model.modules():
        if not any(isinstance(child, nn.ModuleList) for child in module.modules()):
            stack.enter_context(module.register_forward_pre_hook(shortened, with_kwargs=True))
    return stack


def _at_last_token(states: Tensor, mask: Tensor) -> Tensor:
    """The last that is not padding, on whichever side that is."""
    last = mask.cumsum(1).argmax(1)
    return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))


def _captured(module: nn.Module, inputs: Mapping[str, _Input], outputs: Sequence[str]) -> Graph:
    axes = {f"tensors_{index}": spec.axes for index, spec in enumerate(inputs.values())}
    graph = capture(module, {"tensors": [spec.example for spec in inputs.values()]}, axes, {})
    described = []
    for (name, spec), found in zip(inputs.items(), graph._signature.inputs, strict=True):
        if fixed := spec.axes.keys() - found.axes.keys():
            raise FxqError(
                f"The model's code fixes the {spec.axes[min(fixed)]} of {name}, so it cannot step through a "
                "cache. Export it as one file."
            )
        described.append(dataclasses.replace(found, name=name, axes=spec.axes))
    graph._signature = dataclasses.replace(
        graph._signature, inputs=tuple(described), output_names=tuple(outputs), conditions=()
    )
    normalize(graph)
    return graph
