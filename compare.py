"""Train variants on the same seeds, or read runs that exist, and say which is better.

A comparison is cells x variants x seeds of ordinary runs. Without --across it has one cell.
"""

from runtime import startup  # noqa: F401  # isort: skip  # It has to come before torch.

import os
import re

from analysis.comparing.comparison import run_comparison
from common.messages import command

LAUNCHER = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|ACCELERATE_\w+")


@command
def main(argv: list[str]) -> None:
    if os.environ.get("RANK", "0") != "0":  # Under a launcher, the first process has the pool.
        return
    for name in list(filter(LAUNCHER.fullmatch, os.environ)):
        del os.environ[name]
    run_comparison(argv)


if __name__ == "__main__":
    main()
