"""Holding a BatchNorm's statistics still, whoever calls `train()`."""

import types

from torch import nn

from fxq._support.internals import NormWithStatistics

NORM_MODES = ("frozen", "updated")


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    return {
        path: own
        for path, own in model.named_modules()
        if isinstance(own, NormWithStatistics) and own.track_running_stats
    }


def is_frozen(norm: nn.Module) -> bool:
    return "train" in vars(norm)


def set_frozen(norm: nn.Module, frozen: bool) -> None:
    """Once it is let go, it is in the mode that it was last asked for."""
    if frozen and not is_frozen(norm):
        vars(norm)["train"] = types.MethodType(_train, norm)
        norm.train(norm.training)
    elif is_frozen(norm) and not frozen:
        del vars(norm)["train"]
        norm.training = vars(norm).pop("_fxq_would_train")


def _train(norm: nn.Module, mode: bool = True) -> nn.Module:
    type(norm).train(norm, mode)
    vars(norm).update(_fxq_would_train=norm.training, training=False)
    return norm
