"""One export, run by the `ncnn` module."""

import dataclasses
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, images, mlp, noise, sqnr

ncnn, pnnx = pytest.importorskip("ncnn"), pytest.importorskip("pnnx")


def in_ncnn(path, batch):
    def run(sample):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample.contiguous().numpy()).clone())
            return torch.from_numpy(np.array(extractor.extract("out0")[1]))

    with ncnn.Net() as net:
        assert net.load_param(str(path.with_suffix(".param"))) == net.load_model(str(path.with_suffix(".bin"))) == 0
        return torch.stack([run(sample) for sample in batch])


def layers(param, *, int8=False):
    rows = [line.split() for line in param.read_text().splitlines()[2:]]
    return [row[1] for row in rows if not int8 or (row[0] != "Gemm" and any(own.startswith("8=") for own in row))]


def mixed():
    def forward(m, x):
        x = m.shared(m.shared(m.grouped(F.hardswish(m.depthwise(m.plain(m.first(x).relu()))))).tanh())
        return m.head(m.rows(m.line(x.flatten(2)).transpose(1, 2)).mean(1))

    convolutions = {name: nn.Conv2d(8, 8, 1) for name in ("plain", "shared")}
    grouped = {"depthwise": nn.Conv2d(8, 8, 3, groups=8, bias=False), "grouped": nn.Conv2d(8, 8, 1, groups=2)}
    others = {"line": nn.Conv1d(8, 8, 1), "rows": nn.Linear(8, 7), "head": nn.Linear(7, 5)}
    return Lambda(forward, first=nn.Conv2d(3, 8, 3), **convolutions, **grouped, **others)


def test_the_files_compute_the_simulation_on_int8(path):
    model, batches = mixed(), images()
    quantized = fxq.quantize(model, batches, target="ncnn", overrides={"plain": "float"}, effort="fast")
    quantized.export(path)
    actual = in_ncnn(path, batches[0])
    assert sqnr(quantized(batches[0]), actual) > sqnr(model(batches[0]), actual) + 15 > 45
    assert "only convolutions of images): line" in quantized.summary() and "a sample): rows" in quantized.summary()

    names = [row.split()[0] for row in path.with_suffix(".table").read_text().splitlines()]
    assert len(names) == 12 and names[6:] == layers(path.with_suffix(".param"), int8=True)
    subprocess.run([pnnx.EXEC_PATH, path.name, "fp16=0"], cwd=path.parent, check=True, capture_output=True)
    assert set(names[6:]) < set(layers(path.with_suffix(".ncnn.param")))


@pytest.mark.exhaustive
def test_groups_that_ncnn_miscomputes_stay_float(path):
    model, batches = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, groups=2)), images()
    quantized = fxq.quantize(model, batches, target="ncnn", effort="fast")
    quantized.export(path)
    assert sqnr(model(batches[0]), in_ncnn(path, batches[0])) > 30 and "miscomputes groups" in quantized.summary()


def test_verify_runs_ncnn_and_notices_another_file(path):
    quantized = fxq.quantize(SmallResNet(), batches := images(), target="ncnn")
    quantized.export(path)
    found = fxq.verify(quantized, path, batches, samples=8)
    assert found.runtime == "ncnn" and not found.is_wrong and found.agreement > found.sqnr + 10
    assert found.integer_kernels == {"Convolution": 3, "InnerProduct": 1} and not found.float_kernels

    tensors = path.with_suffix(".bin")
    tensors.write_bytes(tensors.read_bytes()[:8] + bytes(8) + tensors.read_bytes()[16:])
    assert fxq.verify(quantized, path, batches, samples=1).first_divergence == "model.bin"


def test_without_the_converter_there_is_no_table(path, monkeypatch):
    monkeypatch.setattr("fxq.backends.ncnn.writer.can_convert", lambda: False)
    with pytest.warns(UserWarning, match="only a float graph"):
        fxq.quantize(mlp(4, 4), noise(8, 4), target="ncnn", effort="fast").export(path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.exhaustive
def test_a_quantized_layer_that_ncnn_leaves_float_is_named(path):
    quantized = fxq.quantize(mixed(), images(), target=dataclasses.replace(fxq.Target.named("ncnn"), runtime="other"))
    quantized.target = "ncnn"
    with pytest.warns(fxq.AccuracyWarning, match="run line, rows in float"):
        quantized.export(path)


@pytest.mark.exhaustive
def test_a_clamp_on_one_side_loads(path):
    model = Lambda(lambda m, x: m.b(m.a(x).clamp(min=0.1)), a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 8, 1))
    fxq.quantize(model, batches := images(), target="ncnn", effort="fast").export(path)
    assert sqnr(model(batches[0]), in_ncnn(path, batches[0])) > 30
