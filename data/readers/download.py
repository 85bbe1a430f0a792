"""A URL as a file that is fetched as far as it is read, and that outlasts a dropped connection.

requests speaks HTTP. What stands here is only what lets a download go on from where it stopped.
"""

import io
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from data.files import write_whole
from data.messages import UserError, digest, hide_secrets

PAUSES = 0.1, 0.5, 1, 2, 5  # Seconds before each new try. Any progress starts them again.


class Dropped(UserError):
    """A read from the network failed. What has arrived is kept for the next try."""


class Refused(Dropped):
    """The server answered, but not with the file."""


def _get(url: str, start: int, timeout: float) -> Any:
    import requests

    retry = requests.adapters.Retry(  # It is for a busy server, and obeys its Retry-After.
        total=len(PAUSES),
        connect=False,
        read=False,
        other=0,
        status_forcelist=(202, 408, 429, *range(500, 600)),
        backoff_factor=2 * PAUSES[0],
        raise_on_status=False,
    )
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.Session() as session:
        for scheme in "http://", "https://":
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        response = session.get(url, headers=headers, stream=True, timeout=timeout)
    # A range is of no use past the file's end, or in bytes that the server has compressed.
    status = response.status_code
    if start and (status == 416 or (status == 206 and _is_encoded(url, response))):
        response.close()
        return _get(url, 0, timeout)
    if status not in (200, 203, 206):
        response.close()
        raise Refused(f"HTTP Error {status}: {response.reason}")
    return response


def _is_encoded(url: str, response: Any) -> bool:
    """Some servers give a .gz file that header too. Its name already gets it decompressed."""
    named = urlsplit(url).path.lower().endswith((".gz", ".tgz"))
    return response.headers.get("Content-Encoding", "identity") != "identity" and not named


def _first_cause(error: BaseException) -> BaseException:
    """The outer errors repeat the URL, with its secrets."""
    inner = error.__cause__ or error.__context__
    return _first_cause(inner) if inner else error


class Download(io.RawIOBase):
    def __init__(self, url: str, folder: Path, timeout: float):
        self.url, self.timeout = url, timeout
        folder.mkdir(exist_ok=True)
        path = folder / digest(hide_secrets(url))
        self.version, self.done = path.with_suffix(".version"), path.with_suffix(".done")
        self.file = path.open("a+b", buffering=0)
        self.size, self.position = path.stat().st_size, 0
        self.response: Any = None
        self.arrived = 0  # the response's place in the file
        self.begun = False
        if "HIDDEN-" in url and hide_secrets(url) == url:
            raise UserError("its secret was not stored; give the whole URL again, with --data")
        self.fetch(self.size + 1)  # So an outdated part is dropped before it is read.
        self.begun = True

    def connect(self) -> Any:
        response = _get(self.url, self.size, self.timeout)
        self.arrived = self.size if response.status_code == 206 else 0
        length, headers = response.raw.length_remaining, response.headers
        total = length and self.arrived + length
        version = f"{headers.get('ETag')} {headers.get('Last-Modified')} {total}"
        if self.size and not (self.version.exists() and self.version.read_text() == version):
            response.close()
            return self.start_again()
        write_whole(self.version, version)
        return response

    def start_again(self) -> Any:
        if self.begun:
            raise UserError("it changed during the download; run the command again")
        self.size = self.file.truncate(0)
        return self.connect()

    def receive(self) -> None:
        self.response = self.response or self.connect()
        block = self.response.raw.read1(2**20, _is_encoded(self.url, self.response))
        self.file.seek(self.arrived)
        known = self.file.read(len(block))  # A server without ranges sends it all again.
        if not block.startswith(known) or (not block and self.arrived < self.size):
            self.response = self.start_again()
            return
        self.size += self.file.write(block[len(known) :])
        self.arrived += len(block)
        if not block:
            self.done.touch()

    def fetch(self, wanted: float) -> None:
        from urllib3.exceptions import HTTPError, IncompleteRead

        pauses = iter(PAUSES)
        while self.size < wanted and not self.done.exists():
            before = self.size
            try:
                self.receive()
            except (OSError, HTTPError) as error:
                self.response, cause = None, _first_cause(error)
                # A host that has never answered is more likely misspelt than busy.
                answered = self.size or isinstance(cause, ConnectionResetError | IncompleteRead)
                if not answered or (pause := next(pauses, None)) is None:
                    cut = isinstance(cause, IncompleteRead)
                    reason = "the download was cut short" if cut else hide_secrets(str(cause))
                    raise Dropped(reason) from None
                time.sleep(pause)
            if self.size > before:
                pauses = iter(PAUSES)

    def readinto(self, buffer: Any) -> int:
        self.fetch(self.position + len(buffer))
        self.file.seek(self.position)
        self.position += (count := self.file.readinto(buffer) or 0)
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self.fetch(float("inf"))
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readable(self) -> bool:
        return True

    seekable = readable

    def close(self) -> None:
        self.file.close()
        if self.response:
            self.response.close()
        super().close()
