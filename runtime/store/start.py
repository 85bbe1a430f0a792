"""Before a run's first step: open its folder, prepare its text, and settle its settings."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from common.files import BEST, CONFIG, LAST, SKETCH
from common.messages import UserError, command_line, note, short
from configs.settings import TEXT, Settings
from data.corpus import Corpus, prepare
from data.overlap import Sketch, scan
from data.spelling import spelt
from runtime import memory
from runtime.compiling import choose_compile
from runtime.flops import estimate_flops
from runtime.generation import choose_start
from runtime.job import Job
from runtime.shortcuts import as_scored
from runtime.store.branching import copy_trunk
from runtime.store.checkpoint import WEIGHTS, Checkpoint, named_tokenizer
from runtime.store.earlier.files import may_have_saved
from runtime.store.folder import claim, read_record, read_run_settings, saved_step
from runtime.store.lineage import merged, prepare_again, stored_sketch, trained_on
from runtime.store.metrics import Line, read_log
from runtime.store.tensors import read_tensors


@dataclass(frozen=True)
class Start:
    """A run's folder as it was found. In a new one, all but the `folder` are empty."""

    folder: Path
    step: int  # the one that last/ holds
    checkpoint: Checkpoint | None  # that one, or the one of --init-from
    trained_on: Sketch | None  # the text that this checkpoint has seen
    record: dict[str, Any]  # run.json
    best: Line  # the step and the scores of best/
    on_exit: ExitStack  # It unlocks the folder, and closes whatever else is added to it.


@contextmanager
def open_folder(settings: Settings, resume: bool, job: Job) -> Iterator[Start]:
    """Make or find the run's folder, and keep other trainers out of it until the block ends."""
    with ExitStack() as on_exit:
        is_new = not resume or bool(settings.branch_of)
        folder = job.ask_first(lambda: claim(settings, is_new, on_exit))
        if settings.branch_of:
            job.ask_first(lambda: copy_trunk(settings, folder))
        record: dict[str, Any] = {}
        step, checkpoint, seen, best = 0, None, None, Line()
        with job.together():
            if resume:
                record = read_record(folder)
                step = _step_to_resume(folder, record, settings)
            if source := folder / LAST if step else settings.init_from:
                checkpoint = Checkpoint.open(source)
                checkpoint.check_shape(settings)
            # A model that cannot fit is refused before any text is read.
            memory.micro_batch_size(settings, settings.model_config(), job.size)
        if checkpoint:
            seen = job.ask_each_machine(partial(_trained_on, checkpoint, step))
        if resume:
            best = job.ask_first(lambda: _read_best(folder / BEST, step))
        yield Start(folder, step, checkpoint, seen, record, best, on_exit)


def _trained_on(checkpoint: Checkpoint, step: int) -> Sketch | None:
    return stored_sketch(checkpoint.folder / SKETCH) if step else trained_on(checkpoint)


def _step_to_resume(folder: Path, record: dict[str, Any], settings: Settings) -> int:
    step = saved_step(folder)
    if step > settings.steps:
        raise UserError(f"{folder} is at step {step}, past --steps {settings.steps}")
    if not step:
        logged = max((line["step"] for line in read_log(folder)), default=0)
        if may_have_saved(record, logged, min(settings.save_every, settings.steps - 1)):
            again = command_line("train", "--config", short(folder / CONFIG))
            raise UserError(f"{folder / LAST} is gone; repeat the run with: {again}")
    return step


def _read_best(best: Path, step: int) -> Line:
    """A best/ that is damaged, or of a step that a kill has undone, is set aside."""
    if not best.exists():
        return {}
    try:
        metadata = read_tensors(best / WEIGHTS)[1]
        Checkpoint.open(best).check_companions(metadata)
        scores = {name: metadata[name] for name in ("step", "val_loss", "val_bpb")}
        if scores["step"] <= step:
            return scores
        problem, name = f"{best} is of step {scores['step']:,}, beyond the last save", "undone"
    except (UserError, OSError, KeyError) as error:
        problem, name = str(error), "damaged"
    shutil.rmtree(aside := best.with_name(f"{BEST}-{name}"), ignore_errors=True)
    note(f"{problem}; it is now {best.rename(aside).name}/, and {BEST}/ starts afresh")
    return {}


def prepare_text(settings: Settings, start: Start, job: Job) -> Corpus:
    """The training text and the held-out text as token ids, with their tokenizer."""
    return job.ask_each_machine(lambda: _prepare(settings, start))


def _prepare(settings: Settings, start: Start) -> Corpus:
    tokenizer = start.checkpoint.tokenizer if start.checkpoint else named_tokenizer(settings)
    if start.record:
        # Text that is named anew is read, to see that it is the same.
        stored = Path(settings.branch_of).parent if settings.branch_of else start.folder
        reread = bool(TEXT & {*settings.differences(read_run_settings(stored))})
        corpus = prepare_again(start.folder, settings, tokenizer, reread)
    else:
        corpus = prepare(settings, tokenizer, start.trained_on)
    if not start.step:  # From here on, its checkpoints carry the sketch.
        own = corpus.sketch or scan(spelt(corpus.train, corpus.tokenizer))[1]
        corpus.sketch = merged(own, start.trained_on)
    else:
        corpus.sketch = start.trained_on
    return corpus


def settle(settings: Settings, corpus: Corpus, start: Start, job: Job) -> Settings:
    """Choose what depends on the text: the steps, the context, and whether to compile."""
    with job.together():
        settings = corpus.fit(settings)
        base = start.checkpoint.tokenizer if start.checkpoint else None
        choose_start(corpus, settings.tokens, base)
        flops = estimate_flops(as_scored(settings, corpus.tokenizer.size))
        return replace(settings, compile=choose_compile(settings, flops))
