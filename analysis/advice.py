"""What would help a finished run most: more text, more steps, a larger model or another rate.

The thresholds were set by doubling the text, the steps and the size in turn, for models of up to
0.5M parameters outside the embedding and up to 5 MB of text.
"""

import math
from statistics import fmean
from typing import NamedTuple

from configs.settings import Settings
from runtime.optimizer import default_lr
from runtime.store.metrics import Line, series

TEXT, STEPS, SIZE = "more text", "more steps", "a larger model"
FASTER, SLOWER = "a higher learning rate", "a lower learning rate"
GAP = 0.25  # nats a token between held-out and training text, from which text is what it lacks
TOKENS_A_PARAMETER = 20  # outside the embedding; with more, the model is what holds a run back


class Signs(NamedTuple):
    gap: float  # the last held-out loss, less the training loss of the last tenth of the steps
    epochs: float
    tokens_a_parameter: float


def read_signs(lines: list[Line], tokens: int, epoch_tokens: int, parameters: int) -> Signs:
    held_out, training = series(lines, "val_loss")[1], series(lines, "train_loss")[1]
    gap = held_out[-1] - fmean(training[-max(3, len(training) // 10) :])
    return Signs(gap, tokens / epoch_tokens, tokens / parameters)


def choose(signs: Signs) -> str:
    if signs.epochs > 0.5 and signs.gap > GAP:
        return TEXT
    return STEPS if signs.tokens_a_parameter < TOKENS_A_PARAMETER else SIZE


def flags_for(advice: str, settings: Settings) -> list[str]:
    """Twice the steps, or about twice the parameters outside the embedding."""
    if advice == STEPS:
        return ["--steps", str(2 * settings.steps)]
    if advice in (FASTER, SLOWER):
        return ["--lr", f"{default_lr(settings) if advice == FASTER else (settings.lr or 0) / 4:g}"]
    unit = 2 * settings.heads
    return ["--dim", str(unit * math.ceil(1.4 * settings.dim / unit))]
