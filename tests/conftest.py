import collections
import gc
import os
import random
import subprocess
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings


def seed_of_commit():
    try:
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, stderr=subprocess.PIPE)
    except (OSError, subprocess.CalledProcessError):
        return "0"
    return head[:8].decode()


# It decides which cases are drawn. xdist's workers inherit it.
SEED = os.environ["FXQ_SEED"] = os.environ.get("FXQ_SEED") or seed_of_commit()

settings.register_profile(
    "fxq",
    derandomize=False,  # or hypothesis would ignore the seed where it detects CI
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure would trace hundreds of networks
)
settings.load_profile("fxq")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.hookimpl(tryfirst=True)  # before hypothesis reads its option
def pytest_configure(config):
    config.option.hypothesis_seed = config.option.hypothesis_seed or SEED


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session):
    """Not `pytest_report_header`, which -q leaves out."""
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        reporter.write_line(f"FXQ_SEED={SEED}")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"FXQ_SEED={SEED} draws the same cases again.")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, draws one among each n neighbouring cases. So every draw costs about the same."""
    matrices = collections.defaultdict(list)
    for item in items:
        if (sampled := item.get_closest_marker("sampled")) and not item.get_closest_marker("exhaustive"):
            matrices[item.function, sampled.args[0]].append(item)
    for (function, size), cases in matrices.items():
        chance = random.Random(f"{SEED} {function.__name__}")
        for start in range(0, len(cases), size):
            neighbours = cases[start : start + size]
            neighbours.remove(chance.choice(neighbours))
            for item in neighbours:
                item.add_marker("exhaustive")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every imported library
