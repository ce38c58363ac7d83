"""Holding a BatchNorm's statistics still, whoever calls `train()`, resets them, or swaps the module for another."""

import functools

from torch import nn

from fxq._support.internals import NormWithStatistics
from fxq.modules.intercepting import hand_over

NORM_MODES = ("frozen", "updated")

_WOULD_TRAIN = "_fxq_would_train"


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if _has_statistics(module)}


def is_frozen(norm: nn.Module) -> bool:
    return _WOULD_TRAIN in vars(norm)


def set_frozen(norm: nn.Module, frozen: bool) -> None:
    """Once it is let go, it is in the mode that it was last asked for."""
    if frozen and not is_frozen(norm):
        vars(norm).update(train=functools.partial(_train, norm), reset_running_stats=_keep_statistics)
        norm.train(norm.training)
    elif is_frozen(norm) and not frozen:
        del vars(norm)["train"], vars(norm)["reset_running_stats"]
        norm.training = vars(norm).pop(_WOULD_TRAIN)


def follow_swaps(model: nn.Module) -> None:
    """From now on, a module that takes a norm's place, as in `convert_sync_batchnorm`, inherits what fxq gave it."""
    for parent in model.modules():
        if any(isinstance(child, NormWithStatistics) for child in parent.children()):
            vars(parent)["add_module"] = functools.partial(_add_module, parent)


def release(module: nn.Module) -> None:
    """Undo `set_frozen` and `follow_swaps`."""
    set_frozen(module, False)
    vars(module).pop("add_module", None)


def _has_statistics(module: object) -> bool:
    return isinstance(module, NormWithStatistics) and module.track_running_stats


def _train(norm: nn.Module, mode: bool = True) -> nn.Module:
    type(norm).train(norm, mode)
    vars(norm).update({_WOULD_TRAIN: norm.training, "training": False})
    return norm


def _keep_statistics() -> None:
    """`update_bn` resets them for the next batches to refill, which a frozen norm would never do."""


def _add_module(parent: nn.Module, name: str, module: nn.Module) -> None:
    if isinstance(old := getattr(parent, name, None), NormWithStatistics) and module is not old:
        hand_over(old, module)
        if is_frozen(old) and _has_statistics(module):
            module.training = vars(old)[_WOULD_TRAIN]
            set_frozen(module, True)
    type(parent).add_module(parent, name, module)
