"""The manual's code runs, and its tables are the product's."""

import re
import runpy
from pathlib import Path

import pytest

import fxq
from fxq.cli.main import main

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.stem)
def test_the_code_runs_and_writes_the_files_that_it_names(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in [code_in(DOCS / "quick-start.md")[0], *code_in(page)]:
        exec(compile(block, page, "exec"), names)
    files = re.findall(r'"(\w+\.(?:onnx|html|fxq))"', "".join(code_in(page)))
    assert files and all((tmp_path / name).stat().st_size for name in files)


def test_the_table_of_targets_is_the_command_lines(capsys):
    main(["targets"])
    assert capsys.readouterr().out in (DOCS / "deployment.md").read_text(encoding="utf-8")


def test_the_reference_has_every_public_name():
    assert set(re.findall(r"`fxq\.(\w+)", (DOCS / "api.md").read_text(encoding="utf-8"))) == {*fxq.__all__, "lightning"}


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


@pytest.mark.exhaustive
def test_the_example_of_training_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(DOCS / "examples" / "train.py")
    assert names["accuracy"](names["trainable"]) > 0.9 and (tmp_path / "digits.onnx").exists()
