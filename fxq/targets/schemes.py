"""Which formats a layer's weights and inputs take."""

import dataclasses
import re
from dataclasses import KW_ONLY, dataclass

from fxq.errors import FxqError
from fxq.numerics.formats import Format

_NARROW_WEIGHT_BLOCK = 32


@dataclass(frozen=True)
class Scheme:
    """The formats of a layer.

    Attributes:
        weights: blocks apply to linear layers and embeddings; other layers then take one scale for each channel.
        activations: per tensor, or None to quantize the weights only.
        dynamic: activations take their scale from each tensor as it comes, not from calibration.
        edge_bits: the first and last layers, and embeddings, keep at least so many bits. Overrides are taken as given.
    """

    weights: Format
    activations: Format | None = None
    _: KW_ONLY
    dynamic: bool = False
    edge_bits: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Format) or not isinstance(self.activations, Format | None):
            raise FxqError("A Scheme is made of Formats, such as Scheme(Format(4, granularity=64), Format(8)).")
        if self.activations and self.activations.granularity != "tensor":
            raise FxqError("Integer kernels take one scale for an activation. Give it granularity='tensor'.")
        if self.dynamic and self.activations != Format(8):
            raise FxqError("ONNX quantizes dynamically only to uint8. Use activations=Format(8).")
        Format(self.edge_bits)


def scheme_from(choice: str | Scheme) -> Scheme:
    if isinstance(choice, Scheme):
        return choice
    found = re.fullmatch(r"w(\d{1,2})(?:a(\d{1,2})(-dynamic)?)?", choice) if isinstance(choice, str) else None
    if not found or not all(2 <= int(bits) <= 16 for bits in found.groups()[:2] if bits):
        raise FxqError(
            f"Unknown scheme {choice!r}. Valid: w<bits>a<bits> with 2 to 16 bits, such as w8a8 or w4a8; w<bits> for "
            "weights only, such as w8 or w4; w8a8-dynamic; or an fxq.Scheme."
        )
    bits = int(found[1])
    if not found[2] and bits < 8:
        return Scheme(Format(bits, granularity=_NARROW_WEIGHT_BLOCK))
    weights = Format(bits, symmetric=True, granularity="channel")
    return Scheme(weights, Format(int(found[2])) if found[2] else None, dynamic=bool(found[3]))


def at_edge(scheme: Scheme) -> Scheme:
    """The scheme of a first or last layer."""
    weights, activations, bits = scheme.weights, scheme.activations, scheme.edge_bits
    if weights.bits < bits:
        weights = Format(bits, symmetric=True, granularity="channel")
    if activations and activations.bits < bits:
        activations = dataclasses.replace(activations, bits=bits)
    return dataclasses.replace(scheme, weights=weights, activations=activations)
