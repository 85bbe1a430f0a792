"""Every setting of a training run. The names are the same in TOML files and as flags.

A new setting is one line in `Settings`, such as `z_loss: float = limited(0.0, least=0)`.
"""

import difflib
import json
import math
import numbers
import operator
import os
import re
import tomllib
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
import tyro

from common.messages import UserError, listed
from common.urls import hide_secrets
from model import FFNS, ModelConfig, ffn_width

PRESETS = Path(__file__).parent
LIMITS = {"least": operator.ge, "above": operator.gt, "most": operator.le, "below": operator.lt}
Values = dict[str, Any]  # some settings, by name
Device = Literal["auto", "cuda", "mps", "cpu"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]


def limited(default: Any, **limits: float) -> Any:
    """A field with some of the `LIMITS`. Any other number only has to be finite."""
    return field(default=default, metadata=limits)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelConfig):
    """The model, the text, the optimization, the hardware and the output, in that order."""

    # The model. Any other field of ModelConfig is a setting too, by inheritance.
    vocab_size: int = limited(4096, least=1, most=2**18)
    """Tokens to learn. A small text gives fewer, a large alphabet more."""
    dim: int = limited(144, least=1, most=2**16)
    """The width of the residual stream. At a multiple of 3, all FFNs have equal parameters."""
    layers: int = limited(3, least=1, most=1024)
    """Transformer blocks."""
    heads: int = limited(4, least=1)
    """Query heads."""
    kv_heads: int = limited(2, least=1)
    """Key and value heads, from 1 to --heads."""
    context: int = limited(128, least=1, most=2**20)
    """Tokens in a training sequence."""
    ffn: Annotated[str, tyro.conf.arg(metavar=f"{{{','.join(FFNS)}}}")] = ModelConfig.ffn
    """The feed-forward network. The first five are gated, the others plain."""
    ffn_dim: int | None = limited(ModelConfig.ffn_dim, least=1, most=2**20)
    """The FFN's width outright. Without it, 4 x dim if plain and 8/3 x dim if gated."""
    dropout: float = limited(ModelConfig.dropout, least=0, below=1)
    """Dropout on each block's two outputs."""
    tie_embeddings: bool = ModelConfig.tie_embeddings
    """Use one matrix for the embedding and the output layer."""
    rope_theta: float = limited(ModelConfig.rope_theta, above=0, most=1e30)
    """The base of RoPE's wavelengths."""
    norm_eps: float = ModelConfig.norm_eps  # It is no flag.
    ffn_multiplier: float = limited(1.0, above=0, most=100)
    """Scales the FFN's width before rounding, as in LLaMA."""
    multiple_of: int | None = limited(None, least=1, most=2**20)
    """Round the FFN's width up to this. Without it, a power of two of at most dim / 32."""
    size: str | None = None
    """Parameters, such as 0.5M, 20M or 1B. Picks the shape, vocabulary, batch and steps."""

    # The text
    data: tuple[str, ...] = ()
    """Files, folders, archives, globs, URLs, or Hub datasets as owner/name[:config[:split]].
    Token ids come as .bin or .npy. Without it, the source of Python's standard library."""
    val_data: tuple[str, ...] = ()
    """Held-out text. Without it, 10% of --data is split off."""
    text_field: str | None = None
    """Where a table's text is: a column's name or number, or a dotted path such as data.text."""
    split_on: str | None = None
    """Start a document at each of these, such as a newline (\\n). <|endoftext|> always does."""
    keep_marker: bool = False
    """Keep the text of --split-on, as the beginning of each document."""
    encoding: str = "utf-8"
    """The encoding of the text files."""
    max_bytes: int | None = limited(None, least=1)
    """Read no more than this much of --data."""
    val_bytes: int = limited(200_000, least=1)
    """Hold out no more than this much, so that evaluation stays cheap."""
    hold_out: Literal["by-content", "by-position"] = "by-content"
    """by-content goes by a hash, and scores nothing that is trained on. by-position takes the last
    tenth of a single text, as published figures do."""
    fit_context: bool = False
    """Raise --context until it holds the conversations. It is on unless you give a context."""
    fit_vocab: bool = False
    """Learn fewer than --vocab-size tokens from a text that is small enough to overfit them."""
    tokenizer: str = "bpe"
    """bpe learns --vocab-size tokens, chars has one for each character. Or else it is a
    tokenizer.json, a sentencepiece .model, or a model's folder or Hub name."""

    # The optimization
    steps: int = limited(500, least=1, most=10**12)
    """Optimizer steps."""
    max_epochs: float | None = limited(None, above=0)
    """Take fewer --steps if they read the text more often. It is 4 unless you give --steps."""
    minutes: float | None = limited(None, above=0, most=10**6)
    """Time this machine, and pick the steps and the size that end lowest in this long."""
    batch_size: int = limited(16, least=1, most=2**16)
    """Sequences a step, over all processes."""
    micro_batch_size: int | None = limited(None, least=1)
    """Sequences that a process takes at a time. Without it, as many as suit its memory."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon for the blocks' matrices with AdamW for the rest, or AdamW alone."""
    lr: float | None = limited(None, above=0, most=1e30)
    """The peak learning rate. Without it, one that suits the optimizer and --dim."""
    embed_lr_share: float | None = limited(None, least=0)
    """The embedding's share of --lr. Without it, 0.5 beside Muon and 1 under AdamW."""
    momentum: float = limited(0.9, least=0, below=1)
    """Muon's momentum."""
    weight_decay: float = limited(0.1, least=0, most=1000)
    """Decoupled weight decay, on matrices only."""
    warmup: float = limited(0.03, least=0, most=1)
    """The share of the steps over which the learning rate rises."""
    decay: float = limited(0.6, least=0, most=1)
    """The share of the steps, at the end, over which the learning rate falls towards zero."""
    milestones: tuple[int, ...] = ()
    """The steps at which equal parts of the learning-rate schedule end, as --minutes paced them."""
    clip: float = limited(1.0, least=0, most=1e30)
    """The largest gradient norm; 0 turns clipping off."""
    embed_init: float = limited(0.0, least=0, most=1000)
    """Start the embedding from which tokens stand near which in the text, as vectors of this
    length. 0 leaves it random."""
    negatives: int = limited(0, least=0)
    """Train with a sampled softmax, over the batch's targets and this many random other tokens.
    0 scores the whole vocabulary, as evaluation always does."""
    seed: int = limited(0, least=0, below=2**64)
    """Decides the initial weights, the batches, the negatives and the dropout."""
    init_from: str | None = None
    """Fine-tune this run, checkpoint folder or Hub model, keeping its shape and tokenizer."""
    refresh_embedding: bool = False
    """With --init-from, on a text of twice the run's tokens or more, first move the embedding half
    way to what --embed-init would count from that text."""

    # The hardware
    device: Device = "auto"
    """auto takes the first of CUDA, MPS and CPU that is there."""
    precision: Precision = "auto"
    """auto is bf16 where it is native, fp16 on older GPUs and otherwise fp32."""
    compile: Literal["auto", "on", "off"] = "auto"
    """auto uses torch.compile when the run is long enough to repay it."""

    # The output
    out: str | None = None
    """The run's folder. Without it, a new one under runs/."""
    log_every: int = limited(10, least=1)
    """Steps between lines of metrics.jsonl."""
    eval_every: int = limited(100, least=1)
    """Steps between evaluations, each of which may replace best/."""
    min_evals: int | None = limited(None, least=1)
    """Lower --eval-every until the run has this many evaluations, unless you give that flag."""
    save_every: int = limited(200, least=1)
    """Steps between saves of last/."""
    keep_every: int | None = limited(None, least=1)
    """Also keep a checkpoint every this many steps, as step-N/. A branch can go on from one."""
    log_with: tuple[str, ...] = ()
    """Trackers of accelerate to log to as well, such as wandb."""
    dry_run: bool = False
    """Print the model's size, FLOPs and memory and the text's first lines, and stop."""
    prepare_only: bool = False
    """Put the text's tokens in the cache, which can be copied to another machine, and stop."""
    allow_future: bool = False
    """Train an edited model even though a position can see the tokens after it."""

    origin: str = field(default="", compare=False)  # Where the values are from. It is no flag.
    branch_of: str = field(default="", compare=False)  # The step-N/ of --resume with --out.

    def __post_init__(self) -> None:
        """However a URL has come here, its secrets go no further."""
        for name in "data", "val_data":
            object.__setattr__(self, name, tuple(map(hide_secrets, getattr(self, name))))
        for name in "tokenizer", "init_from":
            if getattr(self, name):
                object.__setattr__(self, name, hide_secrets(getattr(self, name)))

    @property
    def width(self) -> int:
        usual = ffn_width(self.dim, self.gated, self.ffn_multiplier, self.multiple_of)
        return self.ffn_dim or usual

    @property
    def tokens(self) -> int:
        """How many the whole run trains on."""
        return self.steps * self.batch_size * self.context

    def tokens_to_learn(self, text_bytes: int) -> int:
        """A larger vocabulary has rarer tokens, which a model learns by heart. 1 MB suits 6,144."""
        suitable = 256 * max(2, round(24 * (text_bytes / 1e6) ** 0.75))
        return min(self.vocab_size, suitable) if self.fit_vocab else self.vocab_size

    def within(self, epoch_tokens: float) -> "Settings":
        """With no more steps than --max-epochs allows, and the evaluations of --min-evals."""
        most = (self.max_epochs or math.inf) * epoch_tokens / (self.batch_size * self.context)
        steps, every = math.ceil(min(self.steps, most)), self.eval_every
        if self.min_evals:
            every = min(every, math.ceil(steps / self.min_evals))
        return replace(self, steps=steps, max_epochs=None, eval_every=every, min_evals=None)

    def model_config(self, **changes: Any) -> ModelConfig:
        values = {f.name: getattr(self, f.name) for f in fields(ModelConfig)}
        values["ffn_dim"] = self.width
        return ModelConfig(**values | changes)

    def differences(self, other: "Settings") -> list[str]:
        return [name for name in TYPES if getattr(self, name) != getattr(other, name)]

    def shown(self) -> dict[str, Any]:
        """The values by name."""
        return {name: getattr(self, name) for name in TYPES}

    def fixed(self) -> dict[str, Any]:
        """The values that no resume may change, as JSON gives them back."""
        return json.loads(json.dumps({n: getattr(self, n) for n in TYPES if n not in CHANGEABLE}))

    def to_toml(self) -> str:
        """Without `out` and `minutes`, so that the file repeats these steps in a new folder."""
        values = replace(self, out=None, minutes=None).shown()
        del values["dry_run"], values["prepare_only"]
        kept = {}
        for name, value in values.items():
            if value is not None:
                kept[name] = value
            elif getattr(Settings, name) is not None:  # TOML has no null, so it is spelt out.
                kept[name] = "None"
        return tomli_w.dumps(kept)

    def check_values(self) -> None:
        """Check each setting on its own."""
        names = [*Settings.__annotations__, "config", "resume"]
        for name in names[names.index("ffn_multiplier") :]:  # Those before it are the model's.
            if name in ModelConfig.__annotations__:
                raise UserError(f"rename ModelConfig.{name} in model.py: {flag(name)} is taken")
        check_limits(self)
        for name in TYPES:
            for text in as_tuple(getattr(self, name)):
                if text == "" and name not in ADDED:
                    raise UserError(f"{flag(name)} cannot be empty")
                if isinstance(text, str) and re.search("[\0\ud800-\udfff]", text):
                    raise UserError(f"{flag(name)} {text} is not UTF-8 text; rename it")
        if self.keep_marker and not self.split_on:
            raise UserError("--keep-marker needs --split-on")
        if self.ffn not in FFNS:
            raise UserError(f"--ffn {self.ffn} is not one of {listed(FFNS)}")
        if any(a >= b for a, b in pairwise([0, *self.milestones, 2**64])):
            raise UserError("--milestones must be steps, in rising order")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is not a text encoding") from None

    def check(self) -> None:
        """Check each setting, and that they make a model together."""
        self.check_values()
        if self.dim % (2 * self.heads):
            options = [n for n in divisors(self.dim) if self.dim % (2 * n) == 0 and n <= 128]
            advice = f"--heads can be {listed(options)}" if options else "--dim must be even"
            raise UserError(
                f"--heads {self.heads} does not divide --dim {self.dim} into heads of an even "
                f"size; {advice}"
            )
        if self.heads % self.kv_heads:
            raise UserError(
                f"--kv-heads {self.kv_heads} does not divide --heads {self.heads}; "
                f"it can be {listed(divisors(self.heads))}"
            )
        size, _, scaling = later_fields(self)
        if size is not None and not (0 < size <= 2**12 and size % 2 == 0):
            raise UserError(f"--head-size must be even, and from 2 to 4096, not {size}")
        is_ordered = len(scaling) == 4 and 0 < scaling[1] < scaling[2] < math.inf
        if scaling and not (
            is_ordered and 1 <= scaling[0] < math.inf and 0 < scaling[3] < math.inf
        ):
            raise UserError(
                "--rope-scaling takes a factor of 1 or more, a low and a higher frequency factor, "
                "and the original context, as in 8 1 4 8192"
            )
        if not self.width:
            raise UserError(f"--ffn-multiplier {self.ffn_multiplier} leaves the FFN no width")


TYPES = typing.get_type_hints(Settings)
del TYPES["norm_eps"], TYPES["origin"], TYPES["branch_of"]
ADDED = [name for name in TYPES if name not in Settings.__annotations__]  # in model.py alone
# Groups of settings, by what they decide.
TRAINING_TEXT = {"data", "text_field", "split_on", "keep_marker", "encoding", "max_bytes"}
TEXT = TRAINING_TEXT | {"val_data", "val_bytes", "hold_out"}
# These leave the result alone.
NEUTRAL = {"out", "log_every", "eval_every", "save_every", "keep_every", "log_with", "dry_run"}
NEUTRAL |= {"prepare_only", "allow_future", "micro_batch_size", "min_evals"}
# A resume may change these. The text's settings are checked through the text that they lead to.
CHANGEABLE = TEXT | NEUTRAL | {"steps", "minutes", "milestones", "device", "precision", "compile"}
# A branch may change these too.
OPTIMIZING = {"optimizer", "lr", "embed_lr_share", "momentum", "weight_decay", "clip"}
OPTIMIZING |= {"steps", "warmup", "decay", "milestones"}


def check_limits(values: Any) -> None:
    """Check each number of a dataclass against the limits on its field."""
    for each in fields(values):
        value = getattr(values, each.name)
        if not isinstance(value, int | float):
            continue
        limits = {word: limit for word, limit in each.metadata.items() if word in LIMITS}
        for word, limit in (limits | {"most": limits.get("most", 2**64)}).items():
            if not LIMITS[word](value, limit) or value == -math.inf:
                rule = {"least": "at least", "most": "at most"}.get(word, word)
                raise UserError(f"{flag(each.name)} must be {rule} {limit}, not {value}")


def later_fields(config: Any) -> tuple[int | None, bool, tuple[float, ...]]:
    """`head_size`, `qk_norm` and `rope_scaling`, which the model.py of a stored run may lack."""
    if not hasattr(config, "head_size"):  # A `qk_norm` is then an edit's own.
        return None, False, ()
    return config.head_size, config.qk_norm, config.rope_scaling


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A setting's values, whether it has several or one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_preset(name: str) -> Values:
    path = PRESETS / f"{name}.toml"
    return convert_types(read_toml(path), path)


def read_toml(path: Path) -> Values:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from error
    return {key.replace("-", "_"): value for key, value in values.items()}


def convert_types(values: dict[str, Any], origin: object) -> dict[str, Any]:
    """Settings from a file or a Python call, each in its own type."""
    result = {}
    for name, value in values.items():
        if name not in TYPES:
            raise UserError(f"{origin}: {name} is not a setting{suggestion(name.lower(), TYPES)}")
        try:
            result[name] = _convert(str(value) if name == "size" else value, TYPES[name])
        except TypeError as error:
            shown = hide_secrets(repr(value))
            raise UserError(f"{origin}: {name} must be {error}, not {shown}") from None
    return result


def _convert(value: Any, kind: Any) -> Any:
    family, inner = typing.get_origin(kind), typing.get_args(kind)
    if family in (types.UnionType, typing.Union):
        value = None if value == "None" else value
        return value if type(value) in inner else _convert(value, inner[0])
    if family is tuple:
        return tuple(_convert(item, inner[0]) for item in as_tuple(value))
    if family is Literal:
        if value not in inner:
            raise TypeError(f"one of {listed(inner)}")
        return value
    forms: Any = {str: (str, os.PathLike), int: numbers.Integral, float: numbers.Real}
    if not isinstance(value, forms.get(kind, kind)) or isinstance(value, bool) != (kind is bool):
        raise TypeError(f"of type {kind.__name__}")
    return kind(value)
