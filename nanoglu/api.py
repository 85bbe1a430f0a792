"""Training and generating from Python, with the settings and checks of the commands."""

from runtime import startup  # noqa: F401  # isort: skip  # It has to come before torch.

import os
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from analysis.comparing.comparison import run_comparison
from analysis.comparing.variants import as_flags
from analysis.inspection import inspect
from analysis.page import Page, make_page
from analysis.summary import describe_without_training
from common.files import read_json
from common.messages import UserError
from common.urls import hide_secrets, without_secrets
from configs.settings import TYPES, Settings, as_tuple, convert_types
from data.batches import Tokens
from data.corpus import tokenize
from data.text import BOUNDARY, describe
from data.tokenizer import Tokenizer
from model import FFNS, Llama, ModelConfig, Variant
from runtime import machine
from runtime.chat import encode_chat
from runtime.evaluation import ByPosition, score
from runtime.generation import Sampling
from runtime.store.checkpoint import Checkpoint
from runtime.store.metrics import Line, OnStep, read_log
from runtime.store.options import choose_settings
from sample import continue_ids, stream
from train import train

__all__ = ["FFNS", "Llama", "ModelConfig", "UserError", "Variant", "compare", "fit", "load"]

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Trained:
    folder: Path
    metrics: list[Line] = field(repr=False)  # the rows of metrics.jsonl

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class Loaded:
    model: Llama = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)

    def generate(
        self,
        prompt: str | list[str] = "",
        max_new_tokens: int = Sampling.max_new_tokens,
        **flags: Any,
    ) -> Any:
        """The prompt and what follows it, as sample.py would print them. A list gives a list."""
        if not isinstance(prompt, str):
            return [self.generate(one, max_new_tokens, **flags) for one in prompt]
        how = _sampling(prompt, max_new_tokens=max_new_tokens, **flags)
        return prompt + "".join(text for _, text in stream(self.model, self.tokenizer, how))

    def score(self, text: str | list[str], per_token: bool = False) -> Any:
        """The figures of eval.py for a document after the start token. A list gives a list.

        `per_token` adds its `token_ids`, and the loss of each as `token_losses`.
        """
        if not isinstance(text, str):
            return [self.score(one, per_token) for one in text]
        if not text:
            raise UserError("there is no text to score")
        settings = Settings(context=min(self.model.config.context, 2048), precision="fp32")
        losses: list[float] = []
        by_position = ByPosition(settings.context)

        def keep(batch: Any, is_scored: Any) -> None:
            by_position(batch, is_scored)
            losses.extend(batch[is_scored].tolist())

        with TemporaryDirectory() as folder:
            (source := Path(folder, "text")).write_bytes(BOUNDARY + text.encode())
            tokenize(source, self.tokenizer, ids := Path(folder, "ids"))
            tokens = Tokens(ids, self.tokenizer.size, describe(source))
            with tokens.file:
                scores = score(self.model, tokens, settings, keep)
                scores["by_position"] = by_position.bands()
                if per_token:
                    scores["token_ids"] = tokens.read(1, tokens.scored).tolist()
                    scores["token_losses"] = losses
                return scores

    def chat(self, messages: str | list[dict[str, str]], **how: Any) -> str:
        """The answer to a question, or to messages with a role and a content each."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        sampling = _sampling("", **how)
        ids = encode_chat(self.tokenizer, turns, self.model.config.context, sampling.max_new_tokens)
        return "".join(continue_ids(self.model, self.tokenizer, ids, sampling))

    def explain(self, text: str, beside: "Loaded | None" = None) -> Page:
        """The page of eval.py --explain. A notebook shows it, and its `html` is a whole file."""
        other = (inspect(beside.model, beside.tokenizer, text), "the other") if beside else None
        return make_page(inspect(self.model, self.tokenizer, text), "this model", other)


def _sampling(prompt: str, stop: str | Sequence[str] = (), **how: Any) -> Sampling:
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    sampling = Sampling(prompt, stop=stops, num_samples=1, **how)
    sampling.check()
    return sampling


def fit(
    *,
    model: type[Llama] = Llama,
    config: Place | None = None,
    resume: Place | None = None,
    on_step: OnStep | None = None,
    **flags: Any,
) -> Trained | None:
    """Train as train.py does, with any of its flags as a keyword.

    `on_step(step, figures)` follows each logged step, in place of the progress bar.
    With `dry_run` or `prepare_only` it returns nothing.
    """
    _check_class(model)
    given = convert_types(flags, "nanoglu.fit")
    if given.get("data") == ():  # It is what a glob gives that matches nothing.
        raise UserError("data is empty; leave it out to train on Python's standard library")
    start = {"config": config, "resume": resume}
    given |= {name: os.fspath(place) for name, place in start.items() if place}
    with _leaving_no_trace():
        settings, resuming = choose_settings(given)
        if settings.dry_run or settings.prepare_only:
            print(describe_without_training(settings))
            return None
        run = train(settings, resuming, _when_logged(on_step) if on_step else None, model)
    return Trained(run.folder.absolute(), read_log(run.folder))


def _when_logged(on_step: OnStep) -> OnStep:
    def call(step: int, figures: Line) -> None:
        if figures:
            on_step(step, figures)

    return call


def compare(
    *runs: Place,
    model: type[Llama] | Sequence[type[Llama]] = Llama,
    processes: int = 1,
    **flags: Any,
) -> dict[str, Any] | None:
    """Compare as compare.py does, and return its results.json with the `folder` added.

    A list of values, or of models, gives a variant for each. `vary` and `across` also take dicts of
    such lists. Other processes would not have this program's code, so it takes none unasked.
    """
    models = as_tuple(model)
    for each in models:
        _check_class(each)
    given = {name: value for name, value in flags.items() if value is not None}
    for option in "vary", "across":
        if isinstance(given.get(option), dict):
            given[option] = [_spec(name, values) for name, values in given[option].items()]
    for name, value in list(given.items()):
        takes_one = name in TYPES and typing.get_origin(TYPES[name]) is not tuple
        if isinstance(value, list | tuple) and takes_one and name != "ffn":
            given["vary"] = [*as_tuple(given.get("vary", ())), _spec(name, given.pop(name))]
    argv = [os.fspath(run) for run in runs]
    argv += as_flags(given if runs else given | {"processes": processes})
    with _leaving_no_trace():
        results = run_comparison(without_secrets(argv), models)
    return read_json(results) | {"folder": results.parent.absolute()} if results else None


def _spec(name: str, values: Any) -> str:
    return f"{name}={','.join(hide_secrets(str(value)) for value in as_tuple(values))}"


def load(
    path: Place,
    *,
    model: type[Llama] = Llama,
    device: str = "auto",
    allow_edits: bool = False,
    trust_code: bool = False,
) -> Loaded:
    """Open a run (meaning its best/), a checkpoint folder or a Hub name.

    `trust_code` runs the model.py that it carries, in place of ours and of `model`.
    """
    _check_class(model)
    checkpoint = Checkpoint.open(os.fspath(path), trust_code)
    opened = checkpoint.load(machine.choose_device(device), model, allow_edits=allow_edits)
    return Loaded(opened, checkpoint.tokenizer)


def _check_class(model: object) -> None:
    if not (isinstance(model, type) and issubclass(model, Llama)):
        raise UserError("model= takes a subclass of nanoglu.Llama: the class, not an instance")


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Put back what training sets for the whole process."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    shared = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    kept = [(state, dict(state)) for state in (*shared, os.environ)]
    strict = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    precision, threads = torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
        if precision == "none":  # It was not the caller's, so training may have turned TF32 on.
            torch.backends.cuda.matmul.allow_tf32 = False
            torch.backends.cuda.matmul.fp32_precision = precision
        torch.set_num_threads(threads)
        for state, values in kept:
            for name in state.keys() - values.keys():
                del state[name]
            state.update(values)
