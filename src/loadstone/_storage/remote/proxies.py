"""Which proxy the environment names for a URL."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import urllib.request
from urllib.parse import SplitResult


def port_of(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def proxy_for(url: SplitResult) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy:
        return None
    if "no" not in proxies:  # macOS and Windows keep exceptions of their own
        return None if urllib.request.proxy_bypass(url.netloc) else proxy
    entries = re.findall(r"[^,\s]+", proxies["no"].lower())
    return None if any(_exempts(entry, url) for entry in entries) else proxy


def _exempts(entry: str, url: SplitResult) -> bool:
    """Whether an entry of NO_PROXY covers the URL, in any form that curl, Go or httpx takes."""
    scheme, _, entry = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    entry = entry.rstrip("/")
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", entry):
        if int(with_port[2]) != port_of(url):
            return False
        entry = with_port[1]
    if entry == "*":
        return True
    host = (url.hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = entry.lstrip("*").strip(".")
        return bool(domain) and (host == domain or host.endswith(f".{domain}"))
    with contextlib.suppress(ValueError):
        return address in ipaddress.ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
    return entry.endswith(".*") and host.startswith(entry[:-1])  # 10.*
