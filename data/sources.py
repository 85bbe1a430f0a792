"""What `--data` names, found and read as a stream of documents."""

import codecs
import glob
import gzip
import io
import os
import re
import shutil
import sysconfig
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO
from urllib.parse import urlsplit
from urllib.request import urlopen

from data import tables
from data.messages import UserError

Source = Path | str  # a local file, or else a URL or a dataset's name
Chunk = tuple[bool, bytes]  # whether it starts a document, and some UTF-8

CHUNK = 2**20
TIMEOUT = 30  # seconds of silence from a server
SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}
NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def is_hub_name(name: str) -> bool:
    """`owner/name` is on the Hub unless it ends like a file or `owner` is a folder here."""
    match = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)(:.*)?", name)
    return bool(match and not os.path.exists(match[1]) and not re.search(r"\.[A-Za-z]+$", match[2]))


def is_dataset(name: str) -> bool:
    return name.startswith("hf:") or is_hub_name(name)


def absolute(name: str) -> str:
    """The same source, named so that any working folder finds it."""
    if name.startswith("hf:"):
        path, colon, rest = name[3:].partition(":")
        return f"hf:{os.path.abspath(path)}{colon}{rest}" if os.path.isdir(path) else name
    if is_url(name) or is_dataset(name):
        return name
    name = os.path.expanduser(name)
    if os.path.exists(name) or not glob.has_magic(name):
        return os.path.abspath(name)
    return os.path.join(glob.escape(os.getcwd()), name)


def find(names: Iterable[str], encoding: str) -> tuple[list[Source], list[Path]]:
    """The sources in a fixed order, and the hidden and binary files left out of folders."""
    sources: list[Source] = []
    left_out: list[Path] = []
    for name in map(absolute, names):
        if is_url(name) or is_dataset(name):
            sources.append(name)
        elif os.path.isfile(name):
            sources.append(Path(name))
        else:
            matches = [name] if os.path.isdir(name) else sorted(glob.glob(name, recursive=True))
            if not matches:
                raise UserError(f"{name}: no such file or folder")
            found = [file for match in matches for file in walk(Path(match), encoding, left_out)]
            if not found:
                raise UserError(f"{name} holds no text files, hidden and binary ones aside")
            sources += found
    return list(dict.fromkeys(sources)), list(dict.fromkeys(left_out))


def walk(path: Path, encoding: str, left_out: list[Path]) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            loops = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if child.name.startswith(".") or loops:
                left_out.append(child)
            else:
                yield from walk(child, encoding, left_out)
    elif path.is_file() and not is_binary(path, encoding):
        yield path
    else:
        left_out.append(path)


def is_binary(path: Path, encoding: str) -> bool:
    kind, zipped = file_kind(path.name)
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            head = file.read(4096)
    except (OSError, EOFError, zlib.error):
        return False  # reading it will say what is wrong
    if kind == ".parquet" or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return kind == ".pdf" or "\0" in head.decode(encoding, "replace")


def standard_library() -> list[Source]:
    """The source of this Python's standard library: real text that every machine has."""
    files: list[Path] = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - NOT_LIBRARY
        files += (Path(folder, name) for name in names if name.endswith(".py"))
    return [*sorted(files)]


def local_files(source: Source) -> list[Path]:
    """The files on this machine that a source reads."""
    if isinstance(source, Path):
        return [source]
    folder = Path(source.removeprefix("hf:").partition(":")[0])
    return sorted(filter(Path.is_file, folder.rglob("*"))) if folder.is_absolute() else []


def file_kind(name: str) -> tuple[str, bool]:
    """The extension that tells the format, and whether `.gz` follows it."""
    name = name.lower()
    return Path(name.removesuffix(".gz")).suffix, name.endswith(".gz")


def read(source: Source, field: str | None, encoding: str) -> Generator[Chunk, None, None]:
    """Stream a source's documents. An empty one comes as a single empty chunk."""
    try:
        if isinstance(source, Path) or is_url(source):
            yield from read_file(source, field, encoding)
        else:
            path, config, split, *_ = *source.removeprefix("hf:").split(":"), "", ""
            rows = tables.dataset_rows(path, name=config or None, split=split or "train")
            yield from read_rows(rows, field)
    except UnicodeEncodeError as error:
        raise UserError(f"{source}: cannot encode {error.object[error.start]!a}") from error
    except UnicodeError as error:
        raise UserError(
            f"{source} is not {encoding} text; name its encoding with --encoding, such as "
            "cp1252 or utf-16"
        ) from error
    except (UserError, OSError, EOFError, ValueError, zlib.error, HTTPException) as error:
        raise UserError(f"{source}: {error}") from error


def read_file(source: Source, field: str | None, encoding: str) -> Iterator[Chunk]:
    kind, zipped = file_kind(source.name if isinstance(source, Path) else urlsplit(source).path)
    if kind == ".parquet":
        yield from read_parquet(source, field)
        return
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    with (
        open_bytes(source) as raw,
        io.TextIOWrapper(gzip.open(raw) if zipped else raw, encoding) as file,
    ):
        if kind in SEPARATORS:
            yield from read_rows(tables.csv_rows(file, SEPARATORS[kind], field), field)
        elif kind in (".json", ".jsonl", ".ndjson"):
            yield from read_rows(tables.json_rows(file), field)
        else:
            text = file.read(CHUNK).removeprefix("\ufeff")
            yield True, b"" if text.isspace() else text.encode()
            while text := file.read(CHUNK):
                yield False, text.encode()


def read_parquet(source: Source, field: str | None) -> Iterator[Chunk]:
    with TemporaryDirectory() as folder:
        if isinstance(source, str):  # its index is at the end, so it cannot be streamed
            with open_bytes(source) as raw, Path(folder, "rows.parquet").open("wb") as copy:
                shutil.copyfileobj(raw, copy)
            source = copy.name
        rows = tables.dataset_rows("parquet", data_files=glob.escape(str(source)), split="train")
        yield from read_rows(rows, field)


def read_rows(rows: tables.Rows, field: str | None) -> Iterator[Chunk]:
    with closing(rows):
        for text in tables.column_texts(rows, field):
            yield True, b"" if text.isspace() else text.encode()


@contextmanager
def open_bytes(source: Source) -> Iterator[BinaryIO]:
    with source.open("rb") if isinstance(source, Path) else urlopen(source, timeout=TIMEOUT) as raw:
        yield raw
        if getattr(raw, "length", None):  # urllib takes a dropped connection for the end
            raise UserError("the download was cut short")
