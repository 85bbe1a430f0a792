"""A run's folder: what it holds from before, and what training saves to it."""

import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from configs.settings import ADDED, Settings
from data.chat.template import template_of
from data.corpus import Corpus, prepare
from data.files import write_whole
from data.layout import BEST, CONFIG, LAST
from data.messages import UserError, count, note
from legacy import old_names
from legacy.run import OldRun
from model import Llama, ModelConfig
from runtime import hardware, prompts
from runtime.command import command_line, short
from runtime.job import Job
from runtime.store import code
from runtime.store.checkpoint import WEIGHTS, Checkpoint, state_file, weights_digest
from runtime.store.folders import claim
from runtime.store.logs import read_log
from runtime.store.options import (
    check_shape,
    fixed_settings,
    pretrained_tokenizer,
    read_run_settings,
)
from runtime.store.record import (
    check_same_text,
    has_old_reader,
    make_record,
    read_record,
    write_record,
)
from runtime.store.saver import Saver
from runtime.store.tensors import read_both, read_metadata, read_tensors
from runtime.training import trackers
from runtime.training.optimizer import Optimizer
from runtime.training.sampled_softmax import as_scored


def saved_step(run: Path) -> int:
    path = run / LAST / WEIGHTS
    step = read_metadata(path).get("step") if (run / LAST).exists() else 0
    if not isinstance(step, int):
        raise UserError(f"{path} is damaged: it does not say its step")
    return step


def _open_start(settings: Settings, source: str | Path | None, processes: int) -> Checkpoint | None:
    """The checkpoint to start from, after the checks that need no text."""
    start = Checkpoint.open(source) if source else None
    if start:
        check_shape(settings, start.config, source)
    if not settings.prepare_only:
        hardware.check_training_fits(settings, settings.model_config(), processes)
    return start


def _check_enough_text(corpus: Corpus, context: int) -> None:
    if corpus.train.count <= context:
        raise UserError(
            f"the training text has {count(corpus.train.count, 'token')}, too few for "
            f"--context {context}; give more text or a shorter context"
        )
    if corpus.val.scored < 1:
        raise UserError("no text is left to hold out; give more text, or --val-data")


def prepare_start(
    settings: Settings, source: str | Path | None, processes: int, old_reader: bool = False
) -> tuple[Checkpoint | None, Corpus, ModelConfig]:
    """Check that a run could start, and prepare its text, without making a folder."""
    start = _open_start(settings, source, processes)
    tokenizer = start.tokenizer if start else pretrained_tokenizer(settings)
    corpus = prepare(settings, tokenizer, old_reader=old_reader, portable=settings.prepare_only)
    _check_enough_text(corpus, settings.context)
    vocab_size = start.config.vocab_size if start else corpus.tokenizer.size
    return start, corpus, replace(settings.model_config(), vocab_size=vocab_size)


class Run(OldRun):
    """Every process has one, and the first of them writes."""

    def __init__(self, settings: Settings, resume: bool, job: Job, stack: ExitStack):
        """Claim the folder until `stack` closes."""
        self.job, self.writes = job, job.rank == 0
        self.folder = job.ask_first(lambda: claim(settings, resume, stack))
        self.last, self.best = self.folder / LAST, self.folder / BEST
        self.stack, self._saver = stack, Saver()
        stack.callback(self._saver.thread.shutdown)
        with job.together():
            self.load(settings, resume)
        self.best_scores: dict[str, Any] = job.ask_first(self._read_best) if resume else {}

    def load(self, settings: Settings, resume: bool) -> None:
        """Find the step and the checkpoint that training starts from."""
        self.settings, self.step = settings, saved_step(self.folder) if resume else 0
        if self.step > settings.steps:
            raise UserError(f"{self.folder} is at step {self.step}, past --steps {settings.steps}")
        self.metadata = read_metadata(self.last / WEIGHTS) if self.step else {}
        self._earlier = read_record(self.folder) if resume else {}
        self.old_reader = resume and has_old_reader(self._earlier)
        if resume and not self.step:
            self._check_never_saved(settings)
        source = self.last if self.step else settings.init_from
        self.start = _open_start(settings, source, self.job.size)

    def _check_never_saved(self, settings: Settings) -> None:
        logged = max((line["step"] for line in read_log(self.folder)), default=0)
        if self._earlier.get("saved", logged > settings.save_every or logged >= settings.steps):
            again = command_line("train", "--config", short(self.folder / CONFIG))
            raise UserError(
                f"{self.last} is gone, so the run cannot go on; repeat it with: {again}"
            )

    def _read_best(self) -> dict[str, Any]:
        """The step and scores of best/. A damaged one is set aside, so that it blocks nothing."""
        try:
            if self.best.exists():
                Checkpoint.open(self.best)
                metadata = read_both(self.best / WEIGHTS)[1]
                return {name: metadata[name] for name in ("step", "val_loss", "val_bpb")}
        except (UserError, OSError, KeyError) as error:
            aside = self.best.with_name(f"{BEST}-damaged")
            shutil.rmtree(aside, ignore_errors=True)
            note(f"{error}; it is now {self.best.rename(aside).name}/, and {BEST}/ starts afresh")
        return {}

    def restore(self, model_class: type[Llama] = Llama) -> Llama | None:
        """The model of the checkpoint that the run starts from, if there is one."""
        if not self.start:
            return None
        settings = self.settings
        changes = {name: getattr(settings, name) for name in ("dropout", *ADDED)}
        # A published model keeps its longer context.
        changes["context"] = max(settings.context, self.start.config.context)
        # Fine-tuning is how a model gets used to an edit. A resume must be the same model.
        return self.start.load(
            "cpu", model_class, allow_edits=not self.step, seed=settings.seed, **changes
        ).train()

    def check_text(self, corpus: Corpus) -> None:
        _check_enough_text(corpus, self.settings.context)
        if self._earlier:
            # Conversations from another source are other text, not an old run's text read anew.
            renamed = self.settings.data != read_run_settings(self.folder).data
            was_plain = self.start and not template_of(self.start.tokenizer)
            record = self._earlier | ({"reader": 3} if renamed and was_plain else {})
            check_same_text(record, corpus, self.settings)

    def begin(
        self, optimizer: Optimizer, model: Llama | None = None, corpus: Corpus | None = None
    ) -> None:
        """Take what checkpoints are made of, restore the optimizer's state, and record the run."""
        job, settings = self.job, self.settings
        self.optimizer, self.model = optimizer, model or self.model
        self.corpus = corpus or self.corpus
        self.config = replace(settings.model_config(), vocab_size=self.model.config.vocab_size)
        prompts.choose_start(
            self.corpus, settings.tokens, self.start.tokenizer if self.start else None
        )
        with job.together():
            self.settings = replace(
                settings,
                compile=hardware.choose_compile(settings, as_scored(self.config, settings)),
            )
            self.record = make_record(self.config, self.corpus) | {
                "parameters": sum(p.numel() for p in self.model.parameters()),
                "reader": 1 if self.old_reader else 3 if self.corpus.chats else 2,
                "saved": bool(self.step),
                "settings": fixed_settings(settings),
                "code": self._code_versions(),
                "training_code": self._training_code_versions(),
                "init_weights": self._earlier.get("init_weights")
                if self.step
                else weights_digest(settings.init_from),
            }
            rows = hardware.micro_batch(settings, self.config, job.size)
        self.micro_batch = min(job.gather(rows))  # GPUs differ in their free memory.
        if any(other != (self.step, self.record) for other in job.gather((self.step, self.record))):
            raise UserError(
                "the processes differ in their text, model.py or checkpoint; give every machine "
                "the same files, and the run's folder on shared storage"
            )
        with job.together():
            if self.step:
                optimizer.load_named_state(read_tensors(state_file(self.last, self.step)).items())
                if job.accelerator.scaler and self.metadata.get("scaler"):
                    job.accelerator.scaler.load_state_dict(self.metadata["scaler"])
            if self.writes:
                self.record |= hardware.describe(settings.device, job.size) | {
                    "commit": code.commit()
                }
                write_record(self.folder, self.record)
                write_whole(self.folder / CONFIG, self.settings.to_toml())
                code.keep_copy(self.folder, type(self.model))
                trackers.start(job.accelerator, self.settings, self.folder, self.stack)

    def _code_versions(self) -> str:
        """The versions of model.py that the run has trained under, as "stock then 1a2b3c"."""
        now = code.version_of(type(self.model))
        before = self._earlier.get("code", code.STOCK) if self._earlier else now
        if before.endswith(now):
            return before
        # The new code gives the same logits, or the checkpoint would not have loaded.
        if self.best_scores and not self.step:
            raise UserError(f"model.py has changed since {self.folder} began; start a new run")
        note(f"model.py has changed since step {self.step:,}; the run keeps both versions")
        return f"{before} then {now}" if self.step else now

    def _training_code_versions(self) -> str:
        """The same for all the code that decides the run's numbers."""
        now = code.training_digest()
        before = self._earlier.get("training_code", code.UNRECORDED) if self.step else now
        if before.endswith(now):
            return before
        if before != code.UNRECORDED:
            note(f"warning: the code that trains has changed since step {self.step:,}")
        return f"{before} then {now}"

    def replan(self, settings: Settings) -> None:
        """Store a new length. If the disk is full, the next save of last/ tries again."""
        self.settings = settings
        if self.writes:
            with suppress(OSError):
                write_whole(self.folder / CONFIG, settings.to_toml())

    def mark_diverged(self, step: int) -> None:
        self.finish_saving()
        self.job.ask_first(lambda: write_record(self.folder, self.record | {"diverged": step}))

    def save_if_best(self, step: int, scores: dict[str, float], wait: bool = True) -> None:
        metadata = {"step": step, **scores}
        self._saver.wait(BEST)  # Only a save that has succeeded sets the score to beat.
        better = scores["val_loss"] < self.best_scores.get("val_loss", math.inf)
        with self.job.together():
            if better:
                self._save(
                    self.best, metadata, wait, then=lambda: self.best_scores.update(metadata)
                )

    def keep(self, step: int) -> None:
        self._save(self.folder / f"step-{step}", {"step": step}, wait=False)

    def save_last(self, step: int, optimizer: Optimizer, elapsed: float, wait: bool = True) -> None:
        def saved() -> None:
            self.step = step
            if self.writes and not self.record["saved"]:
                self.record["saved"] = True
                write_record(self.folder, self.record)

        if self.settings.seconds_allowed:
            self.replan(self.settings)
        scaler = self.job.accelerator.scaler
        metadata = {"step": step, "elapsed": elapsed, "scaler": scaler and scaler.state_dict()}
        with self.job.together():
            self._save(self.last, metadata, wait, optimizer.named_state(), saved)

    def finish_saving(self) -> None:
        with self.job.together():
            self._saver.wait()

    def _save(
        self,
        folder: Path,
        metadata: dict[str, Any],
        wait: bool,
        state: dict[str, Tensor] | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        if self.writes:
            self._saver.save(folder, self.model, self.corpus.tokenizer, metadata, state, then, wait)
        else:
            then()


__getattr__ = old_names(__name__)
