"""How --minutes ends on time on a machine whose speed changes.

The learning-rate schedule is cut into equal parts. After each, the time left is divided among
those to come. The steps at which they end are stored as `milestones`, so the run can be repeated.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from configs.settings import OptimizationSettings, Settings
from data.corpus import Corpus
from runtime.job import Job
from runtime.training.sampled_softmax import evaluation_cost
from runtime.training.sizing import MAX_EPOCHS

PARTS = 20


def paced_schedule(step: int, settings: OptimizationSettings) -> float:
    """`schedule`, by the share of the parts that is done. Later milestones do not change it."""
    ends = [0, *settings.milestones]
    steps = [at * ends[-1] / settings.steps for at in (step - 1, step)]  # --steps stretches them.
    before, after = np.interp(steps, ends, np.linspace(0, 1, len(ends))).tolist()
    rising = after / settings.warmup if settings.warmup else 1.0
    falling = (1 - before) / settings.decay if settings.decay else 1.0
    return min(rising, 1.0, falling)


def _spread(done: int, steps: int, parts: int) -> tuple[int, ...]:
    """The ends of some parts that share these steps, each with one at least."""
    return tuple(done + part * max(steps, parts) // parts for part in range(1, parts + 1))


def remaining_steps(
    done: int, settings: Settings, corpus: Corpus, job: Job, replan: Callable[[Settings], None]
) -> Iterator[int]:
    """The steps that are left to take. `replan` is told whenever the last of them moves."""
    if not settings.seconds_allowed:
        yield from range(done + 1, settings.steps + 1)
        return
    tokens = settings.batch_size * settings.context
    most = max(settings.steps, MAX_EPOCHS * corpus.train.epoch(settings.context) // tokens)
    parts = min(PARTS, settings.steps)
    milestones, evaluation = _spread(0, settings.steps, parts), 0.0
    guess = corpus.val.count * evaluation_cost(settings) / tokens  # of an evaluation, in steps
    for part in range(1, parts + 1):
        replan(replace(settings, steps=milestones[-1], milestones=milestones))
        seconds = []
        for step in range(done + 1, milestones[part - 1] + 1):
            start = time.monotonic()
            yield step
            if step % settings.eval_every == 0:
                evaluation = time.monotonic() - start
            elif step > 1:  # The first step also compiles.
                seconds.append(time.monotonic() - start)
        done = milestones[part - 1]
        if seconds:
            each = statistics.mean(seconds)
            pause = max(0, evaluation - each) if evaluation else each * guess
            evaluations = (
                (milestones[-1] - 1) // settings.eval_every + 1 - done // settings.eval_every
            )
            left = job.started + settings.seconds_allowed - time.monotonic() - evaluations * pause
            steps = min(*job.gather(int(left / each)), most - done)
            milestones = milestones[:part] + _spread(done, steps, parts - part)
