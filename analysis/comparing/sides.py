"""A variant as it is trained: its settings, its code, and the folders of its runs."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from analysis.comparing.pool import Task
from common.files import CONFIG
from common.messages import ROOT
from configs.settings import NEUTRAL, TYPES, Settings, Values, flag
from model import Llama
from runtime.store.folder import read_record, read_run_settings

# Beside a run that code from a Python program trained, which no file proves to be the same again.
MARK = "code-in-memory.txt"


@dataclass
class Side:
    settings: Settings
    stem: str  # of its runs' names
    model: type[Llama] = Llama
    folder: Path = Path()
    checkout: Path = ROOT
    theirs: Values | None = None  # the settings as another checkout has resolved them
    mark: str = ""  # If its code is not all in files, this differs from every other call's.
    record: Values = field(default_factory=dict)  # the run.json of its trial step

    def place(self, seed: int, lr: float, trial: bool) -> Path:
        return self.folder / (f"tuning/{self.stem}-lr{lr}" if trial else f"{self.stem}-seed{seed}")

    def runs(self) -> list[Path]:
        """Those that its folder holds."""
        patterns = f"{self.stem}-seed*/{CONFIG}", f"tuning/{self.stem}-lr*/{CONFIG}"
        return [config.parent for pattern in patterns for config in self.folder.glob(pattern)]

    def values(self, **changes: object) -> Values:
        """Its settings by name. Another checkout gets only the changes that it has names for."""
        values = self.theirs or asdict(self.settings)
        return {name: changes.get(name, value) for name, value in values.items()}

    def change(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)
        if self.theirs:
            self.theirs = self.values(**changes)

    def at_length(self, steps: int) -> "Side":
        """The same with other steps, of which only the last is scored."""
        other = replace(self, folder=self.folder / "lengths", stem=f"{self.stem}-steps{steps}")
        other.change(steps=steps, eval_every=steps, save_every=steps, keep_every=None)
        return other

    def task(self, name: str, **changes: object) -> Task:
        return Task(name, self.checkout, {"settings": self.values(**changes)}, self.model)

    def conflict(self, run: Path, **changes: object) -> str:
        """How the run in a folder differs from what this side would train there."""
        if self.theirs or not (run / CONFIG).exists():  # Their folder's name says all of it.
            return ""
        before, record = read_run_settings(run).shown(), read_record(run)
        now = self.settings.shown() | {name: before[name] for name in ("lr", "seed")} | changes
        if now["compile"] == "auto":
            now["compile"] = before["compile"]
        for name in TYPES:
            if before[name] != now[name] and name not in NEUTRAL:
                return f"{flag(name)} of {run.name} was {before[name]}, not {now[name]}"
        names = {"texts": "text", "training_code": "code", "init_weights": "--init-from model"}
        for key, name in names.items():
            if record.get(key) != self.record[key]:
                return f"the {name} of {run.name} was another"
        mark = (run / MARK).read_text() if (run / MARK).exists() else ""
        if mark != self.mark:
            return f"code that no file holds trained {run.name}, or would train it now"
        if history := record["history"]:
            return f"{run.name} was {history[0]['event']}, which makes it another run"
        return ""
