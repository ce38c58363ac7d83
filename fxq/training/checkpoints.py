"""The plan that a training checkpoint holds, as bytes in a tensor, since that is all that some formats carry."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxq.errors import FxqError, some
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.plan import Choice, Plan
from fxq.planning.backend import Backend
from fxq.planning.insertion import insert_quantizers

PLAN_KEY = "_extra_state"  # among those of the quantizers
WEIGHTS_ALONE = "To take only its weights, load the keys outside 'quantizers.' with strict=False."

_VERSION = 1
_BYTES_FOR_A_LAYER, _SPARE_LAYERS = 512, 2
_LONGEST_TEXT = 1 << 28


@dataclass(frozen=True)
class StoredPlan:
    """In place of its back end, `plan` has the name of that.

    Attributes:
        paired: the names of the weights' quantizers that keep to the limit on pairs, which refinement may change.
        room: the tensor's length is a multiple of this, which depends on the model alone. So loaders that fill
            tensors in place, as `torch.distributed.checkpoint` does, find the shape that they expect.
    """

    plan: Plan[str | None]
    paired: Sequence[str]
    room: int

    @staticmethod
    def of(graph: Graph, paired: Sequence[str]) -> "StoredPlan":
        plan: Any = graph.plan
        room = _BYTES_FOR_A_LAYER * (len(all_layers(graph)) + _SPARE_LAYERS)
        return StoredPlan(replace(plan, backend=plan.backend.name), paired, room)

    def encode(self) -> Tensor:
        data = {**vars(self), "plan": self.plan.as_data(), "backend": self.plan.backend, "version": _VERSION}
        packed = zlib.compress(json.dumps(data).encode())
        return torch.frombuffer(bytearray(packed + bytes(-len(packed) % self.room)), dtype=torch.uint8).clone()

    @staticmethod
    def decode(tensor: Tensor) -> "StoredPlan":
        """It may have become float, as when checkpoints are averaged."""
        try:
            data = json.loads(zlib.decompressobj().decompress(bytes(map(round, tensor.tolist())), _LONGEST_TEXT))
            if data["version"] > _VERSION:
                raise FxqError("The checkpoint is from a later fxq. Upgrade fxq.")
            return StoredPlan(Plan.from_data(data["plan"], data["backend"]), data["paired"], data["room"])
        except (zlib.error, ValueError, TypeError, KeyError) as error:
            raise FxqError(f"The checkpoint's plan, 'quantizers.{PLAN_KEY}', is damaged. {WEIGHTS_ALONE}") from error

    def quantizes_like(self, other: "StoredPlan") -> bool:
        """Names do not count: how capture numbers operations depends on which axes varied among the batches."""

        def decisions(plan: Plan[Any]) -> list[object]:
            tensors = ((choice, [*choice.inputs, choice.output]) for choice in _quantized(plan).values())
            return [(choice.bias_bits, [used and (used, used.fixed) for used in row]) for choice, row in tensors]

        return decisions(self.plan) == decisions(other.plan)

    def insert_into(self, graph: Graph, backend: Backend) -> None:
        """Give a float graph its quantizers. If it was made for another back end, this one chooses the kernels."""
        ports = {name: len(op.inputs) for name, op in graph.operations.items()}
        strays = [name for name, choice in _quantized(self.plan).items() if ports.get(name) != len(choice.inputs)]
        if strays := strays or [layer.op.name for layer in all_layers(graph) if layer.op.name not in self.plan]:
            raise FxqError(
                f"The checkpoint is of another model than {graph.name}: they differ at {some(strays)}. {WEIGHTS_ALONE}"
            )
        choices = {name: self.plan.get(name, Choice((name,))) for name in ports}
        insert_quantizers(graph, Plan(backend if self.plan.backend == backend.name else None, choices))
        graph._adopt(backend._plan_for(graph))


def _quantized(plan: Plan[Any]) -> dict[str, Choice]:
    return {name: choice for name, choice in plan.items() if choice.output or any(choice.inputs)}
