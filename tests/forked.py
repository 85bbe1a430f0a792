"""Scripts run as `python SCRIPT ...` would run them, in forks of a process that has the libraries.

That saves seconds for each command. This file imports nothing of the project, so each fork imports
the model.py beside its own script.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["accelerate", "torch._dynamo", "matplotlib.backends.backend_agg", "scipy.special", "tyro"]
)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def _child(argv, environment, folder):
    for number, name in (1, "out"), (2, "err"):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), number)
    os.environ.update(environment)
    sys.dont_write_bytecode = True  # two edits within a second would look alike to Python's cache
    sys.path = [str(Path(argv[0]).absolute().parent), *sys.path]
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def python(argv):
    with TemporaryDirectory() as folder:
        process = CONTEXT.Process(target=_child, args=(argv, dict(os.environ), folder))
        process.start()
        process.join(300)
        process.kill()
        return Outcome(process.exitcode, *(Path(folder, n).read_text() for n in ("out", "err")))
