"""The loss by position and by token, and windows longer than the trained ones."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import prose, words
from transformers import AutoModelForCausalLM

import eval as eval_command
import nanoglu
from runtime.store.checkpoint import Checkpoint
from runtime.store.lineage import corpus_of


@pytest.mark.parametrize("context", [32, 100])
@torch.no_grad()
def test_the_bands_are_those_of_transformers_beyond_the_trained_context_too(
    trained, context, capsys
):
    eval_command.main(words(trained, "--json --context", str(context)))
    found = json.loads(capsys.readouterr().out)
    theirs = AutoModelForCausalLM.from_pretrained(trained / "best")
    val = corpus_of(Checkpoint.open(trained)).val
    ids, losses = torch.from_numpy(val.read(0, val.count)), []
    for first in range(0, len(ids) - 1, context):
        window = ids[first : first + context + 1]
        logits = theirs(window[None, :-1]).logits[0]
        losses.append(F.cross_entropy(logits, window[1:], reduction="none"))
    assert [band["last"] for band in found["by_position"]][-2:] in ([16, 32], [64, 100])
    assert sum(band["tokens"] for band in found["by_position"]) == found["tokens"]
    for band in found["by_position"]:
        expected = torch.cat([each[band["first"] - 1 : band["last"]] for each in losses])
        assert band["val_loss"] == pytest.approx(expected.mean().item(), rel=1e-4)


@pytest.mark.slow
def test_a_model_whose_code_depends_on_its_context_keeps_that(clone):
    clone.edit(("positions * frequencies", "positions * frequencies * 16 / config.context"))
    clone.train("--steps 20 --out run")
    assert "at most 32" in clone.refusal("eval", "run --context 64")


def test_a_list_is_scored_text_by_text_and_token_by_token(trained):
    lm, texts = nanoglu.load(trained), ["The miller hides", prose(400)]
    assert lm.score(texts) == [lm.score(text) for text in texts]
    for text, found in zip(texts, lm.score(texts, per_token=True), strict=True):
        assert lm.tokenizer.decode(found["token_ids"]) == text
        assert np.mean(found["token_losses"]) == pytest.approx(found["val_loss"])
        first = lm.model(torch.tensor([[lm.tokenizer.bos]]))[0, 0].log_softmax(-1)
        assert found["token_losses"][0] == pytest.approx(-first[found["token_ids"][0]].item(), 1e-4)
