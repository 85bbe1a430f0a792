"""Where the noise in a comparison comes from: initial weights, batch order or the held-out text.

python -m benchmarks.noise [flags of train.py, on top of the compare preset]

It trains SwiGLU and GELU on five seeds for the weights alone, and on five for the order alone.
"""

import math
import sys
from functools import cache
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from benchmarks.measure import describe_machine, table
from data.batches import Tokens
from data.messages import note
from runtime.training.evaluation import total_loss
from runtime.training.options import read_options
from train import train

SEEDS, PIECES = range(5), 8


def losses(ffn: str, weights: int, order: int) -> NDArray[np.float64]:
    """Each piece of the held-out text's part of the final loss."""
    batch = Tokens.batch
    with (
        TemporaryDirectory() as folder,
        patch.object(Tokens, "batch", lambda text, _, *rest: batch(text, order, *rest)),
    ):
        flags = [*sys.argv[1:], "--ffn", ffn, "--seed", str(weights), "--out", f"{folder}/run"]
        settings, _ = read_options(flags, preset="compare")
        run = train(settings, on_step=lambda *_: None)
        val, shares = run.corpus.val, [slice(n, None, PIECES) for n in range(PIECES)]
        nats = [total_loss(run.model, val, settings.context, s, rows=1) for s in shares]
    note(f"{ffn}, weights {weights}, order {order}: {sum(nats) / val.scored:.4f}")
    return np.array(nats) / val.scored


@cache
def difference(weights: int, order: int) -> NDArray[np.float64]:
    return losses("gelu", weights, order) - losses("swiglu", weights, order)


def main() -> None:
    rows = [["seeds change", "gelu minus swiglu", "deviation", "of it, from the held-out text"]]
    for name, seeds in (
        ("the weights", [(seed, 0) for seed in SEEDS]),
        ("the order", [(0, seed) for seed in SEEDS]),
    ):
        parts = np.array([difference(*pair) for pair in seeds])  # (seeds, pieces)
        whole = parts.sum(1)
        # What neither the seed nor the piece explains would average out over an endless text.
        rest = parts - parts.mean(0) - parts.mean(1, keepdims=True) + parts.mean()
        text = math.sqrt(PIECES * (rest**2).sum() / (len(SEEDS) - 1) / (PIECES - 1))
        rows.append([name, f"{whole.mean():+.4f}", f"{whole.std(ddof=1):.4f}", f"{text:.4f}"])
    print(describe_machine(), table(*rows), sep="\n\n")


if __name__ == "__main__":
    main()
