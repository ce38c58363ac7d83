"""Overwriting: links, modes, side files, failures and kills."""

import itertools
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

import fxq
from fxq._support.files import replacing, replacing_folder
from tests.support import mlp, noise, run, sqnr


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(0)
    return fxq.quantize(mlp(64, 64, 8), noise(8, 64), target="tensorrt", effort="fast")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def write_pair(path, version):
    with replacing(path) as scratch:
        for file in (scratch, scratch.with_suffix(".side")):
            file.write_bytes(version)


def test_a_link_is_followed_and_a_private_file_stays_private(quantized, tmp_path):
    (real := tmp_path / "real.fxq").touch(0o600)
    (link := tmp_path / "link.fxq").symlink_to(real.name)
    quantized.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert fxq.load(real).sqnr == quantized.sqnr


def test_the_tensors_of_a_private_linked_graph_are_private_and_found(quantized, path, monkeypatch):
    monkeypatch.setattr("fxq.onnx.onnx_model._MOST_EMBEDDED_BYTES", 1000)
    (store := path.with_name("store")).mkdir()
    (store / "v1.onnx").touch(0o600)
    path.symlink_to(store / "v1.onnx")
    quantized.export(path, format="qdq")
    assert path.is_symlink() and path.with_name("model.onnx.data").stat().st_mode & 0o777 == 0o600
    assert sqnr(quantized(x := torch.randn(8, 64)), run(path, x)) > 30


def test_a_pipe_is_not_replaced(quantized, path):
    os.mkfifo(path)
    with pytest.raises(fxq.FxqError, match="pipe"):
        quantized.save(path)
    assert path.is_fifo()


def test_each_export_removes_the_side_files_of_the_last(quantized, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fxq.onnx.onnx_model._MOST_EMBEDDED_BYTES", 1000)
        quantized.export(path, format="ncnn")
    assert contents(path.parent).keys() == {"model.onnx", "model.onnx.data", "model.param", "model.bin", "model.table"}
    quantized.export(path, format="encodings")
    assert contents(path.parent).keys() == {"model.onnx", "model.encodings"}
    quantized.export(path, format="qdq")
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]


def test_a_users_file_is_not_replaced_by_a_side_file_and_an_edited_one_is_not_removed(quantized, path):
    quantized.export(path, format="encodings", check=False)
    path.with_suffix(".encodings").write_text("edited")
    before = contents(path.parent)
    with pytest.raises(fxq.FxqError, match=r"model\.encodings, which you have added or changed"):
        quantized.export(path, format="encodings", check=False)
    assert contents(path.parent) == before
    quantized.export(path, float_type=torch.float32, check=False)
    assert path.with_suffix(".encodings").read_text() == "edited"


@pytest.mark.exhaustive
def test_files_that_only_have_such_a_name_stay(quantized, path):
    quantized.export(path.with_suffix(".other"), format="encodings")
    path.with_suffix(".table").write_text("name score\nresnet 0.7\n")
    path.with_name("model.onnx.data").write_text("notes")
    before = contents(path.parent)
    for _ in range(2):  # the second time over a graph of fxq's own
        quantized.export(path, format="qdq")
    assert before.items() < contents(path.parent).items()

    quantized.export(path, format="encodings")
    quantized.export(path, format="qdq")
    assert contents(path.parent).keys() == {"model.onnx", "model.other", "model.table", "model.onnx.data"}


def test_at_no_moment_does_a_file_stand_beside_another_versions_side_file(path, monkeypatch):
    write_pair(path, b"old")
    moments, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), moments.append(contents(path.parent))))
    write_pair(path, b"new")
    assert all(seen.get("model.side") == seen["model.onnx"] for seen in moments if "model.onnx" in seen)
    assert moments[-1] == {"model.onnx": b"new", "model.side": b"new"}


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_rename_brings_the_old_files_back(failing, path, monkeypatch):
    write_pair(path, b"old")
    calls, replace = itertools.count(), Path.replace

    def unreliable(source, target):
        if next(calls) == failing:
            raise PermissionError("in use")
        replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(fxq.FxqError, match="in use"):
        write_pair(path, b"new")
    assert contents(path.parent) == {"model.onnx": b"old", "model.side": b"old"}


@pytest.mark.parametrize("method", ["save", "export"])
def test_a_full_disk_is_a_refusal_that_keeps_the_old_file(method, quantized, path):
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(fxq.FxqError, match=r"Cannot write .*model\.onnx.*too large"):
            getattr(quantized, method)(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def write_folder(folder, version, names=("config.json", "model.onnx", "model.onnx.data", "pooling/config.json")):
    with replacing_folder(folder) as scratch:
        for name in names:
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(version)


def versions(folder):
    """Of all but the manifest and the scratch folders."""
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {name: file.read_text() for name, file in files.items() if not name.startswith(("fxq_", ".fxq-"))}


def test_a_folder_is_written_around_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private").mkdir(0o700)
    with Path("run.log").open("w") as log:
        write_folder(".", "old")
        Path("model.onnx").chmod(0o600)
        write_folder(".", "new", ["config.json", "model.onnx", "more.json"])
        log.write("done")
    assert versions(Path()) == {"config.json": "new", "model.onnx": "new", "more.json": "new", "run.log": "done"}
    assert {file.name for file in Path().iterdir() if file.is_dir()} == {"private"}
    assert [Path(name).stat().st_mode & 0o777 for name in ("private", "model.onnx", "more.json")] == [
        0o700,
        0o600,
        0o600,
    ]


@pytest.mark.parametrize("name", ["config.json", "model.onnx", "model.onnx.data"])
def test_a_file_that_fxq_did_not_write_is_not_replaced(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(fxq.FxqError, match=name):
        write_folder(tmp_path, "new")
    assert contents(tmp_path) == {name: b"mine"}


def test_an_edit_stays_until_it_is_in_the_way_and_is_then_refused(tmp_path):
    write_folder(tmp_path, "same")
    (tmp_path / "config.json").write_text("edited")
    for _ in range(2):
        write_folder(tmp_path, "same")
    before = versions(tmp_path)
    with pytest.raises(fxq.FxqError, match=r"config\.json, which you have added or changed"):
        write_folder(tmp_path, "other")
    assert versions(tmp_path) == before and before["config.json"] == "edited"


def test_a_list_without_checksums_is_followed_within_the_folder(tmp_path):
    (folder := tmp_path / "out").mkdir()
    for file in (folder / "config.json", folder / "stale.json", tmp_path / "outside.txt"):
        file.write_text("old")
    (folder / "fxq_files.txt").write_text("config.json\nstale.json\n../outside.txt\n")
    write_folder(folder, "new", ["config.json"])
    assert versions(folder) == {"config.json": "new"} and (tmp_path / "outside.txt").exists()


def test_a_kill_at_any_moment_leaves_no_mixture_and_the_next_export_recovers(tmp_path, monkeypatch):
    write_folder(folder := tmp_path / "out", "old")
    whole, moments, replace = versions(folder).keys(), [], Path.replace

    def recorded(source, target):
        replace(source, target)
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", recorded)
        write_folder(folder, "new")
    assert len(moments) > 2 * len(whole)
    for moment in moments:
        found = versions(moment)
        assert len(set(found.values())) <= 1 and ("model.onnx" not in found or found.keys() == whole)
        write_folder(moment, "next", ["model.onnx"])
        assert versions(moment) == {"model.onnx": "next"}
