"""Keeping passwords, tokens and signed queries out of everything that a person may read."""

from __future__ import annotations

import re
from urllib.parse import unquote

# A password, even one with an unescaped '/', and any user of a web server, which may be a token.
# Elsewhere a bare name before '@' means something else: hf://repo@rev, abfs://container@account.
_LOGIN = re.compile(
    r"(?<=://)[^/@:\[]*:(?!\d+(?:[/?#]|$)).*@|(?:(?<=http://)|(?<=https://))[^/?#]*@", re.I | re.S
)
_QUERY = re.compile(r"\?.*", re.S)


def public(url: str) -> str:
    """The URL without its login and its query."""
    links = re.split(r"::(?=[A-Za-z]\w+:)", url)
    return "::".join(_QUERY.sub("", _LOGIN.sub("", link)) for link in links)


def scrub(text: str, url: str = "") -> str:
    """Another library's message, without the secrets of this URL or of any URL that it quotes."""
    hidden = [login.removesuffix("@").rpartition(":")[2] for login in _LOGIN.findall(url)]
    hidden += [value for value in re.findall(r"=([^&]+)", url.partition("?")[2]) if len(value) > 7]
    for secret in filter(None, hidden):
        text = text.replace(secret, "...").replace(unquote(secret), "...")
    return re.sub(r"\S*(://|\?\S)\S*", lambda word: public(word[0]), text)
