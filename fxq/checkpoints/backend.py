"""The base of the back ends whose runtime brings the architecture's code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fxq.capture.skeleton import Skeleton, is_transformers_model
from fxq.checkpoints.artifact import DecoderArtifact
from fxq.checkpoints.tensors import Checkpoint, stands_for_module
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.modules.replacing import MisfitError
from fxq.planning.backend import Backend
from fxq.planning.schemes import Scheme


class CheckpointBackend(Backend):
    """For language models of transformers. Its `write` takes `_skeleton`, and passes that to `_checkpoint`."""

    _holds_graph = False

    def _check_decoder(self, model: Any) -> None:
        """As `_check_model`, for a decoder, which may be on the meta device."""

    def _check_model(self, model: Any) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # of peft
        is_decoder = is_transformers_model(model) and model.can_generate() and not model.config.is_encoder_decoder
        if not (is_decoder and model.main_input_name == "input_ids"):
            raise FxqError(
                f"The target {self.name!r} takes a causal language model of transformers, and "
                f"{type(model).__name__} is none. Load one with AutoModelForCausalLM, or choose another target."
            )
        self._check_decoder(model)

    def _checkpoint(self, graph: Graph, skeleton: Skeleton | None) -> Checkpoint:
        way_out = f"Quantize the transformers model itself, with target={self.name!r}"
        if skeleton is None:
            raise FxqError(f"The target {self.name!r} needs the model that {graph.name} came from. {way_out}.")
        try:
            checkpoint = Checkpoint(graph, skeleton)
        except MisfitError as misfit:
            raise FxqError(
                f"The target {self.name!r} holds only the model's own tensors, but {misfit}. {way_out}."
            ) from misfit
        self._check_model(checkpoint.model)
        return checkpoint

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        return super()._fit(layer, scheme) if stands_for_module(layer) else "it is no nn.Linear or nn.Embedding"

    def _artifact(self, graph: Graph, path: Path, options: Mapping[str, Any] | None) -> Any:
        return DecoderArtifact(self, graph, path)
