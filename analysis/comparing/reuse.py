"""Finding a finished run, of any comparison, that is the very run which is wanted."""

import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from analysis.comparing.results import is_over, read_result
from analysis.comparing.sides import Side
from common.files import RECORD
from common.messages import UserError
from configs.settings import NEUTRAL
from runtime.store.folder import read_record, read_run_settings


class Finished:
    """The runs of the comparisons under runs/, in `out`, and beside it."""

    def __init__(self, out: Path):
        beside = [results.parent for results in out.absolute().parent.glob("*/results.json")]
        self.runs = defaultdict[object, list[Path]](list)  # by their code and their seed
        for top in {folder.resolve() for folder in (Path("runs"), out, *beside)}:
            for pattern in f"*-seed*/{RECORD}", f"tuning/*/{RECORD}":
                for path in top.rglob(pattern):
                    with suppress(UserError, OSError, KeyError):
                        record = read_record(path.parent)
                        key = record["training_code"], record["settings"]["seed"]
                        self.runs[key].append(path.parent)

    def copy_to(self, target: Path, side: Side, **changes: Any) -> None:
        """If there is such a run. A copy keeps each comparison's folder whole."""
        if side.theirs or side.mark or target.exists():
            return
        wanted = replace(side.settings, **changes)
        for run in self.runs[side.record["training_code"], wanted.seed]:
            with suppress(UserError, OSError):  # One that is damaged is not taken.
                others = (NEUTRAL - {"out"}).intersection(
                    wanted.differences(read_run_settings(run))
                )
                if others or side.conflict(run, **changes) or not is_over(run, wanted.steps):
                    continue
                read_result(run)
                partial = target.with_name(f".{target.name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                shutil.copytree(run, partial).rename(target)
                return
