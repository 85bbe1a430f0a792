"""What has to happen before torch is imported. Every command imports this first."""

import os
import signal
import sys
from pathlib import Path


def _runs_one_of_our_commands() -> bool:
    script = Path(sys.argv[0] if sys.argv else "").resolve()
    return script.parent == Path(__file__).resolve().parents[1] and script.suffix == ".py"


# Ctrl-C during a command's imports ends it at once and in silence. `command` then takes it back.
if _runs_one_of_our_commands() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)

# A CPU thread that waits for the others spins this often before it sleeps. With torch's default,
# one busy program beside it leaves training a fifth of its speed. torch reads it once, on import.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
    os.environ["GOMP_SPINCOUNT"] = "2000"
    import torch  # noqa: F401

    del os.environ["GOMP_SPINCOUNT"]
