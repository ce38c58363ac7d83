"""What can be known of the GPU's path without one."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fxq
from fxq.calibration.calibrator import Calibrator
from fxq.execution.batches import Batch
from fxq.ir import storage
from tests.support import SmallResNet, images, mlp, noise, small_bert, tokens

CASES = {
    "network": lambda count: (SmallResNet(), images(count)),
    "transformer": lambda count: (small_bert(), [tokens(9) for _ in range(count)]),
}


class HostReads(TorchDispatchMode):
    """Counts the operators after which the host would have to wait for a device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator._opname in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
        return operator(*args, **kwargs or {})


def placed(model, batch):
    fxq.normalize(graph := fxq.trace(model, batch))
    fxq.stages.place(graph)
    return graph


@pytest.mark.parametrize("ranges", ["minmax", "mse"])
@pytest.mark.parametrize("case", CASES)
def test_calibration_reads_nothing_back_for_a_batch(case, ranges):
    model, batches = CASES[case](6)
    counts = []
    for count in (2, 6):
        graph = placed(model, batches[0])
        with HostReads() as reads:
            fxq.stages.calibrate(graph, batches[:count], ranges=ranges)
        counts.append(reads.count)
    assert counts[0] == counts[1]


def test_a_training_step_reads_nothing_back():
    trainable = fxq.prepare_qat(SmallResNet(), batches := images(), scales="averaged")
    with HostReads() as reads:
        trainable(batches[0]).sum().backward()
        assert reads.count == 0
        bool(batches[0].sum())
    assert reads.count > 0


@pytest.mark.parametrize("case", CASES)
def test_simulation_and_statistics_leave_nothing_on_the_cpu(case):
    """Fake CUDA tensors refuse to meet those of another device."""
    model, batches = CASES[case](2)
    graph, cuda = fxq.quantize(model, batches, effort="fast").graph, torch.device("cuda:0")

    def moved(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=cuda)

    stored = graph.module.state_dict()
    with FakeTensorMode(), torch.no_grad():
        for name, tensor in stored.items():
            owner, _, leaf = name.rpartition(".")
            module = graph.module.get_submodule(owner)
            (module._parameters if leaf in module._parameters else module._buffers)[leaf] = moved(tensor)
        storage.retarget(graph.module, cuda)
        inputs = [moved(tensor) for tensor in torch.utils._pytree.tree_leaves(batches[0])]
        assert {output.device for output in graph._compiled()(*inputs)} == {cuda}
        assert Calibrator(graph, "mse").observe(Batch.of(graph, inputs)).device == cuda


def test_running_out_of_memory_gives_advice():
    def batches():
        yield from noise(8, 4)
        raise torch.OutOfMemoryError

    with pytest.raises(fxq.FxqError, match="smaller batches"):
        fxq.quantize(mlp(4, 4), batches())
