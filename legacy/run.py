"""Attributes of `Run`, `Trainer` and `Metrics` that only programs for earlier releases need.

A `Run` used to prepare its text and build its model itself. Now `train` does, and hands them to
`Run.begin`, which sets these attributes. A program that reads one before that gets it built here.
The imports stand inside the methods, since those modules import this one.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from data.corpus import Corpus
    from model import Llama, ModelConfig
    from runtime.training.optimizer import Optimizer


class OldRun:
    @cached_property
    def _prepared(self: Any) -> tuple["Corpus", "ModelConfig"]:
        from runtime.store.run import prepare_start

        source = self.start and self.start.folder
        start, corpus, config = prepare_start(self.settings, source, self.job.size, self.old_reader)
        self.start = start
        self.check_text(corpus)
        return corpus, config

    @cached_property
    def corpus(self) -> "Corpus":
        return self._prepared[0]

    @cached_property
    def config(self) -> "ModelConfig":
        return self._prepared[1]

    @cached_property
    def record(self) -> dict[str, Any]:
        from runtime.store.record import make_record

        return make_record(self.config, self.corpus)

    @cached_property
    def micro_batch(self: Any) -> int:
        from runtime import hardware

        return hardware.micro_batch(self.settings, self.config, self.job.size)

    @cached_property
    def model(self: Any) -> "Llama":
        from model import Llama
        from runtime.training.embedding import start_from_text

        settings = self.settings
        model = self.restore() or Llama(self.config, settings.seed)
        if settings.embed_init and not self.start:
            start_from_text(model, self.corpus.train, settings.embed_init, settings.seed)
        return model

    @cached_property
    def optimizer(self: Any) -> "Optimizer":
        """`Trainer(run)` used to make the optimizer and begin the run."""
        import train

        self.begin(optimizer := train.Optimizer(self.model.to(self.job.device), self.settings))
        return optimizer

    @property
    def facts(self: Any) -> dict[str, Any]:
        return self.metadata

    @property
    def best_facts(self: Any) -> dict[str, Any]:
        return self.best_scores


class OldTrainer:
    @property
    def shortcuts(self: Any) -> Any:
        return self.fast_attention


class OldMetrics:
    def draw(self: Any) -> None:
        self.plot()
