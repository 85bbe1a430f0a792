"""Time and memory of preparing 10 MB and 100 MB of text, in turns with any other checkouts.

python -m benchmarks.preparation [OTHER_CHECKOUT ...]

The text is the standard library's source. Each repeat of it has its letters changed.
"""

import os
import string
import subprocess
import sys
import time
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import describe_machine, table
from common.messages import ROOT
from data.text import standard_library

LAYOUTS = "one file", "one line", "many files"
# It uses only names that the docs show, so that it runs in any release.
WORKER = """
import sys
from benchmarks.measure import peak_megabytes, seconds
from data.corpus import prepare
from runtime.store.options import read_options

settings, before = read_options(["--config", "compare", "--data", sys.argv[1]])[0], peak_megabytes()
print(f"{seconds(lambda: prepare(settings)):.1f} {peak_megabytes() - before:.0f}")
"""


def write_text(folder: Path, layout: str, megabytes: int) -> None:
    folder.mkdir()
    left, letters = megabytes * 10**6, string.ascii_lowercase
    for repeat in count():
        changes = str.maketrans(letters, letters[repeat:] + letters[:repeat])
        if layout == "one line":
            changes[ord("\n")] = ord(" ")
        for number, source in enumerate(standard_library()):
            name = f"{repeat}-{number}.txt" if layout == "many files" else "all.txt"
            with (folder / name).open("ab") as file:
                left -= file.write(
                    Path(source).read_text("utf-8")[:left].translate(changes).encode()
                )
            if left <= 0:
                time.sleep(2)  # The cache does not trust the date of a file that is so new.
                return


def main() -> None:
    checkouts = [ROOT, *map(Path, sys.argv[1:])]
    rows = [["", "MB", *(name for c in checkouts for name in (f"{c.name}, s", "more MB"))]]
    for layout, megabytes in product(LAYOUTS, (10, 100)):
        with TemporaryDirectory() as folder:
            write_text(text := Path(folder, "text"), layout, megabytes)
            rows.append([layout, str(megabytes)])
            for number, checkout in enumerate(checkouts):
                environment = os.environ | {"NANOGLU_CACHE": f"{folder}/cache{number}"}
                command = [sys.executable, "-c", WORKER, str(text)]
                said = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
                rows[-1] += said.split()
    print(f"{describe_machine()}\n\n{table(*rows)}")


if __name__ == "__main__":
    main()
