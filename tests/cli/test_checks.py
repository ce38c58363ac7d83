import json
import shutil

import numpy as np
import onnx
import pytest

from fxq.cli.main import main

DATA = ["--data", "x.npy"]
QUANTIZE = ["quantize", "tests.support:SmallResNet", *DATA, "--effort", "fast"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("cli"))
        np.save("x.npy", np.random.default_rng(0).random((16, 3, 8, 8), dtype=np.float32))
        assert main([*QUANTIZE, "-o", "model.onnx", "--save", "model.fxq"]) == 0
    return folder


@pytest.fixture(autouse=True)
def folder(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path, dirs_exist_ok=True))


def test_analyze_gates_on_the_sqnr(capsys, tmp_path):
    assert main(["analyze", "model.fxq", *DATA, "--json", "-o", "report.html"]) == 0
    errors = json.loads(capsys.readouterr().out)["output_errors"]
    sqnr = min(own[key] for own in errors for key in ("sqnr", "kl_db") if own[key] is not None)
    assert "stem.0" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [main(["analyze", "model.fxq", *DATA, "--min-sqnr", str(sqnr + more)]) for more in (-1, 1)] == [0, 3]


@pytest.mark.exhaustive
def test_verify_fails_the_file_of_another_model(capsys):
    assert main(["verify", "model.fxq", "model.onnx", *DATA, "--json", "--allow-slower"]) == 0
    assert json.loads(capsys.readouterr().out)["is_wrong"] is False
    main([*QUANTIZE, "-o", "model.onnx", "--scheme", "w7a8"])
    assert main(["verify", "model.fxq", "model.onnx", *DATA, "--allow-slower"]) == 3
    assert "The file is wrong" in capsys.readouterr().out


def test_a_target_of_ones_own_and_the_flags_of_export(tmp_path):
    (tmp_path / "chip.py").write_text("import fxq\nCHIP = fxq.Target('chip', file_format='encodings')\n")
    assert main([*QUANTIZE, "-o", "chip.onnx", "--target", "chip.py:CHIP", "--opset", "13", "--size", "batch=1"]) == 0
    model = onnx.load("chip.onnx")
    assert (model.opset_import[0].version, model.graph.input[0].type.tensor_type.shape.dim[0].dim_value) == (13, 1)
    assert json.loads((tmp_path / "chip.encodings").read_text())["activation_encodings"]
