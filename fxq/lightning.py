"""Quantization-aware training under Lightning. This module needs the `lightning` extra."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from fxq._support.files import PathLike, names_folder, writable, writable_folder
from fxq.api.exporting import output_files
from fxq.api.pipeline import prepare_qat
from fxq.api.trainable import TrainableModel
from fxq.errors import FxqError, suggest
from fxq.training.norms import is_frozen, norms_of

__all__ = ["QuantizationAwareTraining"]


class QuantizationAwareTraining(Callback):  # type: ignore[misc]
    """Replaces a LightningModule's network by `prepare_qat` of it, before optimizers are made and checkpoints loaded.

    Args:
        module: the attribute that holds the network, such as "model".
        batches: calibration batches for that network.
        export: the file or folder to write when fitting ends.
        options: those of `prepare_qat`.
    """

    def __init__(self, module: str, batches: Iterable[Any], *, export: PathLike | None = None, **options: Any) -> None:
        self._module, self._batches, self._options = module, batches, options
        self._export = export
        if export:
            (writable_folder if names_folder(export) else writable)(export)
        self._frozen_statistics: dict[nn.Module, dict[str, Tensor]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        known = [path for path, _ in pl_module.named_modules() if path]
        if self._module not in known:
            raise FxqError(f"{type(pl_module).__name__} has no module {self._module!r}. {suggest(self._module, known)}")
        if not isinstance(network := pl_module.get_submodule(self._module), TrainableModel):
            options = {"device": trainer.strategy.root_device, **self._options}
            pl_module.set_submodule(self._module, prepare_qat(network, self._batches, **options))
        if self._export:  # before the training is spent
            output_files(pl_module.get_submodule(self._module)._backend, self._export, {})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        norms = filter(is_frozen, norms_of(pl_module.get_submodule(self._module)).values())
        self._frozen_statistics = {norm: dict(norm.named_buffers(recurse=False)) for norm in norms}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """`StochasticWeightAveraging` blanks all statistics before its last epoch, and frozen ones would stay blank."""
        while self._frozen_statistics:
            norm, buffers = self._frozen_statistics.popitem()
            for name, buffer in buffers.items() if is_frozen(norm) else ():
                setattr(norm, name, buffer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._frozen_statistics = {}
        if self._export:
            deployed = pl_module.get_submodule(self._module)._deployed()  # gathering sharded weights takes every rank
            if trainer.is_global_zero:
                deployed.export(self._export)
