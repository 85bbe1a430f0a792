"""A process of the pool, which trains runs with the code of some checkout.

python -P worker.py CHECKOUT

It imports nothing of the project before it knows that checkout. Each line of stdin is a request
in JSON, and the answers are such lines too. When stdin ends, the run saves and stops.
"""

import dataclasses
import gc
import importlib
import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def serve(train: Any, request: dict[str, Any], answer: Callable[..., object], model: Any) -> Any:
    """Resolve some flags to settings, or train a run. `train` is the module of that name."""
    if "flags" in request:  # A flag or an FFN that this checkout lacks is left out.
        known = {"config", *(field.name for field in dataclasses.fields(train.Settings))}
        rows = sys.modules[model.__module__].FFNS
        if "ffn" in request["flags"] and request["flags"]["ffn"][-1] not in rows:
            known.remove("ffn")
        flags = [
            word for name, words in request["flags"].items() if name in known for word in words
        ]
        return dataclasses.asdict(train.read_options(flags, "compare")[0])
    values = {n: tuple(v) if type(v) is list else v for n, v in request["settings"].items()}
    resume = os.path.exists(f"{values['out']}/config.toml")
    try:
        train.train(train.Settings(**values), resume, lambda step, _: answer(step=step), model)
    except Exception as error:
        if type(error).__name__ != "Diverged":
            raise
    gc.collect()  # A finished model is part of reference cycles, which would keep its memory.
    return None


def main() -> None:
    installed = os.path.exists(os.path.join(sys.argv[1], "api.py"))
    sys.path.insert(0, os.path.dirname(sys.argv[1]) if installed else sys.argv[1])
    answers, requests = os.fdopen(os.dup(1), "w"), queue.Queue[str]()
    os.dup2(2, 1)  # What an edited model prints is no answer.

    def answer(**values: Any) -> None:
        with suppress(OSError):
            print(json.dumps(values), file=answers, flush=True)

    def listen() -> None:
        while line := sys.stdin.readline():
            requests.put(line)
        requests.put("")
        signal.raise_signal(signal.SIGTERM)

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The pool sends another as this one ends.
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    train = importlib.import_module("nanoglu.train" if installed else "train")
    threading.Thread(target=listen, daemon=True).start()
    for request in map(json.loads, iter(requests.get, "")):
        train.torch.set_num_threads(request["threads"])
        try:
            answer(done=serve(train, request, answer, train.Llama))
        except Exception as error:
            if not isinstance(error, OSError) and type(error).__name__ != "UserError":
                raise
            answer(error=str(error))
        gc.freeze()  # What is left is the libraries', and searching it again would slow every run.


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
    os._exit(0)  # The thread that reads stdin would hold up an ordinary exit.
