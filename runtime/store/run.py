"""A run under way: its parts, its record, and saving them. Of a job's processes, one writes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.files import BEST, CONFIG, LAST, PARENTS, keep, parsing, write_whole
from common.messages import UserError, short
from configs.settings import ADDED, Settings
from data.corpus import Corpus
from model import Llama
from runtime import checks, machine, memory
from runtime.flops import count_for_run
from runtime.job import Job
from runtime.optimizer import Timetable, name_of, take_new_settings, who_trains
from runtime.shortcuts import takes_candidates
from runtime.store import checkpoint, provenance
from runtime.store.carried import source_of
from runtime.store.checkpoint import WEIGHTS
from runtime.store.earlier.files import restore_groups, upgrade_optimizer_state
from runtime.store.folder import read_run_settings, write_record
from runtime.store.metrics import Line, Log, copy_log
from runtime.store.optimizer_state import pack_state, unpack_state
from runtime.store.start import Start
from runtime.store.tensors import read_metadata, read_tensors


class Diverged(UserError):
    """The loss is no longer finite."""


class Run:
    def __init__(
        self,
        settings: Settings,
        job: Job,
        start: Start,
        corpus: Corpus,
        model: Llama,
        optimizer: torch.optim.Optimizer,
    ):
        """On a resume, the optimizer gets its state back. Then the folder gets its first files."""
        self.settings, self.job, self.corpus = settings, job, corpus
        self.model, self.optimizer = model, optimizer
        self.folder, self.on_exit, self.writes = start.folder, start.on_exit, job.rank == 0
        self.step = self.saved = start.step  # the step that it is at, and the one in last/
        self.parent_type = start.checkpoint.stored["model_type"] if start.checkpoint else None
        self.best = start.best  # the step and the scores of best/
        self.timetable = Timetable(
            settings.steps, settings.warmup, settings.decay, settings.milestones
        )
        self.config = settings.model_config(vocab_size=model.config.vocab_size)
        with job.together():
            rows = memory.micro_batch_size(settings, self.config, job.size)
        self.micro_batch_size = min(job.gather(rows))  # GPUs differ in their free memory.
        self.record = self._make_record()
        if any(other != (self.step, self.record) for other in job.gather((self.step, self.record))):
            raise UserError(
                "the processes differ in their text or checkpoint; give every machine the same "
                "files, and the run's folder on shared storage"
            )
        self.record |= provenance.describe(model, start, job)
        self.record["peak_lr"] = float(optimizer.param_groups[0]["lr"])
        self.record["history"] = job.ask_first(lambda: self._history(start))
        mfu_a_token = 0.0
        with job.together():
            elapsed = self._restore() if self.step else 0.0
            if self.writes:
                self.record |= self._measure(start)
                self._write_first_files(start)
                if peak := machine.peak_flops(settings.device):
                    mfu_a_token = self.record["flops_per_token"] / (peak * job.size)
        tokens = settings.batch_size * settings.context
        self.log = Log(self.folder, self.step, elapsed, tokens, mfu_a_token)

    @property
    def tokens(self) -> int:
        """How many it has trained on so far."""
        return self.step * self.settings.batch_size * self.settings.context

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

    def _measure(self, start: Start) -> dict[str, Any]:
        """What a comparison needs to know of a run, from its parts and not from its settings."""
        named = self.model.named_parameters()
        is_sampled = self.settings.negatives > 0 and takes_candidates(checks.narrow(self.model))
        return {
            "optimizer": name_of(self.optimizer),
            "trained_by": {name: who_trains(self.optimizer, weight) for name, weight in named},
            "flops_per_token": count_for_run(self.model, self.settings, is_sampled),
            "parent_scores": start.record.get("parent_scores"),
        }

    def _history(self, start: Start) -> list[dict[str, Any]]:
        """What makes it another run than its config.toml would give from the first step."""
        history = start.record.get("history", [])
        if self.step and (before := read_run_settings(self.folder).steps) != self.settings.steps:
            how = "extended" if before < self.settings.steps else "shortened"
            event = f"{how} at step {self.step} from --steps {before}"
            return [*history, {"step": self.step, "event": event, "steps": before}]
        return history

    def _restore(self) -> float:
        """Load the state of the optimizer and of fp16's scaling, and return the seconds so far."""
        with parsing(path := self.folder / LAST / f"resume/{self.step}.safetensors"):
            tensors, rest = read_tensors(path)
            rest = upgrade_optimizer_state(tensors, rest)
            restore_groups(self.optimizer, self.model, rest)
            fresh = [dict(group) for group in self.optimizer.param_groups]
            if not unpack_state(self.optimizer, self.model, tensors, rest):
                raise UserError(f"{path} is of another optimizer; use --init-from")
        if any("trunk" in past and past["step"] == self.step for past in self.record["history"]):
            take_new_settings(self.optimizer, fresh)
        stored, scaler = read_metadata(self.folder / LAST / WEIGHTS), self.job.accelerator.scaler
        if scaler and stored.get("scaler"):
            scaler.load_state_dict(stored["scaler"])
        return stored.get("elapsed", 0.0)

    def _write_first_files(self, start: Start) -> None:
        self.note_down()
        if start.trained_on and not start.record:  # Splitting the text again will need it.
            write_whole(self.folder / PARENTS, start.trained_on.to_bytes())
        write_whole(self.folder / CONFIG, self.settings.to_toml())
        copy_log(self.folder, self.folder, self.step)  # A killed run has logged beyond its save.
        keep(self.folder / "model.py", source_of(type(self.model)))
        if diff := provenance.commit_and_diff()[1]:
            keep(self.folder / "code.diff", diff)

    def note_down(self, **facts: Any) -> None:
        """Add to run.json."""
        self.record |= facts
        if self.writes:
            write_record(self.folder, self.record)

    def move_last_step(self, milestones: tuple[int, ...]) -> None:
        """For --minutes. config.toml gets the new steps, so that the run repeats and resumes."""
        self.timetable.steps, self.timetable.milestones = milestones[-1], milestones
        if self.writes:
            paced = replace(self.settings, steps=milestones[-1], milestones=milestones)
            write_whole(self.folder / CONFIG, paced.to_toml())

    def mean_loss(self, loss: Tensor) -> float:
        """Over the processes. If it is not finite, the run ends here."""
        mean = self.job.sum(loss.item()) / self.job.size
        self.check_finite(mean)
        return mean

    def write_line(self, figures: dict[str, Any]) -> Line:
        """Add a line to metrics.jsonl."""
        if not self.writes:
            return {}
        return self.log.add(self.step, figures)

    def save(self, name: str, metadata: dict[str, Any], to_resume: bool = False) -> None:
        with self.job.together():
            if self.writes:
                state = pack_state(self.optimizer, self.model) if to_resume else None
                metadata = {"step": self.step} | metadata
                parts = self.model, self.corpus.tokenizer, metadata, state
                checkpoint.save(self.folder / name, *parts, self.corpus.sketch, self.parent_type)

    def save_if_best(self, scores: dict[str, float]) -> None:
        if scores["val_loss"] < self.best.get("val_loss", math.inf):
            self.save(BEST, scores)
            self.best = {"step": self.step, **scores}

    def save_with_state(self, name: str, scores: dict[str, float]) -> None:
        """With all that it takes to go on from this step."""
        scaler = self.job.accelerator.scaler
        metadata = {"elapsed": self.log.elapsed, "scaler": scaler and scaler.state_dict(), **scores}
        self.save(name, metadata, to_resume=True)

    def save_last(self, scores: dict[str, float]) -> None:
        self.save_with_state(LAST, scores)
        self.saved = self.step
        if not self.record["saved"]:
            self.note_down(saved=True)

    def check_finite(self, loss: float) -> None:
        if math.isfinite(loss):
            return
        self.job.ask_first(lambda: self.note_down(diverged=self.step))
        problem = f"the loss is not finite at step {self.step}"
        if self.saved:
            problem += f"; {short(self.folder / LAST)} still holds step {self.saved}"
        advice = f"a lower --lr than {self.settings.lr:g} or a longer --warmup"
        if self.settings.precision == "fp16":
            advice += " or --precision fp32"
        raise Diverged(f"{problem}. Train again with {advice}")
