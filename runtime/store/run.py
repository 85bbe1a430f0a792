"""A run: where its training starts from, and what it keeps."""

import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from analysis.logs import read_log
from configs.settings import Settings
from data._layout import BEST, CONFIG, LAST
from data.corpus import Corpus, prepare
from data.files import write_whole
from data.messages import UserError, count, note
from model import Llama, ModelConfig
from runtime import _prompts, hardware
from runtime.command import command_line, short
from runtime.job import Job
from runtime.store import _code, checkpoint
from runtime.store._folders import RUN_FILES, claim, locked, new_folder  # noqa: F401
from runtime.store._saver import Saver
from runtime.store.checkpoint import WEIGHTS, Checkpoint
from runtime.store.record import (
    _has_old_reader,
    check_same_text,
    make_record,
    read_record,
    write_record,
)
from runtime.training import _embedding, _trackers
from runtime.training.optimizer import Optimizer
from runtime.training.options import _fixed, _lent_tokenizer, check_shape


def saved_step(run: Path) -> int:
    path = run / LAST / WEIGHTS
    step = checkpoint.read_facts(path).get("step") if (run / LAST).exists() else 0
    if not isinstance(step, int):
        raise UserError(f"{path} is damaged: it does not say its step")
    return step


def prepare_start(
    settings: Settings, source: str | Path | None, processes: int, old_reader: bool = False
) -> tuple[Checkpoint | None, Corpus, ModelConfig]:
    """The checkpoint to start from, the text and the model's shape, if the run can work."""
    start = Checkpoint.open(source) if source else None
    if start:
        check_shape(settings, start.config, source)
    if not settings.prepare_only:
        hardware.check_training_fits(settings, settings.model_config(), processes)
    lent = start.tokenizer if start else _lent_tokenizer(settings)
    corpus = prepare(settings, lent, old_reader=old_reader, portable=settings.prepare_only)
    if corpus.train.count <= settings.context:
        raise UserError(
            f"the training text has {count(corpus.train.count, 'token')}, too few for "
            f"--context {settings.context}; give more text or a shorter context"
        )
    if corpus.val.scored < 1:
        raise UserError("no text is left to hold out; give more text, or --val-data")
    vocab_size = start.config.vocab_size if start else corpus.tokenizer.size
    return start, corpus, replace(settings.model_config(), vocab_size=vocab_size)


class Run:
    """Every process has one, and the first of them writes."""

    def __init__(self, settings: Settings, resume: bool, job: Job, stack: ExitStack):
        """Claim the folder until `stack` closes, and prepare the text."""
        self.job, self.writes = job, job.rank == 0
        self.folder = job.ask_first(lambda: claim(settings, resume, stack))
        self.last, self.best = self.folder / LAST, self.folder / BEST
        self.micro_batch: int
        self._stack, self._saver = stack, Saver()
        stack.callback(self._saver.thread.shutdown)
        with job.together():
            self.load(settings, resume)
        self.micro_batch = min(job.gather(self.micro_batch))  # GPUs differ in their free memory
        self.best_facts: dict[str, Any] = job.ask_first(self._sound_best) if resume else {}

    def load(self, settings: Settings, resume: bool) -> None:
        self.step = saved_step(self.folder) if resume else 0
        if self.step > settings.steps:
            raise UserError(f"{self.folder} is at step {self.step}, past --steps {settings.steps}")
        self.facts = checkpoint.read_facts(self.last / WEIGHTS) if self.step else {}
        self._earlier = read_record(self.folder) if resume else {}
        if resume and not self.step:
            self._check_never_saved(settings)
        source = self.last if self.step else settings.init_from
        old = resume and _has_old_reader(self._earlier)
        self.start, self.corpus, self.config = prepare_start(settings, source, self.job.size, old)
        if resume:
            check_same_text(self._earlier, self.corpus, settings)
        self.record = make_record(self.config, self.corpus)
        self.record |= {
            "reader": 1 if old else 2,
            "saved": bool(self.step),
            "settings": _fixed(settings),
        }
        _prompts.learn(self.corpus, settings.tokens, self.start.tokenizer if self.start else None)
        self.micro_batch = hardware.micro_batch(settings, self.config, self.job.size)
        self.settings = replace(settings, compile=hardware.choose_compile(settings, self.config))

    def _check_never_saved(self, settings: Settings) -> None:
        logged = max((line["step"] for line in read_log(self.folder)), default=0)
        if self._earlier.get("saved", logged > settings.save_every or logged >= settings.steps):
            again = command_line("train", "--config", short(self.folder / CONFIG))
            raise UserError(
                f"{self.last} is gone, so the run cannot go on; repeat it with: {again}"
            )

    def _sound_best(self) -> dict[str, Any]:
        try:
            if self.best.exists():
                Checkpoint.open(self.best)
                facts = checkpoint.read_both(self.best / WEIGHTS)[1]
                return {name: facts[name] for name in ("step", "val_loss", "val_bpb")}
        except (UserError, OSError, KeyError) as error:
            aside = self.best.with_name(f"{BEST}-damaged")
            shutil.rmtree(aside, ignore_errors=True)
            note(f"{error}; it is now {self.best.rename(aside).name}/, and {BEST}/ starts afresh")
        return {}

    def restore(self, model_class: type[Llama] = Llama) -> Llama | None:
        """The model of the checkpoint that the run starts from, if there is one."""
        if not self.start:
            return None
        # A published model keeps its longer context.
        context = max(self.settings.context, self.start.config.context)
        return self.start.load(
            "cpu", model_class, context=context, dropout=self.config.dropout
        ).train()

    def _new_model(self, model_class: type[Llama] = Llama) -> Llama:
        settings = self.settings
        model = _code.build(model_class, self.config, settings.seed)
        if settings.embed_init:
            _embedding.start_from_text(model, self.corpus.train, settings.embed_init, settings.seed)
        return model

    @cached_property
    def model(self) -> Llama:
        """Unless `train` has set it."""
        return self.restore() or self._new_model()

    def _record_model(self) -> None:
        self.record["parameters"] = sum(p.numel() for p in self.model.parameters())
        code = _code.version_of(type(self.model))
        before = self._earlier.get("code", _code.STOCK) if self._earlier else code
        if not before.endswith(code):  # its logits are the same, or it would not have loaded
            if self.best_facts and not self.step:
                raise UserError(f"model.py has changed since {self.folder} began; start a new run")
            note(f"model.py has changed since step {self.step:,}; the run keeps both versions")
            before = f"{before} then {code}" if self.step else code
        self.record["code"] = before
        self.job.expect_unused_parameters(code != _code.STOCK)

    def begin(self, optimizer: Optimizer) -> None:
        """Take up the optimizer's and the fp16 scaler's saved state, and record the settings."""
        self._record_model()
        start = self.step, self.record
        if any(other != start for other in self.job.gather(start)):
            raise UserError(
                "the processes differ in their text, model.py or checkpoint; give every machine "
                "the same files, and the run's folder on shared storage"
            )
        with self.job.together():
            if self.step:
                state = checkpoint.read_tensors(checkpoint.state_file(self.last, self.step))
                optimizer.load_named_state(state.items())
                if self.job.accelerator.scaler and self.facts.get("scaler"):
                    self.job.accelerator.scaler.load_state_dict(self.facts["scaler"])
            if self.writes:
                self.record |= hardware._describe(self.settings.device, self.job.size)
                write_record(self.folder, self.record)
                write_whole(self.folder / CONFIG, self.settings.to_toml())
                _code.keep_copy(self.folder, type(self.model))
                _trackers.start(self.job.accelerator, self.settings, self.folder, self._stack)

    def mark_diverged(self, step: int) -> None:
        self.finish_saving()
        self.job.ask_first(lambda: write_record(self.folder, self.record | {"diverged": step}))

    def save_if_best(self, step: int, scores: dict[str, float], wait: bool = True) -> None:
        if scores["val_loss"] < self.best_facts.get("val_loss", math.inf):
            self.best_facts = {"step": step, **scores}
            self._save(self.best, self.best_facts, wait)

    def keep(self, step: int) -> None:
        self._save(self.folder / f"step-{step}", {"step": step}, wait=False)

    def save_last(self, step: int, optimizer: Optimizer, elapsed: float, wait: bool = True) -> None:
        def saved() -> None:
            self.step = step
            if self.writes and not self.record["saved"]:
                self.record["saved"] = True
                write_record(self.folder, self.record)

        scaler = self.job.accelerator.scaler
        facts = {"step": step, "elapsed": elapsed, "scaler": scaler and scaler.state_dict()}
        self._save(self.last, facts, wait, optimizer.named_state(), saved)
        if not self.writes:
            saved()

    def finish_saving(self) -> None:
        with self.job.together():
            self._saver.wait()

    def _save(
        self,
        folder: Path,
        facts: dict[str, Any],
        wait: bool,
        state: dict[str, Tensor] | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        with self.job.together():
            if self.writes:
                self._saver.save(
                    folder, self.model, self.corpus.tokenizer, facts, state, then, wait
                )
