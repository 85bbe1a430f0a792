"""A run's folder: who may write to it, where training starts from, and what it keeps."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from configs.settings import Settings
from data._layout import BEST, BOARD, CONFIG, LAST, LOCK, LOG, PLOT
from data.corpus import Corpus, prepare
from data.files import write_whole
from data.messages import UserError, count
from model import Llama, ModelConfig
from runtime import hardware
from runtime.command import command_line, short
from runtime.job import Job
from runtime.store import checkpoint
from runtime.store.checkpoint import WEIGHTS, Checkpoint
from runtime.store.record import check_same_text, make_record, read_record, write_record
from runtime.training.optimizer import Optimizer
from runtime.training.options import check_shape

RUN_FILES = (CONFIG, LOG, BEST, LAST, BOARD, PLOT)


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
    settings: Settings, source: str | Path | None, processes: int
) -> tuple[Checkpoint | None, Corpus, ModelConfig]:
    """The checkpoint to start from, the text and the model's shape, if the run can work."""
    start = Checkpoint.open(source) if source else None
    if start:
        check_shape(settings, start.config, source)
    hardware.check_training_fits(settings, settings.model_config(), processes)
    corpus = prepare(settings, start.tokenizer if start else None)
    if corpus.train.count <= settings.context:
        raise UserError(
            f"the training text has {count(corpus.train.count, 'token')}, too few for "
            f"--context {settings.context}; give more text or a shorter context"
        )
    if corpus.val.count < 2:
        raise UserError("no text is left to hold out; give more text, or --val-data")
    vocab_size = start.config.vocab_size if start else corpus.tokenizer.size
    return start, corpus, replace(settings.model_config(), vocab_size=vocab_size)


class Run:
    """Every process has one, and the first of them writes."""

    def __init__(self, settings: Settings, resume: bool, job: Job, stack: ExitStack):
        """Claim the folder until `stack` closes, prepare the text and build or load the model."""
        self.job, self.writes = job, job.rank == 0
        self.folder = job.ask_first(lambda: claim(settings, resume, stack))
        self.last, self.best = self.folder / LAST, self.folder / BEST
        with job.together():
            self.load(settings, resume)
        start = self.step, self.record, self.micro_batch
        if any(other != start for other in job.gather(start)):
            raise UserError(
                "the processes differ in their text, checkpoint or memory; give every machine the "
                "same text, the run's folder on shared storage, and one --micro-batch-size"
            )

    def load(self, settings: Settings, resume: bool) -> None:
        self.step = saved_step(self.folder) if resume else 0
        if self.step > settings.steps:
            raise UserError(f"{self.folder} is at step {self.step}, past --steps {settings.steps}")
        self.facts = checkpoint.read_facts(self.last / WEIGHTS) if self.step else {}
        has_best = resume and self.best.exists()
        self.best_facts = checkpoint.read_facts(self.best / WEIGHTS) if has_best else {}

        source = self.last if self.step else settings.init_from
        start, self.corpus, self.config = prepare_start(settings, source, self.job.size)
        if resume:
            check_same_text(read_record(self.folder), self.corpus, settings)
        self.record = make_record(self.config, self.corpus)
        self.micro_batch = hardware.micro_batch(settings, self.config, self.job.size)
        self.settings = replace(settings, compile=hardware.choose_compile(settings, self.config))
        if start:  # a published model keeps its longer context
            context = max(settings.context, start.config.context)
            self.model = start.load(context=context, dropout=settings.dropout).train()
        else:
            self.model = Llama(self.config, settings.seed)

    def begin(self, optimizer: Optimizer) -> None:
        """Take up the optimizer's and the fp16 scaler's saved state, and record the settings."""
        with self.job.together():
            if self.step:
                state = checkpoint.read_tensors(checkpoint.state_file(self.last, self.step))
                optimizer.load_named_state(state.items())
                if self.job.accelerator.scaler and self.facts["scaler"]:
                    self.job.accelerator.scaler.load_state_dict(self.facts["scaler"])
            if self.writes:
                write_record(self.folder, self.record)
                write_whole(self.folder / CONFIG, self.settings.to_toml())

    def mark_diverged(self, step: int) -> None:
        self.job.ask_first(lambda: write_record(self.folder, self.record | {"diverged": step}))

    def save_if_best(self, step: int, scores: dict[str, float]) -> None:
        if self.writes and scores["val_loss"] < self.best_facts.get("val_loss", math.inf):
            self.best_facts = {"step": step, **scores}
            checkpoint.save(self.best, self.model, self.corpus.tokenizer, self.best_facts)

    def save_last(self, step: int, optimizer: Optimizer, elapsed: float) -> None:
        if self.writes:
            scaler = self.job.accelerator.scaler
            facts = {"step": step, "elapsed": elapsed, "scaler": scaler and scaler.state_dict()}
            state = optimizer.named_state()
            checkpoint.save(self.last, self.model, self.corpus.tokenizer, facts, state)
        self.step = step
