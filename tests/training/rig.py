"""A job's last stage that has steps, ready to take them."""

from fastuda.api.assembly import assemble
from fastuda.api.job import make_job
from fastuda.recipes.settings import make_config
from fastuda.training.team import Team


class Rig:
    def __init__(self, settings, prepare=lambda job: None):
        self.job = make_job(make_config(settings))
        prepare(self.job)
        self.parts = assemble(self.job, Team(self.job.config.device, self.job.config.precision))
        self.engine, self.step = self.parts.engine, self.parts.engine.step
        self.stage = [stage for stage in self.parts.stages if stage.updates][-1]
        self.refresh()

    def refresh(self):
        if self.stage.refresh:
            self.stage.refresh(self.parts.surveyor.survey())

    def run(self, steps):
        return self.engine.run(self.engine.runner(self.stage, len(steps)), steps)

    def load(self, step):
        return self.engine.load(self.stage, self.engine.planner.over(self.stage.streams), step)
