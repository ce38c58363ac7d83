"""Where a graph holds each of the user's weights, and how to get it back from there as they had it.

Folding and the passes rescale, turn and repeat a weight's channels, and count on the neighbouring layers to undo that.
The model's own methods may stop between any two layers.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._support.memory import in_rows, slices_at_once
from fxq.ir import storage
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, inserted_before, is_weight, unquantized
from fxq.ir.views import Variable
from fxq.modules.tying import named_tensors
from fxq.passes.folding import shifting_writers
from fxq.passes.rotation import random_rotation

_FITTING_STEPS, _FITTED_ROWS = 8, 256
_NEGLIGIBLE = 1e-12
_TOLERANCE = 1e-3  # far below the rounding of 8 bits


@dataclass(frozen=True)
class Piece:
    """Some rows of a user's weight, as a variable of the graph holds them.

    Attributes:
        magnitude: the sum of the variable's, by which a later edit of it shows.
        shape: that of the piece. The variable may have more rows and columns, which are copies.
        turned_axis: the one that a rotation has mixed, if any.
        sources: for each of the variable's columns, the one that it has a share of.
        row_factors, column_factors: these give the user's values. Each group of rows has a row of the latter.
        centre: what the graph takes from the layer's input, and the model's code leaves in it.
    """

    variable: str
    magnitude: float
    shape: tuple[int, ...]
    turned_axis: int | None = None
    sources: Tensor | None = None
    row_factors: Tensor | None = None
    column_factors: Tensor | None = None
    centre: Tensor | None = None

    def is_in(self, graph: Graph) -> bool:
        variable = graph.variables.get(self.variable)
        return variable is not None and math.isclose(_magnitude(variable), self.magnitude, rel_tol=1e-5)


@dataclass(frozen=True)
class Whereabouts:
    """`pieces` are the rows of a weight, in order or, if it `is_transposed`, its columns."""

    pieces: Sequence[Piece]
    is_transposed: bool


def find_weights(model: nn.Module, graph: Graph) -> dict[str, Whereabouts]:
    """By all their paths. Those that the graph lacks, or holds in no known form, are left out."""
    tensors, variables = named_tensors(model), _variables_by_name(graph)
    names = {path: storage.free_path(nn.Module(), path) for path in tensors}
    originals, paths = {names[path]: tensors[path] for path in tensors}, defaultdict[Tensor, list[str]](list)
    for path, tensor in tensors.items():
        paths[tensor].append(path)
    weights = dict[str, Whereabouts]()
    for tensor, its_paths in paths.items():
        candidates = dict(item for path in its_paths for item in variables[names[path]].items())
        if tensor.dim() > 1 and tensor.is_floating_point() and (found := _whereabouts(tensor, candidates, originals)):
            weights |= dict.fromkeys(its_paths, found)
    return weights


def _variables_by_name(graph: Graph) -> dict[str, dict[Variable, Layer | None]]:
    """Under each name that a weight may have had in the model. Folding numbers what it rearranges."""
    layers = {layer.weight: layer for layer in reversed(all_layers(graph))}
    found = defaultdict[str, dict[Variable, Layer | None]](dict)
    read = (variable for op in graph.operations.values() for variable in op.inputs)
    for variable in dict.fromkeys(read):
        is_stored = variable.is_parameter and is_weight(variable)
        if not (is_stored and (variable in layers or isinstance(variable.value, nn.Parameter))):
            continue  # the model's code may write to a buffer
        layer, name = layers.get(variable), variable.name
        names = {name, name.rpartition("_")[0], re.sub(r"(_\d+)+$", "", name)}
        for name in names | ({storage.free_path(nn.Module(), f"{layer.name}.weight")} if layer else set()):
            found[name][variable] = layer
    return found


def _whereabouts(
    weight: Tensor, candidates: Mapping[Variable, Layer | None], originals: Mapping[str, Tensor]
) -> Whereabouts | None:
    """One variable may hold all of it, or several a part each, as for attention's three projections."""
    together = [list(candidates)] if len(candidates) > 1 else []
    for variables in [*([variable] for variable in candidates), *together]:
        for is_transposed in (False, True)[: 1 + (weight.dim() == 2)]:
            rows, sizes = weight.T if is_transposed else weight, [variable.shape[0] for variable in variables]
            if len(variables) == 1 or sum(sizes) == len(rows):
                parts = zip(rows.split(sizes) if len(variables) > 1 else [rows], variables, strict=True)
                pieces = [
                    next(_pieces(part, variable, candidates[variable], originals), None) for part, variable in parts
                ]
                if all(pieces):
                    return Whereabouts(pieces, is_transposed)  # type: ignore[arg-type]
    return None


def _pieces(
    wanted: Tensor, variable: Variable, layer: Layer | None, originals: Mapping[str, Tensor]
) -> Iterator[Piece]:
    held = variable.value.detach()
    wanted = wanted.detach().to(held.device, torch.float32)
    wanted = wanted.reshape(held.shape) if wanted.numel() == held.numel() and len(wanted) == len(held) else wanted
    if wanted.dim() != held.dim() or any(size > room for size, room in zip(wanted.shape, held.shape, strict=True)):
        return
    piece = Piece(variable.name, _magnitude(variable), tuple(wanted.shape))
    transform = layer and layer.op._choice.transform
    if layer and wanted.dim() == 2:
        piece = replace(piece, centre=_centre(layer, originals))
    if wanted.dim() == 2 and held.shape[1] > (width := wanted.shape[1]):
        directions = F.normalize(held, dim=0)
        copied = (directions[:, width:].T @ directions[:, :width]).argmax(1)
        sources = torch.cat([torch.arange(width, device=held.device), copied])
        wanted, piece = (wanted / sources.bincount())[:, sources], replace(piece, sources=sources.cpu())
    for axis in (1, 0) if transform and "rotation" in transform.kinds else (None,):
        unturned = held if axis is None else turned_back(held, rotation_matrix(held.shape[axis], held.device), axis)
        if (cut := unturned[: len(wanted)]).equal(wanted):
            yield replace(piece, turned_axis=axis)
        elif cut.shape == wanted.shape and (factors := _factors(cut, wanted, layer.groups if layer else 1)):
            yield replace(piece, turned_axis=axis, row_factors=factors[0], column_factors=factors[1])


def _magnitude(variable: Variable) -> float:
    values = variable.value.detach()
    return float(torch.stack([values[rows].abs().sum() for rows in in_rows(values)]).sum())


def _centre(layer: Layer, originals: Mapping[str, Tensor]) -> Tensor | None:
    """In the units of the layer's input. It is an operation of its own, or has gone into the bias of a norm."""
    transform, steps = layer.op._choice.transform, inserted_before(layer.input)
    if "sub" in steps:
        return (steps["sub"]["other"].value * (steps["mul"]["other"].value if "mul" in steps else 1)).cpu()
    writers = shifting_writers(unquantized(layer.input)) if transform and "shift" in transform.kinds else []
    vectors = [unquantized(op[name]) for op in writers if op.type == "layer_norm" for name in ("weight", "bias")]
    if len(vectors) != 2 or any(vector.name not in originals for vector in vectors):
        return None
    (gain, first_gain), (bias, first_bias) = ((one.value, originals[one.name].to(one.value)) for one in vectors)
    return (first_bias * _quotient(gain, first_gain) - bias).cpu()


def rotation_matrix(width: int, device: torch.device) -> Tensor:
    return random_rotation(width, device)(torch.eye(width, device=device))


def turned_back(weight: Tensor, rotation: Tensor, axis: int | None) -> Tensor:
    return weight @ rotation.T if axis else rotation @ weight


def _factors(held: Tensor, wanted: Tensor, groups: int) -> tuple[Tensor, Tensor] | None:
    """For the rows and the columns of `held`, by alternating least squares. None if no factors make it `wanted`."""
    held, wanted = (one.reshape(groups, len(one) // groups, one.shape[1], -1) for one in (held, wanted))
    size = slices_at_once(held, 1)
    step = math.ceil(held.shape[1] / _FITTED_ROWS)  # of a large weight, some rows tell the columns' factors
    ratios, is_known = _ratios(held[:, ::step], wanted[:, ::step])
    columns = torch.ones_like(ratios[:, :1])
    for _ in range(_FITTING_STEPS):
        rows = _row_ratios(ratios, is_known, columns)
        columns = _quotient(rows.mT @ ratios, rows.mT.square() @ is_known)
    of_rows, of_columns, errors = [], _quotient(torch.ones_like(columns), columns), []
    for part, original in zip(held.split(size, 1), wanted.split(size, 1), strict=True):
        found = (part * of_columns[..., None]).flatten(2)
        rows = _quotient(torch.linalg.vecdot(found, original.flatten(2)), torch.linalg.vecdot(found, found))[..., None]
        of_rows.append(rows * (found.abs().amax(2, keepdim=True) > _NEGLIGIBLE))
        error = found.mul_(of_rows[-1]).view_as(part).sub_(original)
        if not (of_rows[-1].all() and of_columns.all()):  # a norm's gain of zero has erased these, and also hides that
            error.masked_fill_((of_rows[-1] * of_columns == 0)[..., None] & (part.abs() <= _NEGLIGIBLE), 0)
        errors.append(error.norm())
    rows = torch.cat(of_rows, 1)
    fits = rows.any() and of_columns.any() and torch.stack(errors).norm() <= _TOLERANCE * wanted.norm()
    return (rows.flatten().cpu(), of_columns.squeeze(1).cpu()) if fits else None


def _ratios(held: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """And where they are known. All count alike, so that one step fits a weight without zeros."""
    squares = wanted.square().sum(3)
    is_known = (squares > _NEGLIGIBLE**2).float()
    return _quotient((held * wanted).sum(3), squares).mul_(is_known), is_known


def _row_ratios(ratios: Tensor, is_known: Tensor, columns: Tensor) -> Tensor:
    rows = _quotient(ratios @ columns.mT, is_known @ columns.mT.square())
    return rows * (rows.abs() > _NEGLIGIBLE)


def _quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    return (dividend / divisor).nan_to_num(0.0, 0.0, 0.0)
