"""The whole of `python compare.py` from an empty cache, beside another checkout's.

python -m benchmarks.comparing OTHER_CHECKOUT [flags of compare.py]
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, seconds, table
from data.messages import ROOT


def main() -> None:
    other, *flags = sys.argv[1:]
    cases: dict[str, list] = {
        "here, with tuning": [ROOT / "compare.py"],
        "there": [Path(other, "compare.py")],
        "here, at --lr 0.02": [ROOT / "compare.py", "--lr", "0.02"],
    }
    times = {}
    for name, command in cases.items():
        with TemporaryDirectory() as folder:
            words = [sys.executable, *command, *flags, "--out", f"{folder}/out"]
            environment = os.environ | {"NANOGLU_CACHE": f"{folder}/cache"}
            times[name] = seconds(partial(subprocess.run, words, env=environment, check=True))
    rows = ([name, f"{took:.0f}", f"{took / times['there']:.2f}"] for name, took in times.items())
    print(f"{describe_machine()}\n\n{table(['', 'seconds', 'of the time there'], *rows)}")


if __name__ == "__main__":
    main()
