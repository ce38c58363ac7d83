"""The bytes of a converted model's file, which describes its graph in JSON."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxq.capture.skeleton import held_by, is_transformers_model
from fxq.errors import FxqError
from fxq.ir import codec
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.planning.sizes import Sizes

_NOTES_BYTES = 2048  # passes add to the notes after the size is spent
_LISTINGS = 3  # a tensor is listed with its type, and gives at most two of the file's own


class ConvertedSizes(Sizes):
    def structure(self, graph: Graph) -> float:
        try:
            description, tensors = codec.encode(graph)
        except FxqError:  # it has no file, yet its summary has a size
            return super().structure(graph)
        notes = _nested_bytes(description.pop("notes"))
        return max(notes, _NOTES_BYTES) + _nested_bytes(description) + _listed_bytes(tensors)


def skeleton_bytes(model: Any, graph: Graph) -> float:
    """A transformers model also keeps its configuration, and the tensors that its graph lacks."""
    if not is_transformers_model(model):
        return 0
    in_layers = {layer.op.module for layer in all_layers(graph)}  # the graph may hold their weights by other names
    lacking = {
        path: tensor
        for path, tensor in itertools.chain(model.named_parameters(), model.named_buffers())
        if held_by(graph, path) is None and path.rpartition(".")[0] not in in_layers
    }
    configs = filter(None, (model.config, getattr(model, "generation_config", None)))
    settings = [model.name_or_path, *(json.loads(config.to_json_string(use_diff=False)) for config in configs)]
    return _nested_bytes(settings) + _listed_bytes(lacking) + sum(tensor.nbytes for tensor in lacking.values())


def _listed_bytes(tensors: Mapping[str, Tensor]) -> int:
    return _LISTINGS * _nested_bytes({name: (tensor.shape, str(tensor.dtype)) for name, tensor in tensors.items()})


def _nested_bytes(data: Any) -> int:
    """As text within the document, which is text within the file's header."""
    return len(json.dumps(json.dumps(json.dumps(data))))
