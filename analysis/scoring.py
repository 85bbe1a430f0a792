"""The figures of eval.py and of `lm.score`."""

import math

from configs.settings import Settings
from data.batches import Tokens
from data.messages import progress
from model import Llama
from train import total_loss


def score(model: Llama, text: Tokens, settings: Settings) -> dict[str, float]:
    with progress("scoring", text.scored, "token", unit_scale=True, delay=1) as bar:
        scores = text.scores(*total_loss(model, text, settings, slice(None), None, bar.update))
    perplexity = math.exp(min(scores["val_loss"], 700))  # Beyond that, exp overflows.
    sizes = {"tokens": text.scored, "bytes": text.scored_bytes, "context": settings.context}
    return {"val_loss": scores["val_loss"], "perplexity": perplexity} | scores | sizes
