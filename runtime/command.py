"""What every command does around its work: text output, errors and exit codes."""

import functools
import io
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from data.messages import UserError

ROOT = Path(__file__).resolve().parents[1]


def command(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make `main(argv)` a command: a user's mistake gets a line, and only a bug a traceback."""

    @functools.wraps(main)
    def run(argv: list[str] | None = None) -> None:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="replace")
        try:
            main(sys.argv[1:] if argv is None else argv)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:  # as under `| head`
            os._exit(141)
        except (UserError, OSError) as error:
            sys.exit("error: " + " ".join(line.strip() for line in str(error).splitlines()))
        except ModuleNotFoundError as error:
            if error.name not in ("datasets", "gguf", "tokenizers"):
                raise
            sys.exit(f"error: this needs the {error.name} package: pip install {error.name}")

    return run


def short(path: Path | str) -> str:
    """A path as seen from the working folder, if it lies inside."""
    path = Path(path).absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command_line(verb: str, *arguments: str) -> str:
    """What to type here to run one of the commands, in the way that this one was started."""
    python = "python" if shutil.which("python") == sys.executable else short(sys.executable)
    if not sys.argv[0].startswith("nanoglu "):
        program = [python, short(ROOT / f"{verb}.py")]
    else:
        program = ["nanoglu", verb] if shutil.which("nanoglu") else [python, "-m", "nanoglu", verb]
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([*program, *arguments])
