"""A URL's secrets are taken out where it enters, and only its download gets them back."""

import hashlib
import re
from urllib.parse import quote

FREE_TEXT = "--prompt", "--system", "--stop", "--text", "--split-on"  # flags that hold no address
_WHOLE: dict[str, str] = {}  # each URL as it was given, by its hidden form


def hide_secrets(name: str) -> str:
    """A URL without its user information and query values. Digests keep different ones apart."""
    scheme, separator, rest = name.partition("://")
    if not separator:
        return name
    # The user information ends at the last @ before the path. But a password may hold a / too.
    user = re.match(r"[^/?#]+(?=@)|[^/?#:\[]*:(?:\d+/[^?#]*|(?!\d+[/?#]).*)(?=@)", rest)
    login, rest = (user[0], rest[user.end() :]) if user else ("", rest)
    query = r"([?&#](?:[\w.%-]+=(?=[^=]))?)([^&#]+)"
    shown = re.sub(query, lambda found: found[1] + _hidden(found[2]), rest)
    hidden = f"{scheme}://{_hidden(login)}{shown}"
    if hidden != name:
        if not re.match(r"[^/]*:\d+/", login):  # That is a host and a port after all.
            login = quote(login, safe=":%")
        _WHOLE[hidden] = f"{scheme}://{login}{rest}"
    return hidden


def _hidden(secret: str) -> str:
    if not secret or secret.startswith("HIDDEN-"):
        return secret
    return f"HIDDEN-{hashlib.sha256(secret.encode(errors='replace')).hexdigest()[:6]}"


def with_secrets(hidden: str) -> str | None:
    """The URL as it was given, or None if this process has met only its hidden form."""
    return _WHOLE.get(hidden) if "HIDDEN-" in hidden else hidden


def without_secrets(argv: list[str]) -> list[str]:
    """A command's arguments, in which URLs may stand as in --vary data=URL,URL."""
    words, flag = [], ""
    for word in argv:
        if word.startswith("--"):
            flag = word.partition("=")[0].replace("_", "-")
        start = re.search(r"(?i)\b[a-z][a-z0-9+]*://", word)
        if start and flag not in FREE_TEXT:
            names = [word[start.start() :]]
            if flag in ("--vary", "--across"):
                names = re.split(r",(?![^,/]*@)", names[0])  # A password may hold a comma.
            word = word[: start.start()] + ",".join(map(hide_secrets, names))
        words.append(word)
    return words
