"""A run's folder: who may write to it, where training starts from, and what it keeps."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from configs.settings import Settings
from data.corpus import Corpus, prepare
from data.files import write_whole
from data.messages import UserError, count
from model import Llama
from runtime import checkpoint, hardware
from runtime.checkpoint import WEIGHTS, Checkpoint
from runtime.command import command_line, short
from runtime.job import Job
from runtime.optimizer import Optimizer
from runtime.options import check_shape

RUN_FILES = ("config.toml", "metrics.jsonl", "best", "last", "tensorboard", "loss.png")


def new_folder(stem: str) -> Path:
    for number in itertools.count(1):
        folder = Path("runs", f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        if not folder.parent.is_dir():
            raise UserError("runs is a file here; name a folder with --out")
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other trainers out of a folder, and remove it again if nothing was written."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is training in {folder}") from None
    try:
        yield
    finally:
        lock.release()
        if not any(path.name != ".lock" for path in folder.iterdir()):
            (folder / ".lock").unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def check_same_text(before: dict[str, Any], corpus: Corpus, settings: Settings) -> None:
    def amount(text: dict[str, Any]) -> str:
        size, documents = count(text["size"], "byte"), count(text["documents"], "document")
        return f"{size} in {documents} (hash {text['digest'][:8]})"

    for name, now in texts_of(corpus).items():
        if now != before[name]:
            names = settings.val_data if name == "held-out" and settings.val_data else settings.data
            raise UserError(
                f"the {name} text from {', '.join(names) or 'the standard library'} has changed: "
                f"it was {amount(before[name])} and is {amount(now)}"
            )


def texts_of(corpus: Corpus) -> dict[str, Any]:
    return {"training": asdict(corpus.train.text), "held-out": asdict(corpus.val.text)}


class Run:
    """Every process has one, and the first of them writes."""

    def __init__(self, settings: Settings, resume: bool, job: Job, stack: ExitStack):
        """Claim the folder until `stack` closes, prepare the text and build or load the model."""
        self.job, self.writes = job, job.rank == 0
        folder = Path(settings.out or "").expanduser()
        with job.together():
            if self.writes:
                folder = folder if settings.out else new_folder(settings.ffn)
                stack.enter_context(locked(folder))
                if not resume and any((folder / name).exists() for name in RUN_FILES):
                    raise UserError(
                        f"{folder} already holds a run; choose another --out, or continue it "
                        f"with: {command_line('train', '--resume', short(folder))}"
                    )
        self.folder: Path = job.gather(folder)[0]
        self.last, self.best = self.folder / "last", self.folder / "best"
        with job.together():
            self.load(settings, resume and self.last.exists())
        start = self.step, texts_of(self.corpus), self.corpus.tokenizer.digest, self.micro_batch
        if any(other != start for other in job.gather(start)):
            raise UserError(
                "the processes differ in their text, checkpoint or memory; give every machine the "
                "same text, the run's folder on shared storage, and one --micro-batch-size"
            )

    def load(self, settings: Settings, from_last: bool) -> None:
        source = self.last if from_last else settings.init_from
        start = Checkpoint.open(source) if source else None
        self.facts = checkpoint.read_facts(self.last / WEIGHTS) if from_last else {}
        self.step: int = self.facts.get("step", 0)
        if self.step > settings.steps:
            raise UserError(f"{self.folder} is at step {self.step}, past --steps {settings.steps}")
        if start:
            check_shape(settings, start.config, source)
        has_best = self.writes and self.best.exists()
        self.best_facts = checkpoint.read_facts(self.best / WEIGHTS) if has_best else {}
        hardware.check_training_fits(settings, settings.model_config(), self.job.size)

        self.corpus = corpus = prepare(settings, start.tokenizer if start else None)
        if earlier := self.facts or self.best_facts:
            check_same_text(earlier["texts"], corpus, settings)
        if corpus.train.count <= settings.context:
            raise UserError(
                f"the training text has {count(corpus.train.count, 'token')}, too few for "
                f"--context {settings.context}; give more text or a shorter context"
            )
        if corpus.val.count < 2:
            raise UserError("no text is left to hold out; give more text, or --val-data")

        vocab_size = start.config.vocab_size if start else corpus.tokenizer.size
        self.config = replace(settings.model_config(), vocab_size=vocab_size)
        self.micro_batch = hardware.micro_batch(settings, self.config, self.job.size)
        self.settings = replace(settings, compile=hardware.choose_compile(settings, self.config))
        if start:  # a published model keeps its longer context
            context = max(settings.context, start.config.context)
            self.model = start.load(context=context, dropout=settings.dropout).train()
        else:
            self.model = Llama(self.config, settings.seed)

    def restore(self, optimizer: Optimizer) -> None:
        """Take up the optimizer's and the fp16 scaler's saved state, and record the settings."""
        with self.job.together():
            if self.step:
                state = checkpoint.read_tensors(checkpoint.state_file(self.last, self.step))
                optimizer.load_named_state(state.items())
                if self.job.accelerator.scaler and self.facts["scaler"]:
                    self.job.accelerator.scaler.load_state_dict(self.facts["scaler"])
            if self.writes:
                write_whole(self.folder / "config.toml", self.settings.to_toml())

    def save_if_best(self, step: int, scores: dict[str, float]) -> None:
        if scores["val_loss"] < self.best_facts.get("val_loss", math.inf):
            self.best_facts = {"step": step, **scores, "texts": texts_of(self.corpus)}
            self.save(self.best, self.best_facts)

    def save_last(self, step: int, optimizer: Optimizer, elapsed: float) -> None:
        scaler = self.job.accelerator.scaler
        facts = {"step": step, "elapsed": elapsed, "texts": texts_of(self.corpus)}
        self.save(
            self.last, facts | {"scaler": scaler and scaler.state_dict()}, optimizer.named_state()
        )
        self.step = step

    def save(
        self, folder: Path, facts: dict[str, Any], state: dict[str, torch.Tensor] | None = None
    ) -> None:
        if self.writes:
            checkpoint.save(folder, self.model, self.corpus.tokenizer, facts, state)
