"""The program that checkouts.py starts to train with some checkout's code, in a process of its own.

python -P worker.py CHECKOUT

That may be an older release, so this uses released names only. Each line of stdin is a request in
JSON, and the answers are such lines too.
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
    names = "train", "runtime.options", "configs.settings", "data.messages"
    train, options, settings, messages = map(importlib.import_module, names)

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
                known = {"config", *(f.name for f in dataclasses.fields(settings.Settings))}
                flags = [w for n, words in request["flags"].items() if n in known for w in words]
                answer(done=dataclasses.asdict(options.read_options(flags, "compare")[0]))
                continue
            values = {n: tuple(v) if type(v) is list else v for n, v in request["settings"].items()}
            with suppress(train.Diverged):
                train.train(settings.Settings(**values), request["resume"], on_step)
            gc.collect()
            answer(done=None)
        except (messages.UserError, OSError) as error:
            answer(error=str(error))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
