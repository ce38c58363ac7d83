"""The manual's examples run, and its tables are the product's."""

import ast
import importlib
import itertools
import os
import re
import runpy
import shlex
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.run import get_args_parser

import fxq
from fxq.cli.main import main, parser
from tests.downloads import stand_in_for_downloads
from tests.support import Lambda, mlp, noise, skip_on

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks_in(page):
    """Each with its language."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def code_in(page, language="python"):
    return [block for marked, block in blocks_in(page) if marked == language]


def commands_in(*pages):
    lines = "".join(block for page in pages for block in code_in(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def calls_of_fxq(page):
    return [arguments for program, *arguments in commands_in(page) if program == "fxq"]


SHARDING = [block for block in code_in(DOCS / "training.md", "text") if "fully_shard(" in block]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.stem)
@pytest.mark.sampled(2)
def test_the_code_runs_and_writes_the_files_that_it_names(page, tmp_path):
    names = {"__name__": __name__}
    for block in [code_in(DOCS / "quick-start.md")[0], *code_in(page)]:
        exec(compile(block, page, "exec"), names)
    files = re.findall(r'"(\w+\.(?:onnx|html|fxq))"', "".join(code_in(page)))
    assert files and all((tmp_path / name).stat().st_size for name in files)


@pytest.mark.parametrize("page", [page for page in PAGES if calls_of_fxq(page)], ids=lambda page: page.stem)
@pytest.mark.sampled(3)
def test_the_commands_run_and_write_what_they_name(page, monkeypatch):
    stand_in_for_downloads(monkeypatch)
    for arguments in calls_of_fxq(page):
        assert main(arguments + ["--allow-slower"] * (arguments[0] == "verify")) == 0, arguments  # tests time nothing
        written = [Path(name) for flag, name in itertools.pairwise(arguments) if flag in ("-o", "--save")]
        assert all((path / "config.json" if path.is_dir() else path).stat().st_size for path in written)


def test_every_command_has_valid_arguments(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    benchmarks = importlib.import_module("benchmarks.__main__")
    parsers = {"fxq": parser(), "scripts/benchmark": benchmarks.parser(), "torchrun": get_args_parser()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    for program, *arguments in commands_in(*PAGES):
        if program in parsers:
            parsers[program].parse_args(arguments)
        elif program == "pip":
            assert set(re.findall(r"\w+", arguments[-1])) <= extras.keys()
        else:
            assert os.access(ROOT / program, os.X_OK), program


def test_no_code_stands_in_a_block_that_is_not_run():
    for page in PAGES:
        for language, block in blocks_in(page):
            assert language in ("python", "sh", "text"), (page.name, language)
            if language == "text" and block not in SHARDING:
                with suppress(SyntaxError):
                    assert not any(isinstance(node, ast.Call) for node in ast.walk(ast.parse(block))), block


def test_the_example_of_sharding_runs(tmp_path):
    model = Lambda(lambda self, x: self.blocks(x), blocks=nn.Sequential(mlp(8, 8), mlp(8, 8)))
    trainable = fxq.prepare_qat(model, batches := noise(4, 8))
    expected = trainable.eval()(batches[0])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        [block] = SHARDING
        exec(block, {"trainable": trainable, "fully_shard": fully_shard})
        torch.testing.assert_close(trainable(batches[0]), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("script", sorted(DOCS.glob("examples/*.py")), ids=lambda script: script.stem)
@pytest.mark.sampled(4)
def test_the_example_runs(script, monkeypatch, capsys):
    if script.stem == "npu":
        pytest.importorskip("onnxruntime_qnn")
    if script.stem == "generate":
        skip_on("onnxruntime-genai", "0.12.2", "does not know the class of the stand-in's tokenizer")
    stand_in_for_downloads(monkeypatch)
    monkeypatch.setattr(sys, "argv", [str(script)])
    names = runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out
    if script.stem == "train":
        assert names["accuracy"](names["trainable"]) > 0.9 and Path("digits.onnx").exists()


def test_the_table_of_targets_is_the_command_lines(capsys):
    main(["targets"])
    assert capsys.readouterr().out in (DOCS / "deployment.md").read_text(encoding="utf-8")


def test_the_reference_has_every_public_name():
    assert set(re.findall(r"`fxq\.(\w+)", (DOCS / "api.md").read_text(encoding="utf-8"))) == {*fxq.__all__, "lightning"}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]
