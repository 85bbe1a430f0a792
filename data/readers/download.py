"""A URL as a file in the cache, which is fetched again only when it has changed."""

from pathlib import Path

from common.files import cache_folder, replacing, write_whole
from common.messages import UserError, digest, note_once, progress
from common.urls import with_secrets
from data.seals import is_intact, seal
from data.text import CHUNK, Missing

TIMEOUT, RETRIES, BACKOFF = 30, 5, 0.2  # seconds of silence; new tries; the first pause's seconds
BUSY = 202, 408, 429, *range(500, 600)  # what a server answers that may do better later


class Unreachable(Missing):
    """The network has failed, which says nothing about the source."""


def download(url: str) -> Path:
    """`url` is without its secrets, as the settings have it."""
    import requests

    path = cache_folder() / "downloads" / digest(url)
    # A copy without a checksum is used only when the server cannot be asked.
    is_good = is_intact(path)
    try:
        if not (whole := with_secrets(url)):
            raise ConnectionError("its secret was not stored; give the whole URL again")
        _update(url, whole, path, is_good)
    except (requests.RequestException, ConnectionError) as error:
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
    if "HIDDEN-" in url and type(error) is not ConnectionError:
        return getattr(error, "strerror", None) or type(error).__name__
    return error


def _update(url: str, whole: str, path: Path, is_good: bool) -> None:
    import requests

    is_public = whole == url  # urllib3 logs the URL after a failed connection.
    retry = requests.adapters.Retry(
        RETRIES,
        connect=1 if is_public else 0,
        read=RETRIES if is_public else 0,
        other=0,
        backoff_factor=BACKOFF,
        status_forcelist=BUSY,
        raise_on_status=False,
        respect_retry_after_header=False,  # A server may ask for hours.
    )
    with requests.Session() as session:
        for scheme in "http://", "https://":
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        plain = {"Accept-Encoding": "identity"}
        reply = session.get(whole, headers=plain, stream=True, timeout=TIMEOUT)
        status = f"HTTP Error {reply.status_code} {reply.reason}"
        if reply.status_code in BUSY and is_good:
            raise ConnectionError(status)
        if reply.status_code not in (200, 203):
            raise UserError(f"{url}: {status}; if you have a copy of the file, name it with --data")
        tag, date, size = map(reply.headers.get, ["ETag", "Last-Modified", "Content-Length"])
        version, stored = f"{tag} {date} {size}", path.with_suffix(".version")
        if (tag or date) and is_good and stored.exists() and stored.read_text() == version:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(path) as partial,
            partial.open("wb") as file,
            progress("downloading", int(size or 0), "B", unit_scale=True) as bar,
        ):
            for block in reply.iter_content(CHUNK):
                bar.update(file.write(block))
            if not file.tell():
                raise ConnectionError("the server sent nothing")
        seal(path)
        write_whole(stored, version)
