"""Capturing a model's own code with its cache as tensors, under the names that other libraries expect."""

import dataclasses
import inspect
import itertools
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
from fxq.generative.states import States, UnknownStateError, is_state
from fxq.ir.graph import Graph
from fxq.rewrite.engine import normalize

PAST, PRESENT = "past_key_values", "present"
# All differ, and none is 1, so that tracing ties no two axes and takes no shortcut for a single token.
_BATCH, _LENGTH, _PAST, _SOURCE, _KNOWN_SOURCE = 2, 3, 5, 11, 7
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_LAYERS_WITH_STATES = {f"LinearAttention{kind}Layer" for kind in ("", "AndFullAttention", "AndSlidingWindowAttention")}
_ROLES = {"key": "keys", "value": "values"}
_USUAL_CONTEXT = 2048


def context_length(config: Any) -> int:
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
    return next(filter(None, (getattr(config.get_text_config(), name, None) for name in names)), _USUAL_CONTEXT)


@torch.no_grad()
def cache_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Of each tensor in the cache, by the end of its name, such as "0.key". The batch and the length are left out.

    A layer that reads another's keys and values, or has no attention, has none.

    Raises:
        FxqError: if the model keeps a state that a folder cannot carry.
    """
    name, way_out = type(model).__name__, "Export it as one file, which takes whole sequences"
    try:
        return _cache_shapes(model, torch.zeros(1, 2, dtype=torch.int64, device=device_of(model)))
    except UnknownStateError as error:
        raise FxqError(f"A folder cannot carry the state of {name} between tokens: {error}. {way_out}.") from error
    except Exception as error:
        raise FxqError(f"{name} does not generate from tokens alone: {first_line(error)}. {way_out}.") from error


def _cache_shapes(model: Any, ids: Tensor) -> dict[str, tuple[int, ...]]:
    if model.config.is_encoder_decoder:
        source = torch.zeros(1, 2, _encoder_width(model), device=ids.device)
        result = model(encoder_outputs=_encoded(source), decoder_input_ids=ids, use_cache=True)
    else:
        result = model(input_ids=ids, use_cache=True)
    cache: Any = next((value for name, value in result.items() if name in ("cache", PAST)), None)
    parts = (
        {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
        if hasattr(cache, "cross_attention_cache") and model.config.is_encoder_decoder
        else {"": getattr(cache, "self_attention_cache", cache)}
    )
    if any(type(part).__name__ != "DynamicCache" for part in parts.values()):
        raise UnknownStateError("it is not kept in transformers' DynamicCache")
    layers = [layer for part in parts.values() for layer in part.layers]
    if not layers or not all(getattr(layer, "is_initialized", True) for layer in layers):
        raise UnknownStateError("some of its layers keep theirs outside the cache")
    kinds = {type(layer).__name__ for layer in layers}
    if others := kinds - _PLAIN_LAYERS - (_LAYERS_WITH_STATES if len(parts) == 1 else set()):
        raise UnknownStateError(f"its cache has a {min(others)}, which is of no kind that fxq can write")
    shapes: dict[str, tuple[int, ...]] = {
        f"{index}.{prefix}{role}": (tensor.shape[1], tensor.shape[3])
        for index, alike in enumerate(zip(*(part.layers for part in parts.values()), strict=True))
        for prefix, layer in zip(parts, alike, strict=True)
        for role, attribute in _ROLES.items()
        if (tensor := getattr(layer, attribute, None)) is not None
    }
    if kinds & _LAYERS_WITH_STATES:
        with (states := States({}, torch.ones_like(ids))).serving(model, empty := _cache({})):
            _logits(model, {"input_ids": ids}, empty)
        shapes |= states.shapes()
    return shapes


def _logits(model: Any, arguments: Mapping[str, Any], cache: Any) -> Tensor:
    takes = inspect.signature(model.forward).parameters
    name = next((name for name in ("cache", "cache_params") if name in takes), PAST)  # by the version
    return model(**arguments, **{name: cache}, use_cache=True).logits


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
    """onnxruntime-genai needs only the last token's logits, and takes a layer's values to be as wide as its keys."""
    shapes, takes = cache_shapes(model), inspect.signature(model.forward).parameters
    widths = {name: shape[1] for name, shape in shapes.items() if not is_state(name)}
    for name in widths if for_genai else ():
        shapes[name] = (shapes[name][0], max(widths[f"{name.rpartition('.')[0]}.{role}"] for role in _ROLES))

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
    inputs |= {f"{PAST}.{name}": _past(name, shape) for name, shape in shapes.items()}
    step = _Step(model, widths, only_last_logits=for_genai)
    graph = _captured(step, inputs, ["logits", *(f"{PRESENT}.{name}" for name in shapes)])
    if model.config.is_encoder_decoder:
        _spell_out_heads(graph)
    return graph


def _past(name: str, shape: tuple[int, ...]) -> _Input:
    if is_state(name):
        return _Input(torch.zeros(_BATCH, *shape), {0: "batch_size"})
    length, axis = (
        (_KNOWN_SOURCE, "past_encoder_sequence_length") if ".encoder." in name else (_PAST, "past_sequence_length")
    )
    return _Input(torch.zeros(_BATCH, shape[0], length, shape[1]), {0: "batch_size", 2: axis})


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
    return _captured(_Encoding(model.get_encoder()), inputs, ["last_hidden_state"])


class _Encoding(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [self.encoder(**tensors)[0]]


class _Step(nn.Module):
    """From new tokens and the past, to logits and the present.

    Of the encoder's states, the cache takes in only those that it lacks: all at the first step, and none after. So one
    graph without a branch serves every step. `widths` are the model's own, of its keys and values. Those that are
    given wider are padded.
    """

    def __init__(self, model: nn.Module, widths: Mapping[str, int], *, only_last_logits: bool) -> None:
        super().__init__()
        self.model: Any = model
        self._widths, self._only_last_logits = widths, only_last_logits

    def forward(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        given = {name: tensor for name, tensor in tensors.items() if not name.startswith(PAST)}
        past = {name.removeprefix(f"{PAST}."): tensor for name, tensor in tensors.items() if name not in given}
        narrowed = {name: _with_width(past[name], width) for name, width in self._widths.items()}
        present = {name: tensor for name, tensor in past.items() if is_state(name)}
        if self.model.config.is_encoder_decoder:
            parts = {part: _cache(narrowed, part) for part in ("decoder.", "encoder.")}
            logits = self._after_encoder(given, *parts.values())
        else:
            parts = {"": _cache(narrowed)}
            logits, present = self._alone(given, parts[""], present)
        for part, cache in parts.items():
            for (index, layer), (role, attribute) in itertools.product(enumerate(cache.layers), _ROLES.items()):
                if (name := f"{index}.{part}{role}") in past:
                    present[name] = _with_width(getattr(layer, attribute), past[name].shape[3])
        return [logits, *(present[name] for name in past)]

    def _alone(
        self, given: Mapping[str, Tensor], cache: Any, past_states: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the present states."""
        mask = given["attention_mask"][:, -given["input_ids"].shape[1] :]
        states = States(past_states, mask)
        if not self._widths:  # without attention, a model may take the mask for that of its new tokens
            given = {**given, "attention_mask": mask}
        with states.serving(self.model, cache), ExitStack() as stack:
            if self._only_last_logits and (head := self.model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(lambda _, args: _at_last_token(args[0], mask)))
            logits = _logits(self.model, given, cache)
        if self._only_last_logits and not isinstance(logits.shape[1], int):  # the head is no module of its own
            logits = _at_last_token(logits, mask)
        return logits, states.tensors

    def _after_encoder(self, given: Mapping[str, Tensor], of_decoder: Any, of_encoder: Any) -> Tensor:
        cache = require("transformers", "transformers").EncoderDecoderCache(of_decoder, of_encoder)
        cache.is_updated = dict.fromkeys(cache.is_updated, False)
        source, known = given["encoder_hidden_states"], of_encoder.layers[0].keys.shape[2]
        internals.require(known <= source.shape[1], "The cache is longer than the source.")
        arguments = {
            "decoder_input_ids": given["input_ids"],
            "encoder_outputs": _encoded(source),
            "attention_mask": given.get("encoder_attention_mask"),
        }
        with _passing_over(self.model, source, known):
            return _logits(self.model, arguments, cache)


def _with_width(tensor: Tensor, width: int) -> Tensor:
    if width > tensor.shape[3]:
        return nn.functional.pad(tensor, (0, width - tensor.shape[3]))
    return tensor if width == tensor.shape[3] else tensor[..., :width]


def _cache(past: Mapping[str, Tensor], part: str = "") -> Any:
    """Without the model's configuration, so that a layer with a window keeps all, as the others do.

    Any layer may be asked for the length so far. So one without attention holds the first attention's past.
    """
    cache = require("transformers", "transformers").DynamicCache()
    indices = [int(name.partition(".")[0]) for name in past if name.endswith(f".{part}key")]
    for index in range(max(indices, default=-1) + 1):
        keys, values = (past[f"{index if index in indices else indices[0]}.{part}{role}"] for role in _ROLES)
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
    axes = {f"tensors_{name}": spec.axes for name, spec in inputs.items()}
    graph = capture(module, {"tensors": {name: spec.example for name, spec in inputs.items()}}, axes, {})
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
