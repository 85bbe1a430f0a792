"""--negatives: estimate the training loss from a part of the vocabulary.

Scoring every token is about half of a small model's work, and nearly all of those scores only add
a little to the softmax's denominator. A random sample of them estimates that sum well enough.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from configs.settings import Settings
from data.batches import Tokens
from data.messages import note_once
from model import ModelConfig
from runtime.fast.loss import IGNORED, OutputLoss
from runtime.job import to_device

ROUND = 64  # Matmuls are quicker at round sizes, and their kernels are built once for each size.


def choose_candidates(
    targets: NDArray[np.int64],
    weights: NDArray[np.float64],
    negatives: int,
    rng: np.random.Generator,
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The tokens to score, and what to add to their logits.

    They are the batch's own targets, and at least `negatives` other tokens, drawn by their weights
    (priority sampling). A token that is drawn with probability p stands for 1 / p tokens, and
    adding -log p to its logit counts it so often in the softmax's denominator.
    """
    present = np.unique(targets[targets != IGNORED])
    size = ROUND * math.ceil((len(present) + negatives) / ROUND)
    if size >= len(weights):
        return np.arange(len(weights)), np.zeros(len(weights), np.float32)
    priorities = weights / (1 - rng.random(len(weights)))
    priorities[present] = np.inf
    order = np.argpartition(-priorities, size)
    candidates, threshold = np.sort(order[:size]), priorities[order[size]]
    p = np.where(np.isin(candidates, present), 1, np.minimum(1, weights[candidates] / threshold))
    return candidates, -np.log(p).astype(np.float32)


def as_scored(config: ModelConfig, settings: Settings) -> ModelConfig:
    """The model that costs what a step does, with a vocabulary of about that step's candidates."""
    distinct = (settings.batch_size * settings.context) ** 0.87  # of so many tokens of prose
    scored = ROUND * math.ceil((distinct + settings.negatives) / ROUND)
    return (
        replace(config, vocab_size=min(scored, config.vocab_size)) if settings.negatives else config
    )


def evaluation_cost(settings: Settings) -> float:
    """Of a held-out token, in training tokens: it has no backward pass, but the full softmax."""
    config = settings.model_config()
    return config.flops_per_token / as_scored(config, settings).flops_per_token / 3


class SampledSoftmax:
    """A loss for `Llama.forward(..., fused_loss=)`, over the candidates of the current step."""

    def __init__(self, settings: Settings, text: Tokens, vocab_size: int):
        self.settings, self.text, self.vocab_size = settings, text, vocab_size
        self.was_used = True

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """Common tokens hold most of the denominator, so they are drawn more often."""
        counts = np.bincount(self.text.spread_sample(), minlength=self.vocab_size)
        return np.float_power(counts + 1, 0.75)

    def start_step(self, step: int, batch: range, device: torch.device) -> None:
        """The candidates follow from the seed and the whole batch, however that is divided."""
        if not self.was_used:
            note_once("the loss is an edited one, so it takes the full softmax, not --negatives")
        settings, self.was_used = self.settings, False
        _, targets = self.text.examples(settings.seed, batch, settings.context)
        rng = np.random.default_rng([settings.seed, step])
        candidates, offsets = choose_candidates(targets, self.weights, settings.negatives, rng)
        self.candidates = to_device(candidates, device)
        self.offsets = to_device(offsets, device)

    def loss(self, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """For x (B, T, D), the output layer's weight (V, D) and targets (B, T)."""
        self.was_used = True
        x, targets, weight = x.flatten(0, 1), targets.flatten(), weight[self.candidates]
        places = torch.searchsorted(self.candidates, targets)  # of the targets, among those
        targets = torch.where(targets == IGNORED, IGNORED, places)
        if self.settings.fast and x.is_cpu:  # the same as the line below, sooner
            return OutputLoss.apply(x, weight, targets, self.offsets)
        return F.cross_entropy(F.linear(x, weight).float() + self.offsets, targets)
