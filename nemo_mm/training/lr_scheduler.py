"""Compute a run's number of steps, and each step's learning rate. Steps count from 1."""

import math
from dataclasses import dataclass

from nemo_mm.config.optimizer_schema import OptimizerConfig
from nemo_mm.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    validation_interval: int
    log_interval: int
    optimizer: OptimizerConfig

    @classmethod
    def of(cls, config: Config, epoch_size: int) -> "Schedule":
        trainer = config.trainer
        steps_per_epoch = epoch_size / config.model.global_batch_size
        limits = [
            trainer.max_steps or -1,
            math.ceil(round((trainer.max_epochs or 0) * steps_per_epoch, 9)),
        ]
        steps = min((limit for limit in limits if limit > 0), default=math.ceil(steps_per_epoch))
        interval = trainer.val_check_interval or steps
        if isinstance(interval, float):
            interval = math.ceil(interval * steps_per_epoch)
        return cls(
            steps=steps,
            validation_interval=interval,
            log_interval=trainer.log_every_n_steps,
            optimizer=config.model.optim,
        )

    def logs_after(self, step: int) -> bool:
        return step % self.log_interval == 0 or step in (1, self.steps)

    def validates_after(self, step: int) -> bool:
        return step % self.validation_interval == 0 or step == self.steps

    def learning_rate(self, step: int) -> float:
        """Return a step's learning rate on NeVA's curve, where the first step has the index 0."""
        peak, sched, index = self.optimizer.lr, self.optimizer.sched, step - 1
        ratio = sched.warmup_ratio
        warmup = (sched.warmup_steps or 0) if ratio is None else int(ratio * self.steps)
        if index <= warmup:
            return peak * (index + 1) / (warmup + 1)
        if sched.name == "Constant":
            return peak
        decayed = min((index - warmup) / max(self.steps - sched.constant_steps - warmup, 1), 1)
        left = (
            (1 + math.cos(math.pi * decayed)) / 2
            if sched.name == "CosineAnnealing"
            else 1 - decayed
        )
        floor = min(sched.min_lr, peak)
        return floor + (peak - floor) * left
