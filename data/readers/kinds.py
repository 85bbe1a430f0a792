"""What a file is, by its name and its first bytes."""

import codecs
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import IO

PACKED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}  # fsspec's names
ARCHIVES = {".zip", ".tar"}
SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}
TEXT_TABLES = {*SEPARATORS, ".json", ".jsonl", ".ndjson"}
BINARY_TABLES = {".parquet", ".arrow"}
PROJECT_FILE = re.compile(r"(package|composer|manifest|.*config|.*lock)([.-].*)?\.json", re.I)

SHEET = "a spreadsheet; save it as CSV"
WORD = "a Word or other office document; save it as plain text"
PDF = "a PDF file; extract its text first, as with pdftotext"
BINARY = "binary, with NUL characters"
BY_SUFFIX = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], SHEET),
    **dict.fromkeys([".docx", ".doc", ".odt", ".pptx"], WORD),
}


def _suffixes(name: str) -> tuple[str, str]:
    path = PurePath(re.sub(r"\.tgz$", ".tar.gz", name.lower()))
    return (PurePath(path.stem).suffix, path.suffix) if path.suffix in PACKED else (path.suffix, "")


def file_kind(name: str) -> tuple[str, bool]:
    """The extension that tells the format, and whether one of a compression follows it."""
    kind, packing = _suffixes(name)
    return kind, bool(packing)


def unpacked(name: str, raw: IO[bytes]) -> IO[bytes]:
    """The file from its start, decompressed as it is read."""
    raw.seek(0)
    if packing := _suffixes(name)[1]:
        from fsspec.compression import compr

        return compr[PACKED[packing]](raw, mode="rb")
    return raw


def why_not_text(name: str, raw: IO[bytes], encoding: str, from_web: bool = False) -> str:
    """What the file is and what to do about it, if it cannot be read as its name says."""
    kind, head = file_kind(name)[0], raw.read(512)
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the real file with: git lfs pull"
    page = re.match(rb"(\xef\xbb\xbf|\s|<!--.*?-->|<\?xml.*?>)*<(!doctype html|html)", head, re.I)
    if from_web and page and kind not in (".html", ".htm"):
        return "a web page, not the file itself; give the address of its Raw or Download link"
    if kind in ARCHIVES | BINARY_TABLES:
        return ""
    head = unpacked(name, raw).read(4096)
    if head.startswith(b"%PDF-") or kind == ".pdf":
        return PDF
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):  # the wrappers of office files
        inside = SHEET if b"xl/" in head or kind in SEPARATORS else WORD if b"word/" in head else ""
        return BY_SUFFIX.get(kind) or inside or BINARY
    if head.startswith(b"{\\rtf"):
        return WORD
    marked = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if marked or "\0" not in head.decode(encoding, "replace"):
        return ""  # if it cannot be decoded, reading it will say so
    wide = wide_encoding(head)
    return (
        f"{wide} text, with NUL characters in {encoding}; add --encoding {wide}" if wide else BINARY
    )


def wide_encoding(head: bytes) -> str:
    """The encoding to suggest for text with several bytes to every character."""
    for name, mark in ("utf-32", codecs.BOM_UTF32_LE), ("utf-16", (b"\xff\xfe", b"\xfe\xff")):
        if head.startswith(mark):
            return name
    for name in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        text = head.decode(name, "replace")[:-1]
        if (
            " " in text.replace("\n", " ")
            and "".join(text.split()).isprintable()
            and "\ufffd" not in text
        ):
            return name
    return ""


def is_loose(name: str, mostly_plain: bool) -> bool:
    """Whether a table's file that turns up in a folder may be one more text file."""
    return file_kind(name)[0] in TEXT_TABLES and (
        mostly_plain or bool(PROJECT_FILE.fullmatch(name))
    )


def is_mostly_plain(sizes: Iterable[tuple[str, int]]) -> bool:
    """Whether files, by name and size, are source code or notes more than they are tables."""
    balance = 0
    for name, size in sizes:
        if not PROJECT_FILE.fullmatch(name) and not name.lower().startswith(("readme", "licen")):
            balance += -size if file_kind(name)[0] in TEXT_TABLES | BINARY_TABLES else size
    return balance > 0
