"""What a runtime with static shapes computes once, as it loads a file: positions, causal masks, rotary angles."""

from fxq.ir.graph import Graph
from fxq.ir.views import Operation

SIZE_ONLY = "it depends only on sizes, and is computed as the file loads"
_READ_ONLY_SIZES = frozenset({
    "full_like", "new_full", "new_ones", "new_zeros", "ones_like", "sym_numel", "sym_size", "zeros_like",
})  # fmt: skip


def size_only_operations(graph: Graph) -> set[Operation]:
    """The operations that read the values of no input. Quantizers are not among them, nor is what follows one."""
    return graph._derived(size_only_operations, _found)


def _found(graph: Graph) -> set[Operation]:
    known = set[Operation]()
    for op in graph.operations.values():
        has_known_inputs = all(value.is_constant or value.producer in known for value in op.inputs)
        if op.type in _READ_ONLY_SIZES or (has_known_inputs and not op.quantizer):
            known.add(op)
    return known
