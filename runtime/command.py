"""What every command does around its work: text output, errors and exit codes."""

import functools
import io
import os
import shlex
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from data.messages import UserError

ROOT = Path(__file__).resolve().parents[1]


def command(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make `main(argv)` a command: a user's mistake gets a line, and only a bug a traceback."""

    @functools.wraps(main)
    def run(argv: list[str] | None = None) -> None:
        launched = argv is None and int(os.environ.get("WORLD_SIZE", "1")) > 1
        with _leaving_at_once() if launched else nullcontext():
            guarded(argv)

    def guarded(argv: list[str] | None) -> None:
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


@contextmanager
def _leaving_at_once() -> Iterator[None]:
    """Skip the teardown of a process group, in which NCCL can block and gloo can abort."""
    code: object = 0
    try:
        yield
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        code = traceback.format_exc()
    if isinstance(code, str):
        sys.stderr.write(code + "\n")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)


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
