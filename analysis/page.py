"""The page of `eval.py --explain`: one HTML file, with no scripts and nothing to fetch."""

import base64
import io
import math
from dataclasses import dataclass
from html import escape

from torch import Tensor

from analysis.inspection import NEARLY_SHUT, Gate, Inspection, Token, side_by_side
from common.files import PAGE
from common.messages import count, printable

ORANGE, BLUE = "230 97 1", "33 113 181"
WORST = 12  # nats, at which a token's colour is at its fullest
# Every rule stands under one class, so that the page leaves a notebook's own style alone.
STYLE = """
.nanoglu { max-width: 60rem; margin: auto; padding: 0 1rem 5rem; font: 15px/1.5 sans-serif;
  color: #1a1a1a; background: #fff; overflow-wrap: anywhere }
.nanoglu h1 { font-size: 1.4rem }
.nanoglu h2 { font-size: 1.1rem; margin: 1.6rem 0 0 }
.nanoglu p { margin: .3rem 0 .6rem }
.nanoglu .text { font: 14px/1.9 monospace; white-space: pre-wrap }
.nanoglu .token { padding: .15em 0; border-right: 1px solid #fff }
.nanoglu .token:hover, .nanoglu .token:focus { outline: 2px solid #1a1a1a }
.nanoglu .more { display: none; position: fixed; inset: auto 0 0; padding: .6rem 1rem;
  color: #fff; background: #1a1a1a; text-align: center; pointer-events: none }
.nanoglu .token:focus .more { display: block }
.nanoglu .token:hover .more { display: block; z-index: 1 }
.nanoglu .figures { display: flex; flex-wrap: wrap; gap: .6rem; margin-bottom: .6rem }
.nanoglu figure { margin: 0; font-size: 12px }
.nanoglu img { display: block; width: 96px; border: 1px solid #bbb; image-rendering: pixelated }
.nanoglu svg { display: block; width: 216px; font-size: 10px }
"""


def _quoted(text: str) -> str:
    return escape('"' + printable(text.replace("\n", "↵").replace("\t", "⇥")) + '"')


def _span(text: str, colour: str, strength: float, more: str) -> str:
    shown = escape(printable(text.replace("\t", "    "))).replace("\n", "↵\n") or "·"
    style = f"background: rgb({colour} / {0.75 * min(1, strength):.2f})"
    more = f'<span class="more">{more}</span>'
    return f'<span class="token" tabindex="0" style="{style}">{shown}{more}</span>'


def _token(token: Token) -> str:
    if token.nats is None:
        return _span(token.text, ORANGE, 0, "Nothing stands before this token to predict it from.")
    guesses = ", ".join(f"{_quoted(text)} {p:.0%}" for text, p in token.guesses)
    more = f"{_quoted(token.text)}: {token.nats:.2f} nats, or {math.exp(-token.nats):.2%}."
    return _span(token.text, ORANGE, token.nats / WORST, f"{more} Top guesses: {guesses}")


def _text(found: Inspection) -> str:
    losses = [token.nats for token in found.tokens if token.nats is not None]
    cut = " The rest of the text is left out." if found.is_cut else ""
    return (
        "<h2>What it predicts</h2><p>The darker a token, the more it surprised the model. Point at "
        f"one for the model's top guesses. The mean loss of these {count(len(losses), 'token')} is "
        f"{sum(losses) / len(losses):.2f} nats.{cut}</p>"
        f'<div class="text">{"".join(map(_token, found.tokens))}</div>'
    )


def _beside(found: Inspection, name: str, other: Inspection, other_name: str) -> str:
    spans, totals = [], [0.0, 0.0]
    for text, ours, theirs in side_by_side(found.tokens, other.tokens):
        if math.isnan(ours):
            spans.append(_span(text, BLUE, 0, "Not both of the models predict this."))
            continue
        totals = [totals[0] + ours, totals[1] + theirs]
        more = f"{_quoted(text)}: {ours:.2f} nats for {name}, {theirs:.2f} for {other_name}"
        spans.append(_span(text, BLUE if ours < theirs else ORANGE, abs(ours - theirs) / 4, more))
    return (
        f"<h2>Beside {other_name}</h2><p>Blue is where {name} predicts better, and orange where "
        f"{other_name} does. They spend {totals[0]:.1f} and {totals[1]:.1f} nats on this text, "
        "which is too little of it to tell which is the better model.</p>"
        f'<div class="text">{"".join(spans)}</div>'
    )


def _map(weights: Tensor, caption: str) -> str:
    from matplotlib.image import imsave

    file = io.BytesIO()  # The root keeps small weights visible.
    imsave(file, weights.sqrt().numpy(), 0, 1, "Blues", "png")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<figure><img src="{source}" alt=""><figcaption>{caption}</figcaption></figure>'


def _attention(maps: list[Tensor]) -> str:
    if not maps:
        return "<h2>Where it looks</h2><p>This model's attention could not be found.</p>"
    rows = (
        "".join(_map(head, f"layer {layer}, head {n}") for n, head in enumerate(heads))
        for layer, heads in enumerate(maps)
    )
    return (
        f"<h2>Where it looks</h2><p>Each map is one attention head, on the first "
        f"{count(maps[0].shape[1], 'token')}. A row is a token, and is dark at the earlier tokens "
        "that it attends to. A diagonal is a head that reads its neighbours, and a dark column a "
        "token that many return to.</p>" + "".join(f'<div class="figures">{r}</div>' for r in rows)
    )


def _gate(layer: int, gate: Gate) -> str:
    width, height, apart = 216, 100, 216 / len(gate.inputs)
    known = [(n, y) for n, y in enumerate(gate.curve) if math.isfinite(y)]
    low, high = min([0, *(y for _, y in known)]), max([1e-9, *(y for _, y in known)])

    def level(y: float) -> float:
        return height - 2 - (height - 4) * (y - low) / (high - low)

    tallest = max(gate.shares) or 1
    bars = "".join(
        f"M{n * apart:.1f} {height}v{-height * share / tallest:.1f}h{apart:.1f}V{height}"
        for n, share in enumerate(gate.shares)
    )
    curve = " ".join(f"{(n + 0.5) * apart:.1f},{level(y):.1f}" for n, y in known)
    ticks = (
        (0, "start", gate.inputs[0]),
        (width / 2, "middle", 0),
        (width, "end", gate.inputs[-1]),
    )
    labels = "".join(
        f'<text x="{x}" y="{height + 11}" text-anchor="{anchor}">{value:.2g}</text>'
        for x, anchor, value in ticks
    )
    return (
        f'<figure><svg viewBox="0 0 {width} {height + 14}"><path d="{bars}" fill="#b7d4ea"/>'
        f'<path d="M0 {level(0):.1f}H{width}M{width / 2} 0V{height}" stroke="#999"/>'
        f'<polyline points="{curve}" fill="none" stroke="rgb({ORANGE})" stroke-width="2"/>{labels}'
        f"</svg><figcaption>layer {layer}: {gate.nearly_shut:.0%} nearly shut</figcaption></figure>"
    )


def _gates(gates: dict[int, Gate]) -> str:
    if not gates:
        return "<h2>What the FFN does</h2><p>This model's activation could not be found.</p>"
    return (
        "<h2>What the FFN does</h2><p>The line is the activation, which <code>--ffn</code> "
        "chooses. The bars are the inputs that it got, from every token and hidden unit. A unit is "
        f"nearly shut for a token when its activation is within {NEARLY_SHUT} of zero.</p>"
        f'<div class="figures">{"".join(_gate(*item) for item in gates.items())}</div>'
    )


@dataclass(frozen=True, repr=False)
class Page:
    """A notebook shows it, and `html` is a whole file."""

    title: str
    body: str

    def _repr_html_(self) -> str:
        return f'<style>{STYLE}</style><div class="nanoglu"><h1>{self.title}</h1>{self.body}</div>'

    @property
    def html(self) -> str:
        return (
            f'{PAGE}<meta name="viewport" content="width=device-width"><title>{self.title}</title>'
            f"{self._repr_html_()}</html>\n"
        )


def make_page(found: Inspection, name: str, beside: tuple[Inspection, str] | None = None) -> Page:
    name = escape(printable(name))
    compared = _beside(found, name, beside[0], escape(printable(beside[1]))) if beside else ""
    body = _text(found) + compared + _gates(found.gates) + _attention(found.attention)
    return Page(f"Inside {name}", body)
