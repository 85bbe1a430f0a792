"""A run's folder: who may write to it, where training starts from, and what it keeps."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from configs.settings import Settings
from data._layout import BEST, BOARD, CODE, CONFIG, LAST, LOCK, LOG, PLOT
from data.corpus import Corpus, prepare
from data.files import write_whole
from data.messages import UserError, count, note
from model import Llama, ModelConfig
from runtime import _prompts, hardware
from runtime.command import command_line, short
from runtime.job import Job
from runtime.store import _code, checkpoint
from runtime.store.checkpoint import WEIGHTS, Checkpoint
from runtime.store.record import (
    _has_old_reader,
    check_same_text,
    make_record,
    read_record,
    write_record,
)
from runtime.training.optimizer import Optimizer
from runtime.training.options import _lent_tokenizer, check_shape

RUN_FILES = (CONFIG, LOG, BEST, LAST, BOARD, PLOT, CODE)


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
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is training in {folder}") from None
    try:
        yield
    finally:
        lock.release()
        if not any(path.name != LOCK for path in folder.iterdir()):
            (folder / LOCK).unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def claim(settings: Settings, resume: bool, stack: ExitStack) -> Path:
    folder = Path(settings.out).expanduser() if settings.out else new_folder(settings.ffn)
    stack.enter_context(locked(folder))
    if not resume and any((folder / name).exists() for name in RUN_FILES):
        raise UserError(
            f"{folder} already holds a run; choose another --out, or continue it with: "
            + command_line("train", "--resume", short(folder))
        )
    return folder


def saved_step(run: Path) -> int:
    return checkpoint.read_facts(run / LAST / WEIGHTS)["step"] if (run / LAST).exists() else 0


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
        with job.together():
            self.load(settings, resume)

    def load(self, settings: Settings, resume: bool) -> None:
        self.step = saved_step(self.folder) if resume else 0
        if self.step > settings.steps:
            raise UserError(f"{self.folder} is at step {self.step}, past --steps {settings.steps}")
        self.facts = checkpoint.read_facts(self.last / WEIGHTS) if self.step else {}
        has_best = resume and self.best.exists()
        self.best_facts = checkpoint.read_facts(self.best / WEIGHTS) if has_best else {}

        source = self.last if self.step else settings.init_from
        self._earlier = read_record(self.folder) if resume else {}
        old = resume and _has_old_reader(self._earlier)
        self.start, self.corpus, self.config = prepare_start(settings, source, self.job.size, old)
        if resume:
            check_same_text(self._earlier, self.corpus, settings)
        self.record = make_record(self.config, self.corpus) | {"reader": 1 if old else 2}
        _prompts.learn(self.corpus, settings.tokens, self.start.tokenizer if self.start else None)
        self.micro_batch = hardware.micro_batch(settings, self.config, self.job.size)
        self.settings = replace(settings, compile=hardware.choose_compile(settings, self.config))

    def restore(self, model_class: type[Llama] = Llama) -> Llama | None:
        """The model of the checkpoint that the run starts from, if there is one."""
        if not self.start:
            return None
        # A published model keeps its longer context.
        context = max(self.settings.context, self.start.config.context)
        return self.start.load(
            "cpu", model_class, context=context, dropout=self.config.dropout
        ).train()

    @cached_property
    def model(self) -> Llama:
        """Unless `train` has set it."""
        return self.restore() or _code.build(Llama, self.config, self.settings.seed)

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
        start = self.step, self.record, self.micro_batch
        if any(other != start for other in self.job.gather(start)):
            raise UserError(
                "the processes differ in their text, model.py, checkpoint or memory; give every "
                "machine the same files, the run's folder on shared storage, and one "
                "--micro-batch-size"
            )
        with self.job.together():
            if self.step:
                state = checkpoint.read_tensors(checkpoint.state_file(self.last, self.step))
                optimizer.load_named_state(state.items())
                if self.job.accelerator.scaler and self.facts["scaler"]:
                    self.job.accelerator.scaler.load_state_dict(self.facts["scaler"])
            if self.writes:
                write_record(self.folder, self.record)
                write_whole(self.folder / CONFIG, self.settings.to_toml())
                _code.keep_copy(self.folder, type(self.model))

    def mark_diverged(self, step: int) -> None:
        self.job.ask_first(lambda: write_record(self.folder, self.record | {"diverged": step}))

    def save_if_best(self, step: int, scores: dict[str, float]) -> None:
        if scores["val_loss"] < self.best_facts.get("val_loss", math.inf):
            self.best_facts = {"step": step, **scores}
            self._save(self.best, self.best_facts)

    def save_last(self, step: int, optimizer: Optimizer, elapsed: float) -> None:
        scaler = self.job.accelerator.scaler
        facts = {"step": step, "elapsed": elapsed, "scaler": scaler and scaler.state_dict()}
        self._save(self.last, facts, optimizer.named_state())
        self.step = step

    def _save(self, folder: Path, facts: dict, state: dict[str, Tensor] | None = None) -> None:
        with self.job.together():
            if self.writes:
                checkpoint.save(folder, self.model, self.corpus.tokenizer, facts, state)
