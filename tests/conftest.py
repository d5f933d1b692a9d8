import os

import pytest
import torch
from hypothesis import settings

from tests.support import make_domain

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FASTUDA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where Triton runs: in its interpreter, or on the GPU. One process cannot do both."""
    pytest.importorskip("triton")
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def domains(tmp_path_factory):
    """A source and a target of three classes. Tests must not change them."""
    root = tmp_path_factory.mktemp("domains")
    return make_domain(root / "source", 16, seed=0), make_domain(root / "target", 9, seed=1, shift=30)


@pytest.fixture(scope="session")
def toy(domains):
    """The settings of a run that takes a fraction of a second."""
    source, target = domains
    sizes = {"image_size": 14, "steps": 12, "batch_size": 8, "log_every": 2, "augment.cutout": 4}
    return {"source": source, "target": target, "backbone": "small_cnn", "device": "cpu", "precision": "fp32", **sizes}


@pytest.fixture(scope="session")
def trained(toy, tmp_path_factory):
    """A finished run. Tests must not change it."""
    import fastuda

    return fastuda.train(**toy | {"steps": 40}, method="ncl", out=tmp_path_factory.mktemp("trained") / "run")
