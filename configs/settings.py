"""Every setting of a training run. The names are the same in TOML files and as flags."""

import difflib
import math
import numbers
import os
import re
import tomllib
import types
import typing
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, make_dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import tomli_w
import tyro

from data.messages import UserError, hide_secrets
from data.settings import DataSettings
from model import FFNS, ModelConfig, ffn_width

PRESETS = Path(__file__).parent
MAX_VOCAB = 2**18
MAX_CONTEXT = 2**20
MAXIMUM = {  # far past any real use; every other number can be at most 2**64
    "vocab_size": MAX_VOCAB,
    "context": MAX_CONTEXT,
    "dim": 2**16,
    "layers": 1024,
    "ffn_dim": 2**20,
    "multiple_of": 2**20,
    "ffn_multiplier": 100,
    "batch_size": 2**16,
    "steps": 10**12,
    "minutes": 10**6,
    "lr": 1e30,
    "weight_decay": 1000,
    "embed_init": 1000,
    "clip": 1e30,
    "rope_theta": 1e30,
}
CHOICES: dict[str, Collection[str]] = {
    "ffn": FFNS.keys(),
    "optimizer": ("muon", "adamw"),
    "device": ("auto", "cuda", "mps", "cpu"),
    "precision": ("auto", "bf16", "fp16", "fp32"),
    "compile": ("auto", "on", "off"),
}
FRACTIONS = {"warmup", "decay", "dropout", "momentum"}
MAY_BE_ZERO = {"seed", "weight_decay", "clip", "embed_init", "negatives", *FRACTIONS}


def one_of(name: str) -> Any:
    return tyro.conf.arg(metavar="{" + ",".join(CHOICES[name]) + "}")


_STOCK_FIELDS = {
    *("vocab_size", "dim", "layers", "heads", "kv_heads", "context", "ffn", "ffn_dim"),
    *("dropout", "tie_embeddings", "rope_theta", "norm_eps"),
}
# Whatever other fields an edit has given ModelConfig are settings too.
ADDED = {f.name: f.default for f in fields(ModelConfig) if f.name not in _STOCK_FIELDS}
_AddedSettings: Any = make_dataclass(
    "_AddedSettings",
    [
        (name, Annotated[kind, tyro.conf.arg(help="From model.py.")], field(default=ADDED[name]))
        for name, kind in typing.get_type_hints(ModelConfig).items()
        if ADDED.get(name, MISSING) is not MISSING
    ],
    frozen=True,
    kw_only=True,
)


@dataclass(frozen=True)
class ModelSettings(_AddedSettings):
    ffn: Annotated[str, one_of("ffn")] = ModelConfig.ffn
    """The feed-forward network. The first five are gated, the others plain."""
    size: str | None = field(default=None, kw_only=True)
    """Parameters, such as 0.5M, 20M or 1B. Picks the shape, vocabulary, batch and steps."""
    dim: int = 144
    """The width of the residual stream. At a multiple of 3, all FFNs have equal parameters."""
    layers: int = 3
    """Transformer blocks."""
    heads: int = 4
    """Query heads."""
    kv_heads: int = 2
    """Key and value heads, from 1 to --heads."""
    context: int = 128
    """Tokens in a training sequence."""
    dropout: float = ModelConfig.dropout
    """Dropout on each block's two outputs."""
    ffn_dim: int | None = ModelConfig.ffn_dim
    """The FFN's width outright. Without it, 4 x dim if plain and 8/3 x dim if gated."""
    ffn_multiplier: float = 1.0
    """Scales the FFN's width before rounding, as in LLaMA."""
    multiple_of: int | None = None
    """Round the FFN's width up to this. Without it, a power of two of at most dim / 32."""
    tie_embeddings: bool = ModelConfig.tie_embeddings
    """Use one matrix for the embedding and the output layer."""
    rope_theta: float = ModelConfig.rope_theta
    """The base of RoPE's wavelengths."""


@dataclass(frozen=True)
class OptimizationSettings:
    steps: int = 500
    """Optimizer steps."""
    minutes: float | None = field(default=None, kw_only=True)
    """Time this machine, and pick the steps and the size that end lowest in this long."""
    batch_size: int = 16
    """Sequences a step, over all processes."""
    micro_batch_size: int | None = None
    """Sequences that a process takes at a time. Without it, as many as suit its memory."""
    optimizer: Annotated[str, one_of("optimizer")] = "muon"
    """Muon for the blocks' matrices with AdamW for the rest, or AdamW alone."""
    lr: float | None = None
    """The peak learning rate. Without it, one that suits the optimizer and --dim."""
    momentum: float = 0.9
    """Muon's momentum."""
    weight_decay: float = 0.1
    """Decoupled weight decay, on matrices only."""
    warmup: float = 0.03
    """The share of the steps over which the learning rate rises."""
    decay: float = 0.6
    """The share of the steps, at the end, over which the learning rate falls towards zero."""
    milestones: tuple[int, ...] = field(default=(), kw_only=True)
    """The steps at which equal parts of the learning-rate schedule end, as --minutes paced them."""
    clip: float = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    embed_init: float = field(default=0.0, kw_only=True)
    """Start the embedding from which tokens stand near which in the text, as vectors of this
    length. 0 leaves it random."""
    negatives: int = field(default=0, kw_only=True)
    """Train with a sampled softmax, over the batch's targets and this many random other tokens.
    0 scores the whole vocabulary, as evaluation always does."""
    seed: int = 0
    """Decides the initial weights, the batches, the negatives and the dropout."""
    init_from: str | None = None
    """Fine-tune this run, checkpoint folder or Hub model, keeping its shape and tokenizer."""
    refresh_embedding: bool = field(default=False, kw_only=True)
    """With --init-from, on a text of twice the run's tokens or more, first move the embedding half
    way to what --embed-init would count from that text."""


@dataclass(frozen=True)
class HardwareSettings:
    device: Annotated[str, one_of("device")] = "auto"
    """auto takes the first of CUDA, MPS and CPU that is there."""
    precision: Annotated[str, one_of("precision")] = "auto"
    """auto is bf16 where it is native, fp16 on older GPUs and otherwise fp32."""
    compile: Annotated[str, one_of("compile")] = "auto"
    """auto uses torch.compile when the run is long enough to repay it."""
    fast: bool = field(default=True, kw_only=True)
    """--no-fast turns off the fast paths, so that only model.py computes."""


@dataclass(frozen=True)
class OutputSettings:
    out: str | None = None
    """The run's folder. Without it, a new one under runs/."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""
    eval_every: int = 100
    """Steps between evaluations, each of which may replace best/."""
    save_every: int = 200
    """Steps between saves of last/."""
    dry_run: bool = False
    """Print the model's size, FLOPs and memory and the text's first lines, and stop."""
    keep_every: int | None = field(default=None, kw_only=True)
    """Also keep a checkpoint every this many steps, as step-N/."""
    log_with: tuple[str, ...] = field(default=(), kw_only=True)
    """Trackers of accelerate to log to as well, such as wandb."""
    prepare_only: bool = field(default=False, kw_only=True)
    """Put the text's tokens in the cache, which can be copied to another machine, and stop."""
    allow_future: bool = field(default=False, kw_only=True)
    """Train an edited model even though a position can see the tokens after it."""


@dataclass(frozen=True)
class Settings(OutputSettings, HardwareSettings, OptimizationSettings, ModelSettings, DataSettings):
    # What is left of --minutes once they have chosen the settings. It is no flag, and not stored.
    seconds_allowed: float | None = field(default=None, kw_only=True, compare=False)

    @property
    def tokens(self) -> int:
        """How many the whole run trains on."""
        return self.steps * self.batch_size * self.context

    def check_values(self) -> None:
        """Check each setting on its own."""
        check_added()
        for name, value in asdict(self).items():
            for text in value if isinstance(value, tuple) else [value]:
                if isinstance(text, str) and re.search("[\0\ud800-\udfff]", text):
                    raise UserError(f"{flag(name)} {text} is not UTF-8 text; rename it")
            if name in ADDED:
                continue
            if name in CHOICES:
                check_choice(name, value)
            elif isinstance(value, int | float) and not isinstance(value, bool):
                check_number(name, value)
        if self.size is not None:
            parse_size(self.size)
        if any(a >= b for a, b in pairwise([0, *self.milestones, 2**64])):
            raise UserError("--milestones must be steps, in rising order")
        if self.split_on == "":
            raise UserError("--split-on cannot be empty")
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
        if self.model_config().ffn_dim == 0:
            raise UserError(f"--ffn-multiplier {self.ffn_multiplier} leaves the FFN no width")

    def model_config(self) -> ModelConfig:
        shared = {f.name: getattr(self, f.name) for f in fields(ModelConfig) if f.name in TYPES}
        config = ModelConfig(**shared)
        derived = ffn_width(self.dim, config.gated, self.ffn_multiplier, self.multiple_of)
        return replace(config, ffn_dim=self.ffn_dim or derived)

    def differences(self, other: "Settings") -> list[str]:
        return [name for name in TYPES if getattr(self, name) != getattr(other, name)]

    def shown(self) -> dict[str, Any]:
        """The values as they are stored and printed, which is without the secrets in URLs."""
        hidden = {n: tuple(map(hide_secrets, getattr(self, n))) for n in ("data", "val_data")}
        return {name: getattr(self, name) for name in TYPES} | hidden

    def to_toml(self) -> str:
        """Without `out`, so that the file repeats the run in a new folder."""
        values = self.shown() | {"out": None, "dry_run": None, "prepare_only": None}
        values |= {name: "None" for name in ADDED if values[name] is None}  # TOML has no null
        return tomli_w.dumps({name: value for name, value in values.items() if value is not None})


TYPES = typing.get_type_hints(Settings)
del TYPES["seconds_allowed"]
# Groups of settings, by what they decide.
TRAINING_TEXT = {"data", "text_field", "split_on", "encoding", "max_bytes"}
TEXT = TRAINING_TEXT | {"val_data", "val_bytes"}
LAYOUT = {"micro_batch_size", *HardwareSettings.__annotations__}  # where and how it computes
OUTPUT = set(OutputSettings.__annotations__)
NEUTRAL = OUTPUT | {"micro_batch_size"}  # These leave a run's result alone.
_TAKEN = {
    *("config", "resume", "model", "vary", "across", "seeds", "lrs", "help", *vars(Settings)),
    *(name for group in Settings.__bases__ for name in group.__annotations__),
}


def check_added() -> None:
    for name, default in ADDED.items():
        if default is MISSING:
            raise UserError(f"ModelConfig.{name} in model.py needs a plain default")
        if name in _TAKEN:
            raise UserError(f"rename ModelConfig.{name} in model.py: {flag(name)} is taken")


def parse_size(size: str) -> float:
    number = size.strip().lower().replace("_", "")
    number = number.replace(",", "") if re.fullmatch(r"\d+(,\d{3})+", number) else number
    with suppress(ValueError):
        unit = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}.get(number[-1:])
        if 1e5 <= (count := float(number[:-1]) * unit if unit else float(number)) <= 1e10:
            return count
    raise UserError(f"--size must be from 0.1M to 10B, written like 500k or 20M, not {size}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def check_choice(name: str, value: str) -> None:
    if value not in CHOICES[name]:
        raise UserError(f"{flag(name)} {value} is not one of {listed(CHOICES[name])}")


def check_number(name: str, value: float) -> None:
    if name in ("dropout", "momentum"):
        good, rule = 0 <= value < 1, "at least 0 and below 1"
    elif name in FRACTIONS:
        good, rule = 0 <= value <= 1, "from 0 to 1"
    elif name in MAY_BE_ZERO:
        good, rule = 0 <= value < math.inf, "0 or more"
    else:
        good, rule = 0 < value < math.inf, "above 0"
    if not good:
        raise UserError(f"{flag(name)} must be {rule}, not {value}")
    if value > (most := MAXIMUM.get(name, 2**64)):
        raise UserError(f"{flag(name)} can be at most {most}")


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_config(name: str | Path) -> dict[str, Any]:
    """The values in a preset or a TOML file, checked against the settings' names and types."""
    path = PRESETS / f"{name}.toml" if name in preset_names() else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{name} is neither a file nor a preset ({listed(preset_names())})")
    return convert_types(read_toml(path), path)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from error


def convert_types(values: dict[str, Any], origin: object) -> dict[str, Any]:
    """Settings from a file or a Python call, each in its own type."""
    result = {}
    for key, value in values.items():
        setting = key.replace("-", "_")
        if setting not in TYPES:
            raise UserError(f"{origin}: {key} is not a setting{suggestion(key.lower(), TYPES)}")
        try:
            value = str(value) if setting == "size" and value is not None else value
            unset = setting in ADDED and value == "None"
            result[setting] = None if unset else _convert(value, TYPES[setting])
        except TypeError as error:
            raise UserError(f"{origin}: {key} must be {error}, not {value!r}") from None
    return result


def _convert(value: Any, kind: Any) -> Any:
    family, inner = typing.get_origin(kind), typing.get_args(kind)
    if family in (types.UnionType, typing.Union):
        return value if type(value) in inner else _convert(value, inner[0])
    if family is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, inner[0]) for item in items)
    if family is typing.Literal:
        if value not in inner:
            raise TypeError(f"one of {listed(inner)}")
        return value
    forms: Any = {str: (str, os.PathLike), int: numbers.Integral, float: numbers.Real}.get(
        kind, kind
    )
    if not isinstance(value, forms) or isinstance(value, bool) != (kind is bool):
        raise TypeError(f"of type {kind.__name__}")
    return kind(value)
