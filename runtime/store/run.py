"""A run is a folder: its lock, its settings and record, its log and its checkpoints."""

import errno
import itertools
import json
import math
import re
import shutil
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.optim import Optimizer

from configs.settings import ADDED, TEXT, TYPES, Settings, convert_types, flag, read_toml
from data.corpus import Corpus, prepare, prepare_again
from data.files import (
    BEST,
    BOARD,
    CONFIG,
    LAST,
    LOCK,
    LOG,
    PLOT,
    RECORD,
    SAMPLES,
    keep,
    parsing,
    read_json,
    write_whole,
)
from data.messages import (
    HAS_ANALYSIS,
    UserError,
    command_line,
    is_out_of_memory,
    listed,
    note,
    note_once,
    short,
)
from model import FFNS, Llama
from runtime import machine
from runtime.generation import choose_start
from runtime.optimizer import pack_state, unpack_state
from runtime.shortcuts import as_scored
from runtime.store import checkpoint
from runtime.store.checkpoint import WEIGHTS, Checkpoint

Line = dict[str, Any]  # a line of metrics.jsonl
OnStep = Callable[[int, Line], object]  # It gets each step's number, and its line if it logged one.
RUN_FILES = CONFIG, LOG, BEST, LAST, BOARD, PLOT


class Diverged(UserError):
    """The loss is no longer finite."""


class Run:
    """Every process of a job has one, and the first of them writes."""

    def __init__(self, settings: Settings, resume: bool, job: machine.Job, stack: ExitStack):
        """Lock the folder until `stack` closes, and find the checkpoint to `start` from."""
        self.settings, self.job, self.stack, self.writes = settings, job, stack, job.rank == 0
        self.folder = job.ask_first(lambda: claim(settings, resume, stack))
        with job.together():
            self.earlier = read_record(self.folder) if resume else {}
            self.step = self.saved = saved_step(self.folder) if resume else 0
            if self.step > settings.steps:
                raise UserError(
                    f"{self.folder} is at step {self.step}, past --steps {settings.steps}"
                )
            if resume and not self.step:
                logged = max((line["step"] for line in read_log(self.folder)), default=0)
                if self.earlier.get("saved", logged > min(settings.save_every, settings.steps - 1)):
                    again = command_line("train", "--config", short(self.folder / CONFIG))
                    raise UserError(f"{self.folder / LAST} is gone; repeat the run with: {again}")
            source = self.folder / LAST if self.step else settings.init_from
            self.start = Checkpoint.open(source) if source else None
            if self.start:
                self.start.check_shape(settings)
            machine.micro_batch_size(settings, settings.model_config(), job.size)
        self.best: Line = job.ask_first(self._read_best) if resume else {}  # its step and scores
        self.signal, self.diff = 0, ""

    def _read_best(self) -> Line:
        """A damaged best/ is set aside, so that it blocks nothing."""
        try:
            if (best := self.folder / BEST).exists():
                Checkpoint.open(best)
                metadata = checkpoint.read_tensors(best / WEIGHTS)[1]
                return {name: metadata[name] for name in ("step", "val_loss", "val_bpb")}
        except (UserError, OSError, KeyError) as error:
            shutil.rmtree(aside := best.with_name(f"{BEST}-damaged"), ignore_errors=True)
            note(f"{error}; it is now {best.rename(aside).name}/, and {BEST}/ starts afresh")
        return {}

    def prepare_text(self) -> Corpus:
        base = self.start.tokenizer if self.start else None
        tokenizer = base or checkpoint.named_tokenizer(self.settings)
        if self.earlier:  # Text that is named anew is read, to see that it is the same.
            reread = bool(TEXT & {*self.settings.differences(read_run_settings(self.folder))})
            corpus = prepare_again(self.settings, tokenizer, self.earlier, reread)
        else:
            corpus = prepare(self.settings, tokenizer)
        self.settings = corpus.fit(self.settings)
        choose_start(corpus, self.settings.tokens, base)
        return corpus

    def begin(self, corpus: Corpus, model: Llama, optimizer: Optimizer) -> None:
        """Keep the parts, to save them. Restore the optimizer's state, and record the run."""
        self.corpus, self.model, self.optimizer = corpus, model, optimizer
        job, settings, scaler = self.job, self.settings, self.job.accelerator.scaler
        self.config = settings.model_config(vocab_size=model.config.vocab_size)
        self.flops_per_token = as_scored(settings, self.config.vocab_size).flops_per_token
        with job.together():
            compiled = machine.choose_compile(settings, self.flops_per_token)
            self.settings, self.record = replace(settings, compile=compiled), self._make_record()
            rows = machine.micro_batch_size(settings, self.config, job.size)
        self.micro_batch_size = min(job.gather(rows))  # GPUs differ in their free memory.
        if any(other != (self.step, self.record) for other in job.gather((self.step, self.record))):
            raise UserError(
                "the processes differ in their text or checkpoint; give every machine the same "
                "files, and the run's folder on shared storage"
            )
        if HAS_ANALYSIS:
            from analysis import provenance

            provenance.record(self)
        with job.together():
            stored = checkpoint.read_metadata(self.folder / LAST / WEIGHTS) if self.step else {}
            if self.step:
                with parsing(path := self.folder / LAST / f"resume/{self.step}.safetensors"):
                    if not unpack_state(optimizer, model, *checkpoint.read_tensors(path)):
                        raise UserError(f"{path} is of another optimizer; use --init-from")
            if scaler and stored.get("scaler"):
                scaler.load_state_dict(stored["scaler"])
            if self.writes:
                self._write_beginning()
        self.logged, self.since = self.step, time.perf_counter()
        self.started = self.since - stored.get("elapsed", 0.0)

    def _make_record(self) -> dict[str, Any]:
        """run.json: what the settings led to, for resuming, scoring and comparing the run."""
        corpus = self.corpus
        return {
            "parameters": sum(p.numel() for p in self.model.parameters()),
            "ffn_width": self.config.width,
            "vocab_size": self.config.vocab_size,
            "tokenizer": corpus.digest,
            "train_tokens": corpus.train.count,
            "epoch_tokens": corpus.train.epoch(self.settings.context),
            "texts": corpus.texts,
            "data_code": corpus.code,
            "reader": corpus.rules,
            "conversations": corpus.chats,
            "saved": bool(self.step),
            "settings": self.settings.fixed(),
            "added_settings": {name: getattr(self.config, name) for name in ADDED},
        }

    def _write_beginning(self) -> None:
        # What a killed run logged beyond its checkpoint goes, so that no step stands twice.
        lines = [json.dumps(x) + "\n" for x in read_log(self.folder) if x["step"] <= self.step]
        self.note_down()
        write_whole(self.folder / CONFIG, self.settings.to_toml())
        write_whole(self.folder / LOG, "".join(lines))
        keep(self.folder / "model.py", checkpoint.source_of(type(self.model)))
        if self.diff:
            keep(self.folder / "code.diff", self.diff)

    def note_down(self, **facts: Any) -> None:
        self.record |= facts
        if self.writes:
            checked = self.record | {"crc32": zlib.crc32(json.dumps(self.record).encode())}
            write_whole(self.folder / RECORD, json.dumps(checked, indent=2) + "\n")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time in this block out of the training speed."""
        self.pause_began = time.perf_counter()
        yield
        self.since += time.perf_counter() - self.pause_began

    def log(self, **figures: float | Tensor) -> Line:
        """Add a line to metrics.jsonl. It is called during a pause."""
        line: Line = {"step": self.step}
        for name, value in figures.items():
            line[name] = float(value) if math.isfinite(value) else None  # JSON has no infinity.
        tokens = self.settings.batch_size * self.settings.context
        elapsed = time.perf_counter() - self.started
        speed = (self.step - self.logged) * tokens / (self.pause_began - self.since)
        line |= {"tokens_per_s": round(speed, 1), "elapsed_s": round(elapsed, 3)}
        if peak := machine.peak_flops(self.settings.device):
            speeds = {"mfu": speed, "mfu_by_clock": self.step * tokens / elapsed}
            share = self.flops_per_token / (peak * self.job.size)
            line |= {name: round(value * share, 4) for name, value in speeds.items()}
        self.logged, self.since = self.step, self.pause_began
        with (self.folder / LOG).open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
        return line

    def save(self, name: str, metadata: dict[str, Any], state: Any = None) -> None:
        with self.job.together():
            if self.writes:
                metadata = {"step": self.step} | metadata
                checkpoint.save(
                    self.folder / name, self.model, self.corpus.tokenizer, metadata, state
                )

    def save_if_best(self, scores: dict[str, float]) -> None:
        if scores["val_loss"] < self.best.get("val_loss", math.inf):
            self.save(BEST, scores)
            self.best = {"step": self.step, **scores}

    def save_last(self, scores: dict[str, float]) -> None:
        scaler, elapsed = self.job.accelerator.scaler, time.perf_counter() - self.started
        metadata = {"elapsed": elapsed, "scaler": scaler and scaler.state_dict(), **scores}
        self.save(LAST, metadata, pack_state(self.optimizer, self.model))
        self.saved = self.step
        if not self.record["saved"]:
            self.note_down(saved=True)

    def check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            self.job.ask_first(lambda: self.note_down(diverged=self.step))
            kept = f"; {short(self.folder / LAST)} still holds step {self.saved}" * bool(self.saved)
            wider = " or --precision fp32" * (self.settings.precision == "fp16")
            raise Diverged(
                f"the loss is not finite at step {self.step}{kept}. Train again with a lower --lr "
                f"than {self.settings.lr:g} or a longer --warmup{wider}"
            )

    def should_stop(self) -> bool:
        return self.job.sum(self.signal) > 0

    @contextmanager
    def interruptible(self, quietly: bool) -> Iterator[None]:
        """Signals wait for `should_stop`, and whatever ends this block early says how to go on."""

        def remember(number: int, frame: object) -> None:
            self.signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one leaves at once.

        numbers = [signal.SIGINT, signal.SIGTERM]
        # A terminal that closes sends SIGHUP, unless nohup has it ignored. Windows has none.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            numbers.append(signal.SIGHUP)
        in_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, remember) for number in numbers if in_main}
        resume = command_line("train", "--resume", short(self.folder))
        try:
            yield
            if not self.should_stop():
                return
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            kept = f"Step {self.saved:,} is intact" if self.saved else "Nothing is saved yet"
            raise UserError(f"{error}. {kept}; free some disk space, then: {resume}") from error
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                rows, smaller = self.micro_batch_size, "lower --dim, --layers or --context"
                advice = f"add a smaller one to: {resume}" if rows > 1 else smaller
                raise UserError(
                    f"out of memory with --micro-batch-size {rows}; {advice}"
                ) from error
            if not self.signal:  # If there was one, Ctrl-C has also reached torch's compiler.
                raise
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if not quietly:
            launcher = " (under the same launcher)" * (self.job.size > 1)
            note(f"stopped at step {self.saved:,}; continue{launcher} with: {resume}")
        raise KeyboardInterrupt


def figures_of(model: Llama) -> dict[str, Any]:
    """What its modules have in `figures`. A name that several of them set gets their mean."""
    found: dict[str, list[Tensor]] = {}
    for module in model.modules():
        for name, value in getattr(module, "figures", {}).items():
            if (value := torch.as_tensor(value).detach()).numel() != 1:
                raise UserError(f"the model's figure {name} has several numbers; give their mean")
            found.setdefault(name, []).append(value.sum())
    return {name: sum(values) / len(values) for name, values in found.items()}


def saved_step(run: Path) -> int:
    with parsing(path := run / LAST / WEIGHTS):
        return int(checkpoint.read_metadata(path)["step"]) if path.parent.exists() else 0


def read_record(run: Path) -> dict[str, Any]:
    record = read_json(run / RECORD)
    with parsing(run / RECORD):
        if record.pop("crc32", None) not in (None, zlib.crc32(json.dumps(record).encode())):
            raise ValueError("its checksum is wrong")
        _ = record["parameters"], record["texts"]["training"], record["texts"]["held-out"]
    return record


def read_log(run: Path, strict: bool = False) -> list[Line]:
    """The lines of metrics.jsonl. A damaged one is left out or, if `strict`, refused."""
    *whole, _cut_off = ((run / LOG).read_bytes() if (run / LOG).exists() else b"").split(b"\n")
    lines: list[Line] = []
    for number, text in enumerate(whole, 1):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            line = json.loads(text)
            is_later = line["step"] > (lines[-1]["step"] if lines else 0)
            if is_later and all(isinstance(value, int | float | None) for value in line.values()):
                lines.append(line)
                continue
        if text.strip() and strict:
            raise UserError(f"line {number} of {run / LOG} is damaged")
        if text.strip():
            note_once(f"line {number} of {run / LOG} is damaged, and is left out")
    return lines


def read_run_settings(run: Path) -> Settings:
    if not (path := run / CONFIG).is_file():
        raise UserError(f"{run} is not a run: it has no config.toml")
    values, before = read_toml(path), read_record(run).get("settings", {})
    if unknown := values.keys() - TYPES.keys() - before.keys():
        note(f"{path} is damaged or from other code; these are left out: {listed(unknown)}")
    known = {name: value for name, value in values.items() if name in TYPES}
    settings = replace(Settings(**convert_types(known, path)), out=str(run))
    now = settings.fixed()
    if edits := [f"{flag(n)} {v}, not {now[n]}" for n, v in before.items() if now.get(n, v) != v]:
        raise UserError(f"{path} was edited or damaged: the run has {'; '.join(edits)}")
    try:  # A comparison can still read a run whose FFN model.py no longer has.
        replace(settings, ffn=settings.ffn if settings.ffn in FFNS else next(iter(FFNS))).check()
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return settings


def new_folder(stem: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", f"{stem}-{number}")).mkdir()
            break
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other trainers out of a folder, and remove it again if nothing was written."""
    folder.mkdir(parents=True, exist_ok=True)
    # The lock file is empty. Where there is no flock, it holds its owner's process id and host.
    owner = (path := folder / LOCK).exists() and path.stat().st_size and path.read_bytes()
    if owner and not re.match(rb"\d+\r?\n", owner):
        refuse_to_replace(folder, LOCK)
    try:
        (lock := FileLock(path)).acquire(timeout=0)
    except Timeout:
        stale = f"; if it was killed on another machine, delete {path}" * bool(owner)
        raise UserError(f"another process is training in {folder}{stale}") from None
    try:
        yield
    finally:
        lock.release()
        if all(other.name == LOCK for other in folder.iterdir()):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()


def refuse_to_replace(folder: Path, *names: str) -> None:
    for name in names:
        if (folder / name).exists() or (folder / name).is_symlink():
            raise UserError(
                f"{folder} already holds {name}, which would be lost; choose another --out"
            )


def claim(settings: Settings, resume: bool, stack: ExitStack) -> Path:
    folder = Path(settings.out).expanduser() if settings.out else new_folder(settings.ffn)
    stack.enter_context(locked(folder))
    if resume:
        return folder
    if (folder / CONFIG).exists() and (folder / RECORD).exists():
        again = command_line("train", "--resume", short(folder))
        raise UserError(f"{folder} already holds a run; choose another --out, or continue: {again}")
    refuse_to_replace(folder, *RUN_FILES, SAMPLES, *(path.name for path in folder.glob("step-*")))
    try:
        read_record(folder)  # It is ours, from a start that failed before it wrote anything else.
    except (UserError, OSError):
        refuse_to_replace(folder, RECORD)
    return folder
