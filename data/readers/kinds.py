"""What a file is, by its name and its first bytes."""

import codecs
import re
from pathlib import PurePath
from typing import IO

PACKED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}  # fsspec's names
ARCHIVES, ARROW = {".zip", ".tar"}, {".parquet", ".arrow"}
TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", *ARROW}
OURS = "written by nanoglu"
# Files that are not text, by their extension or else by how they begin.
EXTENSIONS = {
    r"\.(xls[xm]?|ods)": "a spreadsheet; save it as CSV",
    r"\.(docx?|odt|pptx|rtf)": "a Word or other office document; save it as plain text",
}
BEGINNINGS = {
    rb"%PDF-": "a PDF file; extract its text first, as with pdftotext",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0|{\\rtf": "a spreadsheet, a Word document or an archive; save it "
    "as CSV or plain text, or let its name end in .zip",
}
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf|\s|<!--.*?-->|<\?xml.*?>)*<(!doctype html|html)", re.I)


def kind_of(name: str) -> tuple[str, str]:
    """The extension that tells the format, and that of any compression after it."""
    path = PurePath(re.sub(r"\.tgz$", ".tar.gz", name.lower()))
    return (PurePath(path.stem).suffix, path.suffix) if path.suffix in PACKED else (path.suffix, "")


def unpacked(name: str, raw: IO[bytes]) -> IO[bytes]:
    """The file from its start, decompressed as it is read."""
    raw.seek(0)
    if not (packing := kind_of(name)[1]):
        return raw
    from fsspec.compression import compr

    return compr[PACKED[packing]](raw, mode="rb")


def why_not_text(name: str, raw: IO[bytes], encoding: str) -> str:
    """What the file is and what to do about it, if it cannot be read as its name says."""
    if raw.read(64).startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the real file with: git lfs pull"
    if (kind := kind_of(name)[0]) in ARCHIVES | ARROW:
        return ""
    head = unpacked(name, raw).read(4096)
    reasons = [why for pattern, why in EXTENSIONS.items() if re.fullmatch(pattern, kind)]
    reasons += [why for pattern, why in BEGINNINGS.items() if re.match(pattern, head)]
    has_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if reasons or has_mark or "\0" not in head.decode(encoding, "replace"):
        return next(iter(reasons), "")
    if kind in (".bin", ".npy"):
        return "binary; to train on token ids, name their files alone, as in --data 'ids/*.bin'"
    for wide in "utf-16-le", "utf-16-be":
        if (
            re.search("[ \n]", text := head.decode(wide, "ignore"))
            and "".join(text.split()).isprintable()
        ):
            return f"{wide} text, with NUL characters in {encoding}; add --encoding {wide}"
    return "binary, with NUL characters"
