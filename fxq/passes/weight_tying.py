"""Letting a table use the codes of the layer that it was tied to, after smoothing has parted the two."""

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.passes.protocol import Pass, Progress, Samples
from fxq.passes.transforms import insert


def parted(graph: Graph) -> dict[Layer, Layer]:
    """For each table, the layer whose weight is the same but for a factor on each column."""
    layers = {layer.op.name: layer for layer in all_layers(graph) if layer.weight_quantizer}
    return {
        table: layer
        for table in layers.values()
        if (layer := layers.get(table.op._origin.get("parted_from", "")))
        and table.weight.shape == layer.weight.shape
        and table.weight_quantizer.format == layer.weight_quantizer.format  # type: ignore[union-attr]
    }


class WeightTying(Pass):
    name = "weight-tying"
    _least_gain = -2.0  # storing the weight once is worth so much

    def applies(self, progress: Progress) -> bool:
        return bool(parted(progress.graph))

    def apply(self, graph: Graph, samples: Samples) -> bool:
        pairs = [(table, layer, table.weight) for table, layer in parted(graph).items()]
        for table, layer, old in pairs:
            new, of_table, of_layer = layer.weight.value, table.weight_quantizer, layer.weight_quantizer
            assert of_table is not None and of_layer is not None
            factors = (old.value.norm(1, dim=0) / new.norm(1, dim=0)).nan_to_num(1.0)
            table.op["weight"].producer.set_input(0, layer.weight)
            of_table.paired, of_table.scale, of_table.zero_point = (
                of_layer.paired,
                of_layer.scale.clone(),
                of_layer.zero_point.clone(),
            )
            of_table.code_offsets = of_layer.code_offsets
            insert("scale", factors, "after", table.op, table)
            del table.op._origin["parted_from"]
        graph._erase_unused(old for *_, old in pairs)
        return bool(pairs)
