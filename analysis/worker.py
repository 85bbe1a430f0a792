"""The program that checkouts.py starts to train with some checkout's code, in a process of its own.

python -P worker.py CHECKOUT

That may be an older release, so this uses only names that every release has. Each line of stdin
is a request in JSON, and the answers are such lines too.
"""

import dataclasses
import gc
import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any


def main() -> None:
    sys.path.insert(0, sys.argv[1])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an edited model prints is no answer.
    package = "nanoglu." if os.path.exists(os.path.join(sys.argv[1], "api.py")) else ""  # installed
    train, messages = (
        importlib.import_module(package + name) for name in ("train", "data.messages")
    )

    def answer(**values: Any) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(values), file=answers, flush=True)

    def on_step(step: int, figures: object) -> None:
        answer(step=step)
        if not sys.stdin.readline():  # It waits for its turn. If compare.py is gone, it saves.
            signal.raise_signal(signal.SIGTERM)

    for request in map(json.loads, filter(str.strip, sys.stdin)):
        try:
            if "flags" in request:  # A flag that this checkout does not have is left out.
                known = {"config", *(f.name for f in dataclasses.fields(train.Settings))}
                flags = [w for n, words in request["flags"].items() if n in known for w in words]
                answer(done=dataclasses.asdict(train.read_options(flags, "compare")[0]))
                continue
            values = {n: tuple(v) if type(v) is list else v for n, v in request["settings"].items()}
            try:
                train.train(train.Settings(**values), request["resume"], on_step)
            except messages.UserError as error:
                if type(error).__name__ != "Diverged":
                    raise
            gc.collect()
            answer(done=None)
        except (messages.UserError, OSError) as error:
            answer(error=str(error))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
