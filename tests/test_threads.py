import gc
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxq
from fxq._support.precision import full_precision
from tests.support import Lambda, mlp, noise


def settings():
    backends = torch.backends
    flags = backends.mkldnn.enabled, backends.cudnn.enabled, backends.mkldnn.matmul.fp32_precision
    python = sys.stderr, logging.root.manager.disable, list(warnings.filters), gc.isenabled()
    return flags, torch.compiler.is_compiling(), python


def test_threads_get_what_one_gets_and_leave_the_process_as_it_was(tmp_path):
    models, batches = [mlp(8, 8, width) for width in (2, 3, 4)], noise(8, 8)

    def exported(model):
        fxq.quantize(model, batches).export(path := tmp_path / f"{id(model)}.onnx")
        return path.read_bytes()

    alone, before = list(map(exported, models)), settings()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(exported, models)) == alone
    assert settings() == before


def test_capture_waits_for_full_precision_to_end():
    has_run = threading.Event()
    model = Lambda(lambda m, x: has_run.set() or x.relu())
    fxq.trace(model, torch.ones(2))  # the first capture imports for seconds
    has_run.clear()
    with ThreadPoolExecutor(1) as pool:
        with full_precision(torch.device("cuda")):
            traced = pool.submit(fxq.trace, model, torch.ones(2))
            assert not has_run.wait(0.5)
        assert traced.result()(-torch.ones(2)).tolist() == [0, 0]


def with_another_thread(action):
    """A model in train mode, during whose capture another thread does `action` with it."""
    results = []

    def act():
        return action(model)

    def forward(m, x):
        if torch.compiler.is_exporting() and not results:
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(act).result())
            make_noise("own")
        return m.body(x)

    shared = nn.Linear(4, 4)  # for such a module, the tracer hands out proxies
    model = Lambda(forward, body=nn.Sequential(shared, nn.ReLU(), shared)).train()
    return model, results


def make_noise(word):
    logging.getLogger("service").error(word)
    warnings.warn(word, stacklevel=1)
    print(word, file=sys.stderr)


def test_another_thread_finds_the_model_as_it_was():
    x = torch.randn(2, 4)
    model, results = with_another_thread(lambda model: (model.body(x), model.body, model.training))
    fxq.quantize(model, [x], effort="fast")
    [(served, body, is_training)] = results
    assert type(served) is torch.Tensor and served.equal(model.body(x)) and body is model.body and is_training


def test_another_threads_graph_goes_on_checking_its_inputs():
    graph = fxq.trace(nn.Conv1d(2, 2, 1), torch.ones(2, 2, 3))

    def serve(_):
        with pytest.raises(fxq.FxqError, match="Resize it"):
            graph(torch.ones(2, 2, 5))

    model, results = with_another_thread(serve)
    fxq.trace(model, torch.randn(2, 4))
    assert len(results) == 1


def test_capture_silences_only_its_own_thread(caplog, capsys, recwarn):
    fxq.trace(with_another_thread(lambda _: make_noise("other"))[0], torch.randn(2, 4))
    assert (
        caplog.messages == [str(warning.message) for warning in recwarn] == capsys.readouterr().err.split() == ["other"]
    )


def test_backends_still_inherit_the_precision_after_quantize_and_export(path, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    fxq.quantize(mlp(8, 8, 4), noise(8, 8), effort="fast").export(path)
    monkeypatch.undo()
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
