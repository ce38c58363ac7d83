"""Running files in ncnn."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq._support.extras import require
from fxq.backends.ncnn.network import Network
from fxq.execution.artifacts import Session

_PRODUCTS = ("Convolution", "Deconvolution", "Gemm", "InnerProduct", "MatMul", "MultiHeadAttention")


class NcnnSession(Session):
    """Of the files beside an ONNX graph. It takes a batch one sample at a time."""

    title, keeps_shapes = "ncnn", False
    exact_db = 30.0  # it may compute in 16 bits

    def __init__(self, path: Path) -> None:
        self._ncnn, files = require("ncnn", "ncnn"), (path.with_suffix(".param"), path.with_suffix(".bin"))
        self._lines, self._net = Network.read(*files).lines, self._ncnn.Net()
        self._net.opt.num_threads = torch.get_num_threads()
        if self._net.load_param(str(files[0])) or self._net.load_model(str(files[1])):
            raise ValueError("it lacks a layer or one of its settings, and has printed which")
        blobs = {name for line in self._lines for name in line.blobs}
        self._outputs = sorted((name for name in blobs if name.startswith("out")), key=lambda name: int(name[3:]))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        samples = map(self._run, zip(*(tensor.cpu().split(1) for tensor in inputs), strict=True))
        return [torch.cat(outputs) for outputs in zip(*samples, strict=True)]

    def kernels(self) -> tuple[Counter[str], Counter[str]]:
        products = [line for line in self._lines if line.type.startswith(_PRODUCTS)]
        integer = Counter(line.type for line in products if line.is_int8)
        return integer, Counter(line.type for line in products) - integer

    def _run(self, sample: Sequence[Tensor]) -> list[Tensor]:
        with self._net.create_extractor() as extractor:
            for index, tensor in enumerate(sample):
                array = (tensor.float() if tensor.is_floating_point() else tensor.int()).contiguous().numpy()
                extractor.input(f"in{index}", self._ncnn.Mat(array, batch_index=0).clone())
            return [_tensor(*extractor.extract(name)) for name in self._outputs]


def _tensor(status: int, values: Any) -> Tensor:
    if status:
        raise ValueError(f"ncnn fails with status {status}")
    return torch.from_numpy(np.array(values.numpy(batch_index=0)))
