"""A URL as a file in the cache, which is fetched again only when it has changed."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from common.files import cache_folder, replacing, write_whole
from common.messages import UserError, digest, note_once, progress
from common.urls import with_secrets
from data.readers.patience import BUSY, FEW, MANY, Patience
from data.seals import is_intact, seal
from data.text import CHUNK, Missing

TIMEOUT = 30  # seconds of silence
PARTIAL = 206  # the status of a reply that holds a range of the file


class Busy(ConnectionError):
    """The server has answered, and may do better later."""


class Unreachable(Missing):
    """The network has failed, which says nothing about the source."""


def _network_errors() -> tuple[type[Exception], ...]:
    import requests
    import urllib3

    return requests.RequestException, urllib3.exceptions.HTTPError, ConnectionError


def download(url: str) -> Path:
    """`url` is without its secrets, as the settings have it."""
    path = cache_folder() / "downloads" / digest(url)
    # A copy without a checksum is used only when the server cannot be asked.
    is_good = is_intact(path)
    try:
        if not (whole := with_secrets(url)):
            raise ConnectionError("its secret was not stored; give the whole URL again")
        _update(url, whole, path, is_good)
    except _network_errors() as error:
        problem = f"{url} cannot be fetched ({_cause(error, url)})"
        if not is_good and (not path.exists() or Path(f"{path}.seal").exists()):
            advice = "without a network, copy the file here and name it with --data"
            raise Unreachable(f"{problem}; {advice}") from None
        note_once(f"{problem}, so an earlier download is used")
    return path


def _cause(error: BaseException, url: str) -> object:
    """The library's own messages repeat a URL, or parts of it, with its secrets."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if "HIDDEN-" in url and type(error) not in (ConnectionError, Busy):
        return getattr(error, "strerror", None) or type(error).__name__
    return error


def _update(url: str, whole: str, path: Path, is_good: bool) -> None:
    """Fetch it unless a good copy has the server's version. A read that is cut goes on."""
    stored, patience = path.with_suffix(".version"), Patience(url)
    have = stored.read_text() if is_good and stored.exists() else None
    with ExitStack() as stack:
        file: BinaryIO | None = None
        begun: Any = {}  # the headers of the reply with which `file` began
        while True:
            reached = file.tell() if file else 0
            try:
                with _ask(url, whole, reached, begun) as reply:
                    if not file:
                        if _validator(reply.headers) and _version(reply.headers) == have:
                            return
                        path.parent.mkdir(parents=True, exist_ok=True)
                        file = stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
                    if reply.status_code != PARTIAL:  # It starts from the beginning.
                        begun = reply.headers
                        file.truncate(file.seek(0))
                    _receive(reply, file, int(begun.get("Content-Length") or 0))
                    break
            except _network_errors() as error:
                reached = max(reached, file.tell() if file else 0)
                # Without a network, or with a good copy at hand, nobody wants to wait for long.
                is_worth_it = reached or (isinstance(error, Busy) and not is_good)
                if not patience.wait(_cause(error, url), reached, MANY if is_worth_it else FEW):
                    raise
    seal(path)
    write_whole(stored, _version(begun))


def _validator(headers: Any) -> str | None:
    """What tells a server which version of its file is meant."""
    return headers.get("ETag") or headers.get("Last-Modified")


def _version(headers: Any) -> str:
    return " ".join(str(headers.get(name)) for name in ("ETag", "Last-Modified", "Content-Length"))


def _ask(url: str, whole: str, reached: int, begun: Any) -> Any:
    """For the rest of the file, if the server can tell that it is still the same one."""
    import requests

    headers = {"Accept-Encoding": "identity"}
    if reached and _validator(begun) and "Content-Encoding" not in begun:
        headers |= {"Range": f"bytes={reached}-", "If-Range": str(_validator(begun))}
    reply = requests.get(whole, headers=headers, stream=True, timeout=TIMEOUT)
    if reply.status_code in (200, 203):
        return reply
    if reply.status_code == PARTIAL and "Range" in headers:
        is_same = _validator(reply.headers) in (None, _validator(begun))  # Some ignore If-Range.
        if is_same and reply.headers.get("Content-Range", "").startswith(f"bytes {reached}-"):
            return reply
        reply.close()
        return _ask(url, whole, 0, {})
    reply.close()
    status = f"HTTP Error {reply.status_code} {reply.reason}"
    if reply.status_code in BUSY:
        raise Busy(status)
    raise UserError(f"{url}: {status}; if you have a copy of the file, name it with --data")


def _receive(reply: Any, file: BinaryIO, size: int) -> None:
    with progress("downloading", size, "B", unit_scale=True, initial=file.tell()) as bar:
        while block := reply.raw.read1(CHUNK, decode_content=True):  # whatever has arrived
            bar.update(file.write(block))
    if not file.tell():
        raise ConnectionError("the server sent nothing")
    if reply.status_code == PARTIAL and file.tell() < size:
        raise ConnectionError("the server sent only a part")
