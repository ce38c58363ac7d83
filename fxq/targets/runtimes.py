"""What each runtime computes on integers."""

from dataclasses import dataclass

from fxq.errors import check_choice
from fxq.ir.layers import Kind, Layer
from fxq.numerics.formats import Format


@dataclass(frozen=True)
class Target:
    """A runtime's kernels.

    Attributes:
        kernel_bits: the widest format that its integer kernels take.
        integer_layers: the kinds of layer that have such a kernel.
        requantizing_layers: those whose kernel writes only quantized output, and takes one zero point for the weight.
        integer_operators: operators without weights that run on integers, between quantizers of their own.
        weight_only_blocks: the block sizes at which a linear layer with float input runs on packed weights.
        weight_only_bits: the widths, as stored, at which it does.
        saturates_pairs: whether it may run on the kernels that `fxq.numerics.pairs` describes.
    """

    name: str
    kernel_bits: int
    integer_layers: frozenset[Kind]
    requantizing_layers: frozenset[Kind]
    integer_operators: frozenset[str]
    weight_only_blocks: tuple[int, ...]
    weight_only_bits: tuple[int, ...]
    saturates_pairs: bool

    def has_kernel(self, kind: Kind, weights: Format, activations: Format) -> bool:
        has_one_zero_point = weights.symmetric or weights.granularity == "tensor"
        return (
            kind in self.integer_layers
            and max(weights.bits, activations.bits) <= self.kernel_bits
            and weights.block is None
            and (has_one_zero_point or kind not in self.requantizing_layers)
        )

    def may_saturate(self, layer: Layer, weights: Format, activations: Format) -> bool:
        return (
            self.saturates_pairs
            and self.has_kernel(layer.kind, weights, activations)
            and (weights.bits, weights.symmetric, activations.bits) == (8, True, 8)
            and not layer.is_depthwise  # those kernels widen to 16 bits first
        )

    def weight_only_input(self, kind: Kind, weights: Format) -> Format | None:
        """The format to which the kernel for packed weights rounds its float input, or None if there is no kernel."""
        block = weights.block or 32
        if kind == "linear" and weights.bits <= max(self.weight_only_bits) and block in self.weight_only_blocks:
            return Format(8, symmetric=True, granularity=block)
        return None


ONNXRUNTIME = Target(
    name="onnxruntime",
    kernel_bits=8,
    integer_layers=frozenset({"conv", "linear"}),
    requantizing_layers=frozenset({"conv"}),
    integer_operators=frozenset({"add", "mul", "cat", "avg_pool2d", "adaptive_avg_pool2d", "sigmoid", "leaky_relu"}),
    weight_only_blocks=(16, 32, 64, 128, 256),
    weight_only_bits=(4, 8),
    saturates_pairs=True,
)
TARGETS = {target.name: target for target in (ONNXRUNTIME,)}


def target_from(name: str) -> Target:
    check_choice("target", name, TARGETS)
    return TARGETS[name]
