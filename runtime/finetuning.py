"""--init-from: the settings that a model is fine-tuned with, and refreshing its embedding."""

from dataclasses import replace

import numpy as np
import torch

from common.files import absolute
from common.messages import UserError
from configs.settings import ADDED, Settings, Values, read_preset
from data.batches import Tokens
from data.tokenizer import OwnTokenizer
from model import Llama
from runtime.evaluation import evaluate
from runtime.optimizer import default_lr
from runtime.shortcuts import token_vectors
from runtime.store.architectures import SHAPE
from runtime.store.checkpoint import Checkpoint
from runtime.store.folder import read_run_settings
from runtime.store.lineage import run_of
from runtime.store.run import Run
from runtime.store.tensors import read_metadata

YOUNG = 2000  # steps; a model that has had no more has little to lose by large updates


def layers(source: str, on_default: bool, file: Values, flags: Values) -> tuple[Values, Values]:
    """The layer of settings that the model gives, and the one of --config's file above it."""
    start = Checkpoint.open(source)
    config, base = start.config, read_preset("finetune")
    base["origin"] = "the finetune preset"
    context, young = min(base["context"], config.context), False
    if on_default and isinstance(start.tokenizer, OwnTokenizer):  # It goes on much as it began.
        young = read_metadata(start.weight_files()[0]).get("step", YOUNG + 1) <= YOUNG
        base = read_preset("default") | {"embed_init": 0.0, "fit_vocab": False}
        base |= {"refresh_embedding": young, "origin": "the default preset"}
    base |= {name: getattr(config, name) for name in (*SHAPE, *ADDED, "vocab_size")}
    base["context"] = context
    if run := run_of(start):  # On the same text, it holds out the same part.
        earlier = read_run_settings(run)
        base |= {"hold_out": earlier.hold_out, "val_bytes": earlier.val_bytes}
        if set(earlier.data) & set(map(absolute, (file | flags).get("data", ()))):
            base["val_data"] = earlier.val_data
    if file.get("fit_vocab"):  # Its size is only a ceiling, and the model has settled that.
        file = file | {"vocab_size": config.vocab_size}
    settings = Settings(**base | file | flags)
    if settings.tokenizer != "bpe":
        raise UserError("--init-from keeps the model's tokenizer, so it takes no --tokenizer")
    start.check_shape(settings)
    if flags.get("embed_init"):
        raise UserError("--init-from keeps the model's embedding, so it takes no --embed-init")
    other_width = settings.ffn_multiplier != 1 or settings.multiple_of is not None
    if settings.vocab_size != config.vocab_size or other_width:
        raise UserError("--init-from keeps the model's vocabulary and FFN width")
    if settings.size:
        raise UserError("--init-from keeps the model's size, so it takes no --size")
    if young:
        base["lr"] = default_lr(replace(settings, init_from=None))
    return base, file


def begin_fine_tuning(run: Run) -> None:
    """The given weights are the first best/, which the run then has to beat."""
    run.save_if_best(scores := evaluate(run))
    run.note_down(parent_scores=scores)
    if run.settings.refresh_embedding:
        refresh_from_text(run.model, run.corpus.train, run.settings.tokens, run.settings.seed)


@torch.no_grad()
def refresh_from_text(model: Llama, text: Tokens, tokens: int, seed: int) -> None:
    """Give a briefly trained model --embed-init's head start on new text, for a run of `tokens`."""
    if text.count < 2 * tokens:  # It would learn a smaller text by heart, and forget the old one.
        return
    for name, table in model.named_parameters():
        if name not in ("embed_tokens.weight", "lm_head.weight"):
            continue
        old = table.cpu()
        vectors = token_vectors(text, len(old), old.shape[1], seed)
        # Their axes mean nothing, so turn them to lie closest to the embedding (Procrustes).
        u, _, vh = torch.linalg.svd(vectors.T @ old)
        new = vectors @ u @ vh * (old.norm() / vectors.norm())
        occurs = torch.from_numpy(np.bincount(text.spread_sample(), minlength=len(old)) > 0)
        table.copy_(old.lerp(new, 0.5 * occurs[:, None].to(old)))
