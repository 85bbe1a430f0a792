"""--size and --minutes, turned into plain settings by rules.py."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from common.messages import note
from configs.settings import Settings
from data.corpus import prepare
from data.preview import preview
from data.readers.download import Unreachable
from data.tokenizer import Tokenizer
from runtime import memory
from runtime.flops import estimate_flops
from runtime.job import Job
from runtime.shortcuts import as_scored
from runtime.sizing import rules, timing

SHAPE = {"dim", "layers", "heads", "kv_heads"}
CHOSEN = SHAPE | {"vocab_size", "context", "batch_size", "steps", "dropout", "weight_decay"}
CHOSEN |= {"negatives", "momentum", "embed_init", "eval_every", "save_every"}
OVERHEAD = 5  # seconds for the imports before a run, and for its plot and last lines
GPU_TOKENS = 32_768  # A GPU needs about this many at a time to reach its speed.


class Planner:
    """Chooses the settings in CHOSEN, except the `fixed` ones: first the model, then the length."""

    def __init__(self, settings: Settings, fixed: set[str], tokenizer: Tokenizer | None):
        self.settings, self.tokenizer = settings, tokenizer
        if tokenizer:  # That settles the vocabulary, and --init-from all but the steps.
            fixed = fixed | (CHOSEN - {"steps"} if settings.init_from else {"vocab_size"})
        self.fixed = {name: getattr(settings, name) for name in fixed & CHOSEN}
        self.job, self.start = Job(settings.device, settings.precision), time.monotonic()
        self.size = settings.size and rules.parse_size(settings.size)
        # These stand until the text is read, and for a dry run that cannot see all of it.
        self.text_tokens, self.held_out = math.inf, settings.val_bytes / 3.5
        self.vocab_size: int | None = None
        is_free = settings.fit_vocab or "vocab_size" not in self.fixed
        self.fits_vocabulary = is_free and not tokenizer

    def set(self, **values: Any) -> None:
        self.settings = replace(self.settings, **values | self.fixed)

    def plan(self) -> Settings:
        if "eval_every" not in self.fixed:  # It chooses the evaluations itself.
            self.set(min_evals=None)
        # The sampled softmax has been measured on CPUs only.
        self.set(negatives=rules.NEGATIVES if self.settings.device == "cpu" else 0)
        if self.size:
            self.set_size(self.size)
        elif {"dim", "layers"} & self.fixed.keys():  # The user has chosen the size.
            if "dim" in self.fixed:
                self.set(
                    **rules.shape(1, self.settings, {"layers": self.settings.layers} | self.fixed)
                )
            self.read_text()
        else:
            self.choose_size()
        parameters = self.with_real_vocabulary.model_config().parameters
        if self.settings.minutes and "steps" not in self.fixed:
            self.fill_the_time()
            # pacing.py gets the minutes that are left.
            return replace(self.settings, size=None, minutes=self.seconds_left / 60)
        if self.settings.minutes:
            note("the run's length is that of --steps, however many --minutes it takes")
        self.set_length(min(rules.TOKENS_A_PARAMETER * parameters, self.most_tokens))
        return replace(self.settings, size=None, minutes=None)

    @property
    def most_tokens(self) -> float:
        return (self.settings.max_epochs or rules.MAX_EPOCHS) * self.text_tokens

    @property
    def seconds_left(self) -> float:
        """At least half of the time, however long the text took to prepare."""
        whole = 60 * (self.settings.minutes or 0)
        return min(
            self.job.gather(max(whole / 2, whole - OVERHEAD - time.monotonic() + self.start))
        )

    def read_text(self) -> None:
        """Learn how many tokens it has, and how many of the vocabulary it fills."""
        settings = replace(self.settings, fit_vocab=self.fits_vocabulary)
        settings.check()
        if settings.dry_run:
            with suppress(Unreachable):  # the dry run will say so
                seen = preview(settings, self.tokenizer)
                self.text_tokens = seen.tokens if seen.whole else math.inf
                self.vocab_size = seen.vocab_size
            self.settings = settings
            return
        with self.job.together():
            if not settings.prepare_only:
                memory.micro_batch_size(settings, settings.model_config(), 1)
        corpus = self.job.ask_each_machine(lambda: prepare(settings, self.tokenizer))
        asked = settings.tokens_to_learn(corpus.train.text.size)
        self.settings = replace(settings, vocab_size=asked, fit_vocab=False)
        if "vocab_size" in self.fixed:
            self.fixed["vocab_size"] = asked
        self.set(context=corpus.fit(settings).context)
        self.text_tokens = corpus.train.epoch(self.settings.context)
        self.held_out = max(1, corpus.val.count)
        self.vocab_size = None if self.tokenizer else corpus.tokenizer.size

    @property
    def with_real_vocabulary(self) -> Settings:
        return replace(self.settings, vocab_size=self.vocab_size or self.settings.vocab_size)

    def outline(self, size: float) -> None:
        self.set(**rules.outline(size))
        self.set(**rules.shape(size, self.settings, self.fixed))

    def set_size(self, size: float) -> None:
        """--size counts the whole vocabulary, as far as the text fills it."""
        self.outline(size)
        self.read_text()
        self.set(**rules.shape(size, self.with_real_vocabulary, self.fixed))

    def choose_size(self) -> None:
        size = 1e6
        for _ in range(2):  # a larger model uses the machine better, which makes it larger still
            self.outline(size)
            tokens = self.seconds_left / self.seconds_a_token()
            flops = tokens * estimate_flops(as_scored(self.settings, self.settings.vocab_size))
            size = rules.best_size(flops, math.inf)
            if size < 3e6:
                break
        for _ in range(2):  # and again, if the text turns out to be too small for that size
            self.outline(size)
            if self.settings.negatives:  # Then more of a vocabulary comes on top, nearly free.
                larger = rules.sampled_vocabulary(tokens)
                self.set(vocab_size=max(self.settings.vocab_size, larger))
            self.read_text()
            if (fitting := rules.best_size(flops, self.text_tokens)) >= 0.8 * size:
                break
            size = fitting

    def seconds_a_token(self) -> float:
        """The batch is still to be chosen and grows with the job, so each process times one."""
        rows = self.settings.batch_size
        if "batch_size" not in self.fixed:
            if self.settings.device == "cuda":
                rows = max(rows, GPU_TOKENS // self.settings.context)
            rows *= self.job.size
        return self.time_step(rows)[0]

    def time_step(self, batch_size: int) -> tuple[float, float]:
        """The seconds that the job takes for a token and for an update, by its slowest process."""
        processes = self.job.size
        settings = replace(
            self.with_real_vocabulary, batch_size=math.ceil(batch_size / processes) * processes
        )
        settings.check()
        config = settings.model_config()
        with self.job.together():
            rows = memory.micro_batch_size(settings, config, processes)
            parts = timing.step_parts(settings, as_scored(settings, config.vocab_size), rows)
        token, update = map(max, zip(*self.job.gather(parts), strict=True))
        return token / processes, update

    @property
    def evaluation(self) -> float:
        """What one takes, in training tokens."""
        return self.held_out * timing.evaluation_cost(self.with_real_vocabulary)

    def set_length(self, tokens: float) -> None:
        if "steps" in self.fixed:  # then no larger a batch than suits so many steps
            tokens = min(tokens, (self.settings.steps * 2048) ** 2 / 1e6)
        self.set(batch_size=rules.batch_size(tokens, self.settings.context, self.job.size))
        self.set(steps=max(1, round(tokens / self.settings.batch_size / self.settings.context)))
        tokens = self.settings.tokens
        self.set(**rules.recipe(self.settings.steps, tokens / self.text_tokens))
        self.set(**rules.intervals(self.settings.steps, tokens, self.evaluation))

    def fill_the_time(self) -> None:
        """Estimate the steps. pacing.py corrects them as the run goes."""
        self.set_length(min(self.seconds_left / self.seconds_a_token(), self.most_tokens))
        token, update = self.time_step(self.settings.batch_size)
        batch = self.settings.batch_size * self.settings.context
        step = batch * token + update
        evaluations = math.ceil(self.settings.steps / self.settings.eval_every)
        scoring = evaluations * self.evaluation * token
        steps = max(self.seconds_left - scoring, self.seconds_left / 2) / step
        if steps * batch > self.most_tokens:
            took = timing.duration(self.most_tokens / batch * step + scoring)
            note(
                f"more than {rules.MAX_EPOCHS} epochs of this text would only overfit, so the "
                f"run stops early, after about {took}; more text would use the time"
            )
            steps = self.most_tokens / batch
        self.set(steps=max(1, round(steps)))
        self.set(**rules.intervals(self.settings.steps, self.settings.tokens, self.evaluation))
