"""The error that each layer causes by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxq.calibration.feeds import Feed
from fxq.calibration.fidelity import decibels, powers, thinned
from fxq.calibration.running import Runner, Watcher, release_weights
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers


def layer_sqnrs(graph: Graph, feeds: Sequence[Feed]) -> list[tuple[str, float]]:
    """For each quantized layer, worst first, the SQNR of its output when only its own inputs are quantized."""
    layers = {layer.op: layer for layer in all_layers(graph) if layer.weight_quantizer}.values()
    totals = {layer: torch.zeros(2, dtype=torch.float64, device=graph.device) for layer in layers}

    def watcher(layer: Layer) -> Watcher:
        quantizers = {variable._node: variable.quantizer for variable in layer.op.inputs}

        def argument(node: fx.Node) -> Any:
            return quantizer(run.env[node]) if (quantizer := quantizers.get(node)) else run.env[node]

        def watch(reference: Tensor | tuple[Tensor, ...], feed: Feed) -> None:
            args, kwargs = fx.map_arg((layer.op._node.args, layer.op._node.kwargs), argument)
            actual = layer.op._node.target(*args, **kwargs)  # type: ignore[operator]
            pair = (reference, actual) if isinstance(reference, Tensor) else (reference[0], actual[0])
            totals[layer] += powers(*(thinned(values, feed) for values in pair))

        return watch

    run = Runner(graph, {layer.op: watcher(layer) for layer in layers})
    for feed in feeds:
        run(feed)
    release_weights(graph)
    found = [(layer.name, decibels(float(total[1] / total[0]))) for layer, total in totals.items() if total[0]]
    return sorted(found, key=lambda pair: pair[1])
