"""The HTML report, in a real browser."""

import dataclasses
import html
import json
import re
import shutil
import subprocess

import pytest
from torch import nn

import fxq
from tests.support import mlp, noise

NAME = '<img src=x onerror="alert(1)">$rows&amp;'
PROBE = """<script>
  const names = () => [...document.querySelectorAll("tbody tr:not([hidden]) .name")].map(cell => cell.textContent);
  const found = { first: names(), images: document.images.length, width: document.documentElement.scrollWidth };
  document.querySelector("th button").click();
  found.sorted = names();
  Object.assign(document.querySelector("input"), { value: "layer.99" }).dispatchEvent(new Event("input"));
  found.filtered = names();
  document.body.textContent = JSON.stringify(found);
</script>"""


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential()
    model.add_module(NAME, mlp(8, 8))
    return fxq.analyze(fxq.quantize(model, noise(8, 8)), noise(8, 8))


def test_the_page_asks_for_no_other_file(report):
    assert "default-src 'none'" in html.unescape(report._repr_html_())
    assert "<img" not in html.unescape(report._repr_html_())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_thousand_layers_fit_sort_and_filter_and_names_stay_text(report, tmp_path):
    more = [dataclasses.replace(report.layers[0], name=f"layer.{n}", position=n) for n in range(999, 0, -1)]
    dataclasses.replace(report, layers=[*more, *report.layers]).save(page := tmp_path / "report.html")
    page.write_text(page.read_text(encoding="utf-8") + PROBE, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--window-size=1200,900", "--dump-dom"]
    shown = subprocess.run(["chromium", *flags, f"--user-data-dir={tmp_path}", page], capture_output=True, check=True)
    found = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown.stdout.decode(), re.DOTALL)[1]))

    assert found["first"][0] == "layer.999" and found["sorted"][:3] == [f"{NAME}.0", "layer.1", "layer.2"]
    assert (len(found["sorted"]), len(found["filtered"]), found["images"]) == (1000, 11, 0)
    assert found["width"] <= 1200
