"""Handing XNNPACK all that it computes rightly."""

import torch
from torch import fx
from torch.export import ExportedProgram

from fxq.backends.executorch.session import library

# The runtime has kernels for these, which are faster than the indexing that they would become.
_KEPT_WHOLE = [torch.ops.aten.upsample_nearest2d.vec, torch.ops.aten.upsample_bilinear2d.vec]


def partitioned(program: ExportedProgram) -> ExportedProgram:
    exir, configs = library("exir"), library("backends.xnnpack.partition.config")

    class Resizing(configs.UpsampleBilinear2dConfig):  # type: ignore[misc,name-defined]
        """XNNPACK takes the factor from the two sizes."""

        def check_constraints(self, node: fx.Node, ep: ExportedProgram) -> bool:
            return super().check_constraints(node, ep) and _sizes_tell_factors(node)

    faulty = (configs.UpsampleBilinear2dConfig, configs.MaxDimConfig)  # the second takes more than it can write
    sound = [config for config in configs.ALL_PARTITIONER_CONFIGS if config not in faulty]
    partitioner = library("backends.xnnpack.partition.xnnpack_partitioner").XnnpackPartitioner([*sound, Resizing])
    passes = library("backends.xnnpack.utils.configs").get_transform_passes()
    config = exir.EdgeCompileConfig(_check_ir_validity=False, preserve_ops=list(_KEPT_WHOLE))
    return exir.to_edge_transform_and_lower(program, passes, [partitioner], compile_config=config).exported_program()


def _sizes_tell_factors(resizing: fx.Node) -> bool:
    _, _, aligns_corners, factors = resizing.args
    if aligns_corners or not isinstance(factors, list | tuple):
        return True
    sizes = resizing.all_input_nodes[0].meta["val"].shape[2:]
    return all(size * factor % 1 == 0 for size, factor in zip(sizes, factors, strict=True))
