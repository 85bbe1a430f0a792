"""What every command does around its work: text output, errors and exit codes."""

import atexit
import functools
import gc
import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NoReturn

from data.messages import UserError, printable

ROOT = Path(__file__).resolve().parents[1]


def command(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make `main(argv)` a command: a user's mistake gets a line, and only a bug a traceback."""

    @functools.wraps(main)
    def run(argv: list[str] | None = None) -> None:
        if argv is None:
            # Torch's imports leave many objects and no garbage. Not searching them saves a second.
            gc.freeze()
            atexit.register(gc.freeze)
        launched = argv is None and int(os.environ.get("WORLD_SIZE", "1")) > 1
        with _leaving_at_once() if launched else nullcontext():
            guarded(argv)

    def guarded(argv: list[str] | None) -> None:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="replace")
        try:
            with _sigterm_interrupts():
                main(sys.argv[1:] if argv is None else argv)
        except KeyboardInterrupt:
            sys.exit(130)
        except BrokenPipeError:  # as under `| head`
            os._exit(141)
        except (UserError, OSError) as error:
            _fail(" ".join(line.strip() for line in str(error).splitlines()))
        except UnicodeEncodeError as error:
            _fail(f"a name is not UTF-8; rename it: {error.object[:200]}")
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            _fail("out of memory; take a smaller model, --context or --num-samples")
        except ModuleNotFoundError as error:
            if error.name not in ("datasets", "gguf", "tokenizers"):
                raise
            sys.exit(f"error: this needs the {error.name} package: pip install {error.name}")

    return run


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")


def is_out_of_memory(error: BaseException) -> bool:
    signs = "can't allocate memory", "not enough memory", "out of memory", "bad_alloc"
    names = "MemoryError", "OutOfMemoryError"
    return type(error).__name__ in names or any(sign in str(error) for sign in signs)


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """As Ctrl-C does, so that scratch files are removed."""
    in_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_main else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)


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
    name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return os.path.join(".", name) if name.startswith(("-", "~")) or name == "None" else name


def command_line(verb: str, *arguments: str) -> str:
    """What to type here to run one of the commands, in the way that this one was started."""
    python = "python" if shutil.which("python") == sys.executable else short(sys.executable)
    if not sys.argv[0].startswith("nanoglu "):
        program = [python, short(ROOT / f"{verb}.py")]
    else:
        program = ["nanoglu", verb] if shutil.which("nanoglu") else [python, "-m", "nanoglu", verb]
    if os.name == "nt":
        return subprocess.list2cmdline([*program, *arguments])
    return " ".join(map(_quoted, [*program, *arguments]))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
