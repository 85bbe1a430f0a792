"""Looking inside a model while it reads one text. Hooks do it, so an edited model works too."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.messages import UserError
from data.tokenizer import Tokenizer
from model import Llama
from runtime import checks
from runtime.generation import encode_prompt

MAX_TOKENS = 256
MAP_TOKENS = 48  # the first so many, in a map of attention
GUESSES = 5
NEARLY_SHUT = 0.1  # an activation's size
BINS = 48


class Token(NamedTuple):
    text: str  # It is empty for a byte that does not complete a character.
    nats: float | None  # A text's first token has no loss, unless the model begins with BOS.
    guesses: list[tuple[str, float]]  # the likeliest tokens in its place, with their probabilities


class Gate(NamedTuple):
    inputs: list[float]  # evenly spaced, over nearly all that the activation was given
    shares: list[float]  # of the inputs that were nearest to each of those
    curve: list[float]  # the activation's mean output there
    nearly_shut: float  # the share of its outputs


@dataclass
class Inspection:
    tokens: list[Token] = field(default_factory=list)
    is_cut: bool = False
    attention: list[Tensor] = field(default_factory=list)  # for each call, (heads, T, S)
    gates: dict[int, Gate] = field(default_factory=dict)  # by layer


class _WatchingAttention(TorchFunctionMode):
    """Attention's weights are the softmax of a square of scores for each head."""

    def __init__(self, maps: list[Tensor], length: int):
        super().__init__()
        self.maps, self.square = maps, (length, length)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = weights = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention and len(args) > 2 and args[2].ndim == 4:
            q, k, v, *others = args  # With the identity for its values, it gives its weights.
            identity = torch.eye(v.shape[2]).to(v).expand(*v.shape[:3], -1)
            weights = func(q, k, identity, *others, **kwargs or {})
        elif func not in (Tensor.softmax, torch.softmax, F.softmax):
            return result
        if weights.shape[2:] == self.square:
            self.maps.append(weights[0, :, :MAP_TOKENS, :MAP_TOKENS].float().cpu().clone())
        return result


def _gate(ffn: Any, hidden: Tensor) -> Gate:
    """From the output of a FeedForward's first projection."""
    z = hidden.chunk(2, -1)[0] if ffn.gated else hidden
    z, out = z.flatten().float().cpu(), ffn.activation(z.clone()).flatten().float().cpu()
    reach = max(1.0, float(z.abs().kthvalue(max(1, int(0.995 * len(z)))).values))
    inputs = torch.linspace(-reach, reach, BINS + 1)
    inside = z.abs() <= reach
    bins = ((z[inside] + reach) / (2 * reach) * BINS).round().long()
    counts = bins.bincount(minlength=BINS + 1)
    curve = bins.bincount(out[inside], BINS + 1) / counts  # It is NaN where no input fell.
    shut = (out.abs() < NEARLY_SHUT).float().mean().item()
    return Gate(inputs.tolist(), (counts / len(z)).tolist(), curve.tolist(), shut)


def _watch_gates(model: Llama, gates: dict[int, Gate], stack: ExitStack) -> None:
    for number, layer in enumerate(model.layers):
        ffn = getattr(layer, "mlp", None)
        first = getattr(ffn, "gate_up_proj", None)
        if isinstance(first, nn.Module) and hasattr(ffn, "activation") and hasattr(ffn, "gated"):

            def hook(_: Any, __: Any, hidden: Tensor, number: int = number, ffn: Any = ffn) -> None:
                gates[number] = _gate(ffn, hidden)

            stack.enter_context(first.register_forward_hook(hook))


def inspect(model: Llama, tokenizer: Tokenizer, text: str) -> Inspection:
    """Of as much of the text as fits the model's context, up to MAX_TOKENS."""
    ids = encode_prompt(tokenizer, text[: 100 * MAX_TOKENS])
    if not text or len(ids) < 2:
        raise UserError("the text to explain needs two tokens or more")
    most = min(model.config.context, MAX_TOKENS)
    found, ids = Inspection(is_cut=len(ids) > most), ids[:most]
    with checks.probing(model), ExitStack() as stack, _WatchingAttention(found.attention, len(ids)):
        _watch_gates(model, found.gates, stack)
        logits = model(torch.tensor([ids], device=checks.device_of(model)))[0].float().cpu()
    if not logits.isfinite().all():
        raise UserError("this model's logits are not finite, so there is nothing to explain")
    decode = tokenizer.decoder()
    if ids[0] not in (tokenizer.bos, tokenizer.before_prompts):
        found.tokens.append(Token(decode(ids[0]), None, []))
    for before, token, row in zip(ids, ids[1:], logits.log_softmax(-1), strict=False):
        values, best = row[: tokenizer.size].topk(min(GUESSES, tokenizer.size))
        names = [tokenizer.decoder([before])(i) or tokenizer.piece(i) for i in best.tolist()]
        guesses = list(zip(names, values.exp().tolist(), strict=True))
        found.tokens.append(Token(decode(token), -row[token].item(), guesses))
    return found


def side_by_side(ours: list[Token], theirs: list[Token]) -> list[tuple[str, float, float]]:
    """Stretches of the text that both models' tokens fill exactly, with the nats of each.

    So models with different tokenizers can be compared. A stretch that one of them does not score,
    which can only be the first, has NaN.
    """

    def nats_up_to(tokens: list[Token]) -> dict[int, float]:
        """The nats so far, at each place in the text where a token ends."""
        place, total, totals = 0, 0.0, {0: 0.0}
        for token in tokens:
            place, total = place + len(token.text), total + (token.nats or 0)
            totals.setdefault(place, total)
        return totals

    text, a, b = "".join(token.text for token in ours), nats_up_to(ours), nats_up_to(theirs)
    ends = sorted(a.keys() & b.keys())
    stretches = [(text[i:j], a[j] - a[i], b[j] - b[i]) for i, j in pairwise(ends)]
    if stretches and None in (ours[0].nats, theirs[0].nats):
        stretches[0] = stretches[0][0], math.nan, math.nan
    return stretches
