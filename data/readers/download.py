"""A URL as a file in the cache, which is fetched again only when it has changed."""

from pathlib import Path

from common.files import cache_folder, replacing, write_whole
from common.messages import UserError, digest, hide_secrets, note, progress
from data.text import CHUNK, Missing

TIMEOUT, RETRIES, BACKOFF = 30, 5, 0.2  # seconds of silence; new tries; the first pause's seconds


class Unreachable(Missing):
    """The network has failed, which says nothing about the source."""


def download(url: str) -> Path:
    import requests

    shown, path = hide_secrets(url), cache_folder() / "downloads" / digest(hide_secrets(url))
    try:
        if "HIDDEN-" in url and shown == url:
            raise ConnectionError("its secret was not stored; give the whole URL again")
        _update(url, path)
    except (requests.RequestException, ConnectionError) as error:
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:  # The outer ones repeat the secrets.
            cause = inner
        problem = f"{shown} cannot be fetched ({hide_secrets(str(cause))})"
        if not path.exists():
            advice = "without a network, copy the file here and name it with --data"
            raise Unreachable(f"{problem}; {advice}") from None
        note(f"{problem}, so an earlier download is used")
    return path


def _update(url: str, path: Path) -> None:
    import requests

    is_public = hide_secrets(url) == url  # urllib3 logs the URL after a failed connection.
    retry = requests.adapters.Retry(
        RETRIES,
        connect=int(is_public),
        read=RETRIES if is_public else 0,
        other=0,
        backoff_factor=BACKOFF,
        status_forcelist=(202, 408, 429, *range(500, 600)),
        raise_on_status=False,
        respect_retry_after_header=False,  # A server may ask for hours.
    )
    with requests.Session() as session:
        for scheme in "http://", "https://":
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        plain = {"Accept-Encoding": "identity"}
        reply = session.get(url, headers=plain, stream=True, timeout=TIMEOUT)
        if reply.status_code not in (200, 203):
            problem = f"{hide_secrets(url)}: HTTP Error {reply.status_code} {reply.reason}"
            raise UserError(f"{problem}; if you have a copy of the file, name it with --data")
        tag, date, size = map(reply.headers.get, ["ETag", "Last-Modified", "Content-Length"])
        version, stored = f"{tag} {date} {size}", path.with_suffix(".version")
        if (tag or date) and path.exists() and stored.exists() and stored.read_text() == version:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(path) as partial,
            partial.open("wb") as file,
            progress("downloading", int(size or 0), "B", unit_scale=True) as bar,
        ):
            for block in reply.iter_content(CHUNK):
                bar.update(file.write(block))
        write_whole(stored, version)
