"""Which formats a layer's weights and inputs take."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fxq.errors import FxqError
from fxq.numerics.elements import E4M3, E5M2
from fxq.numerics.formats import MXFP4, NVFP4, Format

WEIGHTS, ACTIVATIONS, BLOCKED_WEIGHTS = Format(symmetric=True, granularity="channel"), Format(), Format(granularity=32)
_FLOAT8 = {"fp8": E4M3, "fp8-e5m2": E5M2}
_FLOAT4 = {"nvfp4": NVFP4, "mxfp4": MXFP4}


@dataclass(frozen=True)
class Scheme:
    """The formats of a layer.

    Attributes:
        weights: blocks apply to linear layers and embeddings; other layers then take one scale for each channel.
        activations: None to quantize the weights only.
        dynamic: activations take their scales from each tensor as it comes, not from calibration. Those of tokens and
            blocks always do, but a format's `tensor_scale` is calibrated, so its scheme is not dynamic.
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
        if self.weights.granularity in ("token", "pixel", "sample"):
            raise FxqError(f"A weight has no {self.weights.granularity}s. Give it granularity='channel'.")
        if self.activations:
            self._check_activations(self.activations)
        elif self.dynamic:
            raise FxqError("A dynamic Scheme needs activations, such as activations=Format(8).")
        Format(self.edge_bits)

    def _check_activations(self, format: Format) -> None:
        if format.tensor_scale:
            if self.dynamic:
                raise FxqError("An activation's tensor_scale is calibrated. Drop dynamic=True.")
        elif format.granularity == "channel" or (format.granularity != "tensor" and not self.dynamic):
            raise FxqError(
                "Integer kernels take one scale for an activation. Give it granularity='tensor' or, with "
                "dynamic=True, 'token', 'pixel', 'sample' or a block size."
            )


def named_scheme(
    name: str, weights: Format = WEIGHTS, activations: Format = ACTIVATIONS, blocked_weights: Format = BLOCKED_WEIGHTS
) -> Scheme:
    """The given formats, at the widths that `name` stands for."""
    if isinstance(name, str) and name in _FLOAT8:
        float8: dict[str, Any] = {"bits": 8, "symmetric": True, "exponent_bits": _FLOAT8[name].exponent_bits}
        return Scheme(dataclasses.replace(weights, **float8), dataclasses.replace(activations, **float8))
    if isinstance(name, str) and (float4 := _FLOAT4.get(name)):
        return Scheme(float4, float4, dynamic=not float4.tensor_scale)
    found = re.fullmatch(r"w(\d{1,2})(?:a(\d{1,2})(-dynamic)?)?", name) if isinstance(name, str) else None
    if not found or not all(2 <= int(bits) <= 16 for bits in found.groups()[:2] if bits):
        raise FxqError(
            f"Unknown scheme {name!r}. Valid: w<bits>a<bits> with 2 to 16 bits, such as w8a8 or w4a8; w<bits> for "
            "weights only, such as w8 or w4; w8a8-dynamic; fp8; fp8-e5m2; nvfp4; mxfp4; or an fxq.Scheme."
        )
    bits = int(found[1])
    if not found[2]:
        return Scheme(dataclasses.replace(blocked_weights if bits < 8 else weights, bits=bits))
    activations = dataclasses.replace(activations, bits=int(found[2]))
    return Scheme(dataclasses.replace(weights, bits=bits), activations, dynamic=bool(found[3]))


def name_of(scheme: Scheme) -> str:
    if names := [name for name, format in _FLOAT4.items() if format == scheme.weights]:
        return names[0]
    elements = [format.element for format in (scheme.weights, scheme.activations) if format]
    if names := [name for element in elements for name in _FLOAT8 if _FLOAT8[name] is element]:
        return names[0]
    activations = f"a{scheme.activations.bits}" if scheme.activations else ""
    return f"w{scheme.weights.bits}{activations}{'-dynamic' * scheme.dynamic}"


def widths(scheme: Scheme) -> list[int]:
    return [format.bits for format in (scheme.weights, scheme.activations) if format]


def nearest_name(name: str, names: Collection[str]) -> str | None:
    """First by whether both quantize activations, then by bits, where too few weigh more than too many."""

    floats = {*_FLOAT8, *_FLOAT4}

    def distance(other: str) -> tuple[int, int]:
        first, second = (widths(named_scheme(each)) for each in (other, name))
        gaps = (a - b if a >= b else 3 * (b - a) for a, b in zip(first, second, strict=False))
        return abs(len(first) - len(second)), 2 * sum(gaps) + ((other in floats) != (name in floats))

    return min(names, key=distance, default=None)
