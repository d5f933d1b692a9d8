import pytest

from fastuda.config import make_config
from fastuda.training.job import make_job
from fastuda.training.launch import make_accelerator
from fastuda.training.trainer import Trainer


@pytest.fixture
def make_trainer(toy, monkeypatch):
    """A toy trainer with its terms begun, and its one phase. Whole runs cover the self-tests, which take seconds."""
    monkeypatch.setattr("fastuda.training.picking.failed_parts", lambda parts, device: {})

    def make(method, **settings):
        job = make_job(make_config(toy | {"method": method, "warmup": 0} | settings))
        trainer = Trainer(job, make_accelerator(job.config))
        trainer.begin(trainer.phases()[0])
        return trainer, trainer.phases()[-1]

    return make
