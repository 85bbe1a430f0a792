"""--size and --minutes, turned into plain settings by the rules of _sizing.py."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from configs.settings import Settings, _count
from data._download import Dropped
from data._survey import survey
from data.corpus import prepare
from data.messages import note
from data.tokenizer import Tokenizer
from runtime import hardware
from runtime._sharing import sharing_cores
from runtime.job import Job
from runtime.training import _sizing, _timing

SHAPE = {"dim", "layers", "heads", "kv_heads"}
CHOSEN = SHAPE | {"vocab_size", "context", "batch_size", "steps", "dropout", "weight_decay"}
CHOSEN |= {"momentum", "embed_init", "eval_every", "save_every"}
AROUND = 7  # seconds for the imports before a run, and for its plot and sample


class Dials:
    """`given` names the settings that are not ours to choose."""

    def __init__(self, settings: Settings, given: set[str], tokenizer: Tokenizer | None):
        self.settings, self.tokenizer = settings, tokenizer
        self.given = {name: getattr(settings, name) for name in given}
        self.job, self.start = Job(settings.device, settings.precision), time.monotonic()
        self.size = settings.size and _count(settings.size)
        # Until the text is read, and for a dry run that cannot see all of it:
        self.text_tokens, self.held_out = math.inf, settings.val_bytes / 3.5
        self.vocab_size: int | None = None

    def set(self, **values: Any) -> None:
        self.settings = replace(self.settings, **values | self.given)

    def turn(self) -> Settings:
        if self.size:
            self.set_size(self.size)
        elif {"dim", "layers"} & self.given.keys():  # which is to give a size
            if "dim" in self.given:
                self.set(
                    **_sizing.shape(1, self.settings, {"layers": self.settings.layers} | self.given)
                )
            self.read_text()
        else:
            self.choose_size()
        parameters = self.real.model_config().parameters
        if self.settings.minutes and "steps" not in self.given:
            self.fill_the_time()
        else:
            if self.settings.minutes:
                note("the run's length is that of --steps, however many --minutes it takes")
            self.set_length(min(_sizing.TOKENS_A_PARAMETER * parameters, self.most_tokens))
        return replace(self.settings, size=None, minutes=None)

    @property
    def most_tokens(self) -> float:
        return _sizing.MOST_PASSES * self.text_tokens

    @property
    def seconds_left(self) -> float:
        """At least half of the time, however long the text took to prepare."""
        whole = 60 * (self.settings.minutes or 0)
        return min(self.job.gather(max(whole / 2, whole - AROUND - time.monotonic() + self.start)))

    def read_text(self) -> None:
        """Learn how many tokens it has, and how many of the vocabulary it fills."""
        settings = self.settings
        settings.check()
        if settings.dry_run:
            with suppress(Dropped):  # the dry run will say so
                seen = survey(settings, self.tokenizer)
                self.text_tokens = seen.tokens if seen.whole else math.inf
                self.vocab_size = seen.vocab_size
            return
        with self.job.together():
            if not settings.prepare_only:
                hardware.check_training_fits(settings, settings.model_config(), 1)
            corpus = prepare(settings, self.tokenizer)
        self.text_tokens, self.held_out = corpus.train.count, max(1, corpus.val.count)
        self.vocab_size = None if self.tokenizer else corpus.tokenizer.size

    @property
    def real(self) -> Settings:
        return replace(self.settings, vocab_size=self.vocab_size or self.settings.vocab_size)

    def set_size(self, size: float) -> None:
        self.set(**_sizing.outline(size))
        self.set(**_sizing.shape(size, self.settings, self.given))
        self.read_text()
        self.set(**_sizing.shape(size, self.real, self.given))

    def choose_size(self) -> None:
        size = 1e6
        for _ in range(2):  # a larger model uses the machine better, which makes it larger still
            self.set(**_sizing.outline(size))
            self.set(**_sizing.shape(size, self.settings, self.given))
            flops = self.settings.model_config().flops_per_token / self.timed(0, "off")[0]
            size = _sizing.best_size(flops * self.seconds_left, math.inf)
            if size < 3e6:
                break
        self.set_size(size)
        if (fitting := _sizing.best_size(flops * self.seconds_left, self.text_tokens)) < 0.8 * size:
            self.set_size(fitting)

    def timed(self, patience: float, compiled: str) -> tuple[float, float]:
        """The seconds that the job takes for a token and for an update, by its slowest process."""
        settings = replace(self.real, compile=compiled)
        settings.check()
        config, processes = settings.model_config(), self.job.size
        with self.job.together(), sharing_cores(settings.device):
            settings = replace(
                settings, batch_size=-(-settings.batch_size // processes) * processes
            )
            hardware.check_training_fits(settings, config, processes)
            rows = hardware.micro_batch(settings, config, processes)
            parts = _timing.step_parts(settings, config, rows, patience)
        token, update = map(max, zip(*self.job.gather(parts), strict=True))
        return token / processes, update

    def set_length(self, tokens: float) -> None:
        if "steps" in self.given:  # then no larger a batch than suits so many steps
            tokens = min(tokens, (self.settings.steps * 2048) ** 2 / 1e6)
        self.set(batch_size=_sizing.batch_size(tokens, self.settings.context, self.job.size))
        self.set(steps=max(1, round(tokens / self.settings.batch_size / self.settings.context)))
        tokens = self.settings.tokens
        self.set(**_sizing.recipe(self.settings.steps, tokens / self.text_tokens))
        self.set(**_sizing.intervals(self.settings.steps, tokens, self.held_out))

    def fill_the_time(self) -> None:
        self.set_length(min(self.seconds_left / self.timed(0, "off")[0], self.most_tokens))
        config, dry = self.settings.model_config(), self.settings.dry_run
        compiled = (
            "off" if dry else min(self.job.gather(hardware.choose_compile(self.settings, config)))
        )
        token, update = self.timed(0 if dry else min(0.07 * self.seconds_left, 15), compiled)
        batch = self.settings.batch_size * self.settings.context
        scoring = self.held_out * token / 3
        step = batch * token + update
        evaluations = -(-self.settings.steps // self.settings.eval_every)
        steps = max(self.seconds_left - evaluations * scoring, self.seconds_left / 2) / step
        if steps * batch > self.most_tokens:
            took = _timing.duration(self.most_tokens / batch * step + evaluations * scoring)
            note(
                f"more than {_sizing.MOST_PASSES} passes over this text would only overfit, so the "
                f"run stops early, after about {took}; more text would use the time"
            )
            steps = self.most_tokens / batch
        self.set(steps=max(1, round(steps)))
        self.set(**_sizing.intervals(self.settings.steps, self.settings.tokens, self.held_out))
        self.settings = replace(self.settings, compile=self.settings.compile if dry else compiled)
