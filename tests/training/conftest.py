import pytest

from tests.training.rig import Rig


@pytest.fixture
def make_rig(toy, monkeypatch):
    """Whole runs cover the self-tests, which take seconds."""
    monkeypatch.setattr("fastuda.api.backends.picking.failed_parts", lambda parts, device: {})
    return lambda method, **settings: Rig(toy | {"method": method} | settings)
