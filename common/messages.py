"""How a command speaks to the user: notes, progress bars, errors and what to type next."""

import atexit
import functools
import gc
import hashlib
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.urls import without_secrets

ROOT = Path(__file__).resolve().parents[1]  # where train.py is
INDENT = 10  # the width of the labels before a run's first and last lines


class UserError(Exception):
    """A fault that the user can mend. Commands show it as one line, with no traceback."""


def note(text: str) -> None:
    """Write a line to stderr, above any progress bar, once for the whole job."""
    if os.environ.get("RANK", "0") == "0":
        _write(text)


def _write(text: str) -> None:
    try:
        tqdm.write(printable(text), file=sys.stderr)
    except OSError:  # Ctrl-C also ends the `tee` in `train.py 2>&1 | tee log`. The run must save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


note_once = functools.cache(note)


class _Lines(tqdm):
    """A progress bar for a log file: a whole line every ten seconds."""

    shown = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        self.shown = self.shown or time.monotonic()
        if msg is None and time.monotonic() - self.shown > 10:
            self.shown = time.monotonic()
            _write(str(self))

    def clear(self, nolock: bool = False) -> None:
        pass


def progress(label: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """Each machine's first process shows it."""
    options |= {"disable": os.environ.get("LOCAL_RANK", "0") != "0", "leave": False, "smoothing": 0}
    if sys.stderr.isatty():
        return tqdm(desc=label, total=total, unit=unit, dynamic_ncols=True, **options)
    return _Lines(desc=label, total=total, unit=unit, ncols=0, **options)


def printable(text: str) -> str:
    """With control characters spelt out, so that no name can drive the terminal."""
    unsafe = "[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def few(names: Sequence[str], shown: int = 5) -> str:
    if len(names) > shown:
        return f"{listed(names[:shown])} and {len(names) - shown:,} more"
    return listed(names)


def screen_width() -> int | None:
    """The terminal's columns, or None if the notes go to a file."""
    with suppress(OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or None
    return None


def wrapped(text: str, width: int | None = None) -> str:
    """Each line broken between words where the terminal would break it inside one."""
    width = width or screen_width()
    if not width:
        return text
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    options["subsequent_indent"] = " " * INDENT
    return "\n".join(textwrap.fill(line, width, **options) for line in text.split("\n"))


def quoted_line(text: str) -> str:
    """As many of a text's first words as fit a line, marked as a quotation."""
    room = max(20, min(screen_width() or 100, 100) - INDENT)
    if len(text) > room:
        beginning = text[: room - 2]
        text = (beginning.rpartition(" ")[0].rstrip() or beginning[:-1]) + "..."
    return "| ".rjust(INDENT) + text


def unescape(text: str) -> str:
    r"""A flag's text, in which \n, \t and \\ stand for what a shell makes hard to type."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), text)


def short(path: Path | str) -> str:
    """A path as seen from the working folder, if it lies inside."""
    path = Path(path).absolute()
    name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return os.path.join(".", name) if name.startswith(("-", "~")) or name == "None" else name


def command_line(verb: str, *arguments: str) -> str:
    """What to type here to run one of the commands, in the way that this one was started."""
    python = "python" if shutil.which("python") == sys.executable else short(sys.executable)
    words = [python, short(ROOT / f"{verb}.py"), *arguments]
    if sys.argv[0].startswith("nanoglu "):
        words = ["nanoglu", verb, *arguments]
        if not shutil.which("nanoglu"):
            words = [python, "-m", *words]
    return typed(*words)


def typed(*words: str) -> str:
    """Words as a shell needs them."""
    if os.name == "nt":
        return subprocess.list2cmdline(words)
    return " ".join(shlex.quote(w) if w.isprintable() else _in_hex(w) for w in words)


def _in_hex(word: str) -> str:
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def is_out_of_memory(error: BaseException) -> bool:
    signs = "can't allocate memory", "not enough memory", "out of memory", "bad_alloc"
    return "MemoryError" in type(error).__name__ or any(sign in str(error) for sign in signs)


def _exit_status(error: BaseException) -> object:
    """A user's mistake gets one line, and only a bug a traceback."""
    message = " ".join(line.strip() for line in str(error).splitlines())
    match error:
        case SystemExit():
            return error.code or 0
        case KeyboardInterrupt():
            return 130
        case BrokenPipeError():  # as under `| head`
            os._exit(141)
        case UnicodeEncodeError():
            message = f"a name is not UTF-8; rename it: {error.object[:200]}"
        case MemoryError() | RuntimeError() if is_out_of_memory(error):
            message = "out of memory; take a smaller model, --context or --num-samples"
        case ModuleNotFoundError(name="datasets" | "gguf" | "tokenizers"):
            message = f"this needs the {error.name} package: pip install {error.name}"
        case _ if not isinstance(error, UserError | OSError):
            return traceback.format_exc()
    return f"error: {printable(message)}"


def command(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make `main(argv)` a command. Called without `argv`, it has the process to itself."""

    @functools.wraps(main)
    def run(argv: list[str] | None = None) -> None:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="replace")
        if argv is None:
            sys.argv[1:] = without_secrets(sys.argv[1:])  # Trackers store it.
            if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # See runtime/startup.py.
                signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # It too cleans up.
            gc.freeze()  # Not searching what the imports have made saves a second.
            gc.set_threshold(50_000)  # Later imports would start many more searches.
            atexit.register(gc.freeze)
        status: Any = None
        try:
            main(sys.argv[1:] if argv is None else without_secrets(argv))
        except BaseException as error:
            status = _exit_status(error)
        if argv is None and os.environ.get("WORLD_SIZE", "1") != "1":
            # This skips the process group's teardown, in which NCCL can block and gloo can abort.
            sys.stdout.flush()
            if isinstance(status, str):
                print(status, file=sys.stderr, flush=True)
                status = 1
            os._exit(status or 0)
        if status is not None:
            sys.exit(status)

    return run
