import pytest

import fxq


@pytest.fixture
def rehearsing():
    """Lets `prepare_qat` export the model once, as it does for users."""


@pytest.fixture(autouse=True)
def without_rehearsal(request, monkeypatch):
    """That export would take longer than most of these tests do."""
    if "rehearsing" not in request.fixturenames:
        monkeypatch.setattr(fxq.TrainableModel, "_rehearse", lambda _: None)
