"""How --minutes ends on time on a machine whose speed changes.

The learning-rate schedule is cut into equal parts. After each, the time left is divided among
those to come. The steps at which they end are stored as `milestones`, so the run can be repeated.
"""

import statistics
import time

from runtime.sizing.rules import MAX_EPOCHS
from runtime.sizing.timing import evaluation_cost
from runtime.store.metrics import Line
from runtime.store.run import Run

PARTS = 20


def _spread(done: int, steps: int, parts: int) -> tuple[int, ...]:
    """The ends of some parts that share these steps, each with one at least."""
    return tuple(done + part * max(steps, parts) // parts for part in range(1, parts + 1))


class Pacer:
    """It is called after each step, and moves the run's last step."""

    def __init__(self, run: Run):
        self.run, settings = run, run.settings
        tokens = settings.batch_size * settings.context
        self.deadline = run.job.started + 60 * (settings.minutes or 0)
        self.most = max(settings.steps, MAX_EPOCHS * run.record["epoch_tokens"] // tokens)
        self.guess = run.corpus.val.count * evaluation_cost(settings) / tokens  # in steps
        self.seconds: list[float] = []  # of each plain step in this part
        self.evaluation, self.since = 0.0, time.monotonic()
        run.move_last_step(_spread(0, settings.steps, min(PARTS, settings.steps)))

    def __call__(self, step: int, line: Line) -> None:
        took, self.since = time.monotonic() - self.since, time.monotonic()
        milestones, every = self.run.timetable.milestones, self.run.settings.eval_every
        if step % every == 0:
            self.evaluation = took
        elif step > 1:  # The first step also compiles.
            self.seconds.append(took)
        if step in milestones[:-1] and self.seconds:
            each, self.seconds = statistics.mean(self.seconds), []
            pause = max(0, self.evaluation - each) if self.evaluation else each * self.guess
            evaluations = (milestones[-1] - 1) // every + 1 - step // every
            left = self.deadline - time.monotonic() - evaluations * pause
            steps = min(*self.run.job.gather(int(left / each)), self.most - step)
            done = milestones.index(step) + 1
            self.run.move_last_step(
                milestones[:done] + _spread(step, steps, len(milestones) - done)
            )
