import lightning
import torch
from torch.utils.data import DataLoader

import fxq
from fxq.lightning import QuantizationAwareTraining
from tests.support import mlp, run, sqnr, uneven

X = torch.linspace(-2, 2, 384).view(64, 6).sin()


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp(6, 16, 6)

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.network(batch), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def fit(task, epochs, path, checkpoint=None, others=()):
    callback = QuantizationAwareTraining("network", X.split(16), export=path)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback, *others], accelerator="cpu", **quiet)
    trainer.fit(task, DataLoader(X, 16), ckpt_path=checkpoint)
    return trainer


def test_the_callback_trains_resumes_and_exports(path):
    fit(Task(), 15, path).save_checkpoint(checkpoint := path.with_suffix(".ckpt"))
    fit(task := Task(), 16, path, checkpoint)

    assert isinstance(task.network, fxq.TrainableModel)
    assert sqnr(task.network.eval()(X), run(path, X)) > 50 and sqnr(X, run(path, X)) > 10


def test_weight_averaging_leaves_frozen_statistics(path):
    (task := Task()).network.insert(1, norm := uneven(torch.nn.BatchNorm1d(16)))
    fit(task, 2, path, others=[lightning.pytorch.callbacks.StochasticWeightAveraging(1e-2, 1)])
    assert task.network.model[1].running_var.equal(norm.running_var)
