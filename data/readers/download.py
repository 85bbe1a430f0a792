"""A URL as a file that is fetched as far as it is read, and that outlasts a dropped connection."""

import io
import string
import time
from http.client import HTTPException, HTTPResponse, IncompleteRead
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from data.files import write_whole
from data.messages import UserError, digest, hide_secrets

PAUSES = 0.1, 0.5, 1, 2, 5  # seconds before each new try; any progress starts them again


class Dropped(UserError):
    """A read from the network failed. What has arrived is kept for the next try."""


class Download(io.RawIOBase):
    def __init__(self, url: str, folder: Path, timeout: float):
        self.url, self.timeout = quote(url, safe=string.punctuation), timeout
        folder.mkdir(exist_ok=True)
        path = folder / digest(hide_secrets(url))
        self.version, self.done = path.with_suffix(".version"), path.with_suffix(".done")
        self.file = path.open("a+b", buffering=0)
        self.size, self.position = path.stat().st_size, 0
        self.response: HTTPResponse | None = None
        self.arrived = 0  # the response's place in the file
        self.begun = False
        if "HIDDEN-" in url and hide_secrets(url) == url:
            raise UserError("its secret was not stored; give the whole URL again, with --data")
        self.fetch(self.size + 1)  # so that an outdated part is dropped before it is read
        self.begun = True

    def connect(self) -> HTTPResponse:
        headers = {"Range": f"bytes={self.size}-"} if self.size else {}
        response = urlopen(Request(self.url, headers=headers), timeout=self.timeout)
        self.arrived = self.size if response.status == 206 else 0
        total = response.length and self.arrived + response.length
        version = f"{response.headers['ETag']} {response.headers['Last-Modified']} {total}"
        if self.size and not (self.version.exists() and self.version.read_text() == version):
            response.close()
            return self.start_again()
        write_whole(self.version, version)
        return response

    def start_again(self) -> HTTPResponse:
        if self.begun:
            raise UserError("it changed during the download; run the command again")
        self.size = self.file.truncate(0)
        return self.connect()

    def receive(self) -> None:
        self.response = self.response or self.connect()
        block = self.response.read1(2**20)
        if not block and self.response.length:  # urllib takes a dropped connection for the end
            raise IncompleteRead(block)
        self.file.seek(self.arrived)
        known = self.file.read(len(block))  # a server without ranges sends it all again
        if not block.startswith(known):
            self.response = self.start_again()
            return
        self.size += self.file.write(block[len(known) :])
        self.arrived += len(block)
        if not block or self.response.length == 0:
            self.done.touch()

    def fetch(self, wanted: float) -> None:
        pauses = iter(PAUSES)
        while self.size < wanted and not self.done.exists():
            before = self.size
            try:
                self.receive()
            except (OSError, HTTPException) as error:
                self.response = None
                if isinstance(error, HTTPError):
                    passing = error.code in (408, 429) or error.code >= 500
                else:  # a host that has never answered is more likely misspelt than busy
                    cause = getattr(error, "reason", error)
                    passing = bool(self.size) or isinstance(
                        cause, ConnectionResetError | IncompleteRead
                    )
                if not passing or (pause := next(pauses, None)) is None:
                    cut = isinstance(error, IncompleteRead)
                    raise Dropped("the download was cut short" if cut else str(error)) from error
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
