"""eval.py --explain, and what it finds inside a model."""

from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_hub, random_model, refusal, train, words
from torch import nn

import eval as eval_command
import nanoglu
from analysis.inspection import inspect, side_by_side
from analysis.page import make_page
from model import FFNS
from runtime.generation import encode_prompt

TEXT = "The old café owner mends the ladder at dawn."


class Parsed(HTMLParser):
    """The tags of a page, and the text of its tokens without their pop-ups."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.kind = [], "", None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.kind = dict(attributes).get("class")
        assert all(value.startswith("data:") for name, value in attributes if name == "src")

    def handle_data(self, data):
        self.text += data if self.kind == "token" else ""


@pytest.fixture(scope="module")
def lm(trained):
    return nanoglu.load(trained, device="cpu")


def explained(*flags):
    eval_command.main(words(*flags, "--explain page.html"))
    return Parsed(Path("page.html").read_text("utf-8"))


def test_the_tokens_spell_the_text_and_their_losses_are_the_models(lm):
    found, ids = inspect(lm.model, lm.tokenizer, TEXT), encode_prompt(lm.tokenizer, TEXT)
    assert "".join(token.text for token in found.tokens) == TEXT
    loss = lm.model(torch.tensor([ids[:-1]]), torch.tensor([ids[1:]])).item()
    assert sum(token.nats or 0 for token in found.tokens) == pytest.approx(loss * (len(ids) - 1))
    assert not any(module._forward_hooks for module in lm.model.modules())


def test_attention_is_that_of_transformers(lm, trained):
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(trained / "best", attn_implementation="eager")
    ids = torch.tensor([encode_prompt(lm.tokenizer, TEXT)])
    expected = [maps[0] for maps in theirs(ids, output_attentions=True).attentions]
    found = inspect(lm.model, lm.tokenizer, TEXT).attention
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ffn", FFNS)
def test_each_ffn_shows_its_own_curve(lm, ffn):
    found = inspect(random_model(ffn), lm.tokenizer, TEXT)
    assert list(found.gates) == [0, 1] and Parsed(make_page(found, ffn).html).tags.count("svg") == 2
    gate = found.gates[0]
    expected = FFNS[ffn].activation(torch.tensor(gate.inputs))
    assert gate.curve[8:-8] == pytest.approx(expected[8:-8].tolist(), abs=0.1)
    assert sum(gate.shares) == pytest.approx(1, abs=0.01)
    share = sum(s for s, y in zip(gate.shares, expected, strict=True) if abs(y) < 0.1)
    assert gate.nearly_shut == pytest.approx(share, abs=0.07)


def test_what_an_edit_has_replaced_is_left_out(lm):
    class Mean(nn.Module):
        def forward(self, x, *_):
            return F.normalize(x.cumsum(1), dim=-1)

    model = random_model()
    for layer in model.layers:
        layer.self_attn, layer.mlp = Mean(), nn.Tanh()
    html = nanoglu.api.Loaded(model, lm.tokenizer).explain(TEXT)._repr_html_()
    assert html.count("could not be found") == 2 and Parsed(html).text == TEXT


def test_text_and_names_stay_text(trained, lm):
    hostile = "<script>alert(1)</script> \"&amp;' </span><img src=x>"
    (name := Path("<script>")).symlink_to(trained)
    page = explained(name, "--text", [hostile[:28]], "--beside", name)
    assert "script" not in page.tags and page.text.startswith("<script>alert(1)")
    assert "<img src=x" not in lm.explain(hostile[-18:], beside=lm).html


def test_models_with_other_tokenizers_are_set_side_by_side(lm, text):
    other = nanoglu.load(train(text, "chars", "--steps 2 --tokenizer chars --context 64"))
    ours, theirs = (inspect(m.model, m.tokenizer, TEXT).tokens for m in (lm, other))
    stretches = side_by_side(ours, theirs)
    assert "".join(text for text, _, _ in stretches) == TEXT
    after_first = theirs[len(stretches[0][0]) :]
    assert sum(b for _, _, b in stretches[1:]) == pytest.approx(sum(t.nats for t in after_first))


def test_the_held_out_text_is_the_default_and_no_other_file_is_replaced(trained, text):
    for _ in range(2):
        page = explained(trained)
    assert page.tags.count("img") == 12 and page.text.replace("↵", "")[:20] in text.read_text(
        "utf-8"
    )
    Path("page.html").write_text("mine")
    assert "would be lost" in refusal(explained, trained)
    with pytest.raises(nanoglu.UserError, match="two tokens"):
        nanoglu.load(trained).explain("")
    assert "need --explain" in refusal(eval_command.main, words(trained, "--text a"))


@needs_hub
def test_a_published_model():
    page = explained("HuggingFaceTB/SmolLM2-135M-Instruct --text", [TEXT])
    assert (page.text, page.tags.count("svg"), page.tags.count("img")) == (TEXT, 30, 270)
