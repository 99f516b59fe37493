"""Keeping passwords, tokens and signed queries out of everything that a person may read."""

from __future__ import annotations

import re

# A password, even one with an unescaped '/', and any user of a web server, which may be a token.
# Elsewhere a bare name before '@' means something else: hf://repo@rev, abfs://container@account.
_PASSWORD = r"[^/@:\[]*:(?!\d+(?:[/?#]|$)).*@"
_LOGIN = re.compile(
    rf"(?:(?<=://)|(?<=\w\w:/)(?!/)){_PASSWORD}"  # pathlib leaves one slash of the two
    r"|(?:(?<=http://)|(?<=https://)|(?<=http:/)|(?<=https:/))[^/?#]*@",
    re.IGNORECASE | re.DOTALL,
)
_QUERY = re.compile(r"\?.*", re.DOTALL)
_SHORTEST_SIGNATURE = 8
_WORD = re.compile(r"\S+")
_CLOSING_MARKS = "'\").,:;"


def public(url: str) -> str:
    """The URL without its login and its query."""
    links = re.split(r"::(?=[A-Za-z]\w+:)", url)
    return "::".join(_QUERY.sub("", _LOGIN.sub("", link)) for link in links)


def hide_secrets(text: str) -> str:
    """A message, with each URL in it made public."""

    def clean(word: re.Match[str]) -> str:
        url = word[0].rstrip(_CLOSING_MARKS)
        return public(url) + word[0][len(url) :] if ":/" in url else word[0]

    return _WORD.sub(clean, text) if ":/" in text else text


def scrub(text: str, url: str = "") -> str:
    """Another library's message, without the secrets of this URL or of any URL that it quotes."""
    from urllib.parse import unquote

    passwords = [login.removesuffix("@").rpartition(":")[2] for login in _LOGIN.findall(url)]
    values = re.findall(r"=([^&]+)", url.partition("?")[2])
    signatures = [value for value in values if len(value) >= _SHORTEST_SIGNATURE]
    for secret in filter(None, passwords + signatures):
        text = text.replace(secret, "...").replace(unquote(secret), "...")
    return re.sub(r"\?\S+", "", hide_secrets(text))  # a request line has a query, but no scheme
