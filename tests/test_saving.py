import copy
import json
import pickle
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings

import fxq
from fxq.ir import archive
from tests.networks import SHAPE, networks
from tests.support import Lambda, SmallResNet, images, noise, sqnr

SAVED = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(0)
    return fxq.quantize(SmallResNet(8), images())


@pytest.fixture
def file(quantized, tmp_path):
    quantized.save(tmp_path / "model.fxq")
    return tmp_path / "model.fxq"


def test_a_new_process_gives_the_same_bits_and_the_same_onnx(quantized, file, path):
    quantized.export(path)
    program = (
        "import fxq, torch; m = fxq.load('model.fxq'); m.export('again.onnx');"
        "torch.save(m(torch.linspace(-1, 1, 384).view(2, 3, 8, 8)), 'out.pt')"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=file.parent)

    assert torch.equal(torch.load(file.with_name("out.pt")), quantized(torch.linspace(-1, 1, 384).view(2, 3, 8, 8)))
    assert path.read_bytes() == file.with_name("again.onnx").read_bytes()


@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
def test_files_of_every_format_version_open(version):
    recorded = safetensors.torch.load_file(SAVED / f"v{version}.safetensors")
    assert sqnr(recorded["output"], fxq.load(SAVED / f"v{version}.fxq")(recorded["input"])) > 60


@settings(max_examples=12)
@given(networks())
def test_graphs_and_models_round_trip(tmp_path, model):
    batches = noise(*SHAPE)
    graph = fxq.trace(model, batches[0])
    graph.extensions["owner"] = {"team": ["vision"]}
    for original in (graph, fxq.quantize(graph, batches, effort="fast")):
        original.save(tmp_path / "saved.fxq")
        loaded = fxq.load(tmp_path / "saved.fxq")
        assert torch.equal(loaded(batches[0]), original(batches[0]))
        assert repr(loaded) == repr(original)
    assert loaded.graph.extensions == graph.extensions


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_take_a_state_dict(quantized, duplicate):
    twin, [x] = duplicate(quantized).to("cpu"), images(1)
    assert torch.equal(twin(x), quantized(x))
    twin.load_state_dict({name: tensor * 2 for name, tensor in quantized.state_dict().items()})
    assert not torch.equal(twin(x), quantized(x))
    twin.load_state_dict(quantized.state_dict())
    assert torch.equal(twin(x), quantized(x))


def test_a_state_dict_with_the_earlier_name_for_rounding_loads(quantized):
    twin, [x] = copy.deepcopy(quantized), images(1)
    twin.load_state_dict({name: tensor * 0 for name, tensor in quantized.state_dict().items()})
    twin.load_state_dict({name.replace("code_offsets", "nudges"): own for name, own in quantized.state_dict().items()})
    assert torch.equal(twin(x), quantized(x))


def test_moving_takes_constants_and_device_arguments_along():
    graph = fxq.trace(
        Lambda(lambda m, x: x + torch.arange(x.shape[0])[:, None] + torch.tensor([1.0])), torch.ones(4, 1)
    )
    assert graph.to("meta")(torch.ones(5, 1, device="meta")).device.type == "meta"


def test_damaged_foreign_and_newer_files_are_refused(file):
    content = file.read_bytes()
    newer = content.replace(b'"fxq.version":"%d"' % archive.FORMAT_VERSION, b'"fxq.version":"9"')
    for damaged, message in [
        (content[:-100], "cut short"),
        (content[:-1] + bytes([content[-1] ^ 1]), "altered"),
        (newer, "version 9.*Upgrade"),
        (pickle.dumps({}), "not an fxq file"),
        (safetensors.torch.save({"w": torch.ones(1)}), "no fxq model"),
    ]:
        file.write_bytes(damaged)
        with pytest.raises(fxq.FxqError, match=message):
            fxq.load(file)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("aten.relu.default", "aten.from_file.default"),
        ("aten.relu.default", "aten.relu_.default"),
        ("aten.relu.default", "builtins.print"),
        ('"target":"head.weight"', '"target":"head.weight;print(1)"'),
    ],
)
def test_only_pure_operators_and_plain_names_load(file, old, new):
    text, tensors = archive.read(file)
    assert old in text
    archive.write(file, json.loads(text.replace(old, new)), tensors)
    with pytest.raises(fxq.FxqError, match=r"pure|not a valid name"):
        fxq.load(file)


def places(data):
    for key, item in list(data.items() if isinstance(data, dict) else enumerate(data)):
        yield data, key
        if isinstance(item, dict | list):
            yield from places(item)


def test_mutated_files_load_or_raise_only_fxq_errors(file):
    chance, content, (text, tensors) = random.Random(0), file.read_bytes(), archive.read(file)
    junk = [None, -1, 10**12, 0.5, "", "x y", "__class__", [], {}, [[]], {"node": 999}, {"tuple": 3}, True]
    refused = 0
    for _ in range(300):
        document = json.loads(text)
        owner, key = chance.choice(list(places(document)))
        if chance.random() < 0.3:
            del owner[key]
        else:
            owner[key] = chance.choice(junk)
        archive.write(file, document, tensors)  # with a checksum that fits, so that the mutation reaches the decoder
        try:
            fxq.load(file)
        except fxq.FxqError:
            refused += 1
        changed = bytearray(content)
        changed[chance.randrange(len(content))] = chance.randrange(256)
        file.write_bytes(changed)
        with suppress(fxq.FxqError):
            assert archive.read(file)[0] == text
    assert refused > 150


def test_a_failed_save_keeps_the_old_file(file):
    before, graph = file.read_bytes(), fxq.load(file).graph
    graph.extensions["callback"] = print
    with pytest.raises(fxq.FxqError, match="JSON"):
        graph.save(file)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]
