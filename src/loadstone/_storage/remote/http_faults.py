"""Which failures of a connection may pass, and how to tell them.

urllib3's exceptions quote whole URLs, so ours are raised outside the `except` that caught one.
"""

from __future__ import annotations

import re
import socket
import ssl

from urllib3 import exceptions

from loadstone._errors import SourceError
from loadstone._storage.remote.retries import (
    PASSING_STATUSES,
    TransientError,
    UnreachableError,
    causes_of,
)

_TUNNEL = re.compile(r"Tunnel connection failed: (\d+)")


def lasting_fault(label: str, error: Exception, *, known_host: bool) -> SourceError | None:
    """The error to raise, if trying again cannot help. A `known_host` has answered before."""
    for cause in causes_of(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return SourceError(
                label,
                f"the server's certificate is not trusted ({cause.verify_message}). If your "
                "network has its own authority, name its file in SSL_CERT_FILE.",
            )
        if isinstance(cause, ssl.SSLError) and cause.errno == ssl.SSL_ERROR_SSL and not known_host:
            if "EOF" not in str(cause):
                return SourceError(
                    label, "no secure connection can be agreed. Check that the port speaks https."
                )
        if isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN:
            if not known_host:
                return UnreachableError(
                    label, "the host is not known. Check the URL and the network."
                )
        if (tunnel := _TUNNEL.match(str(cause))) and int(tunnel[1]) not in PASSING_STATUSES:
            return UnreachableError(
                label, f"the proxy answered {tunnel[1]}. Check HTTPS_PROXY, its login and NO_PROXY."
            )
    if isinstance(error, ValueError) and not isinstance(error, exceptions.ProtocolError):
        return SourceError(label, "the address, the token or the proxy is malformed. Check them.")
    return None


def passing_fault(error: Exception) -> TransientError:
    party = "the proxy" if isinstance(error, exceptions.ProxyError) else "the server"
    text = f"the reply from {party} broke off"
    for cause in causes_of(error):
        if isinstance(cause, TimeoutError | exceptions.ReadTimeoutError):
            text = f"{party} did not answer in time (LOADSTONE_TIMEOUT)"
        elif isinstance(cause, OSError) and cause.strerror:
            text = f"the connection to {party} failed ({cause.strerror.lower()})"
        elif tunnel := _TUNNEL.match(str(cause)):
            text = f"the proxy answered {tunnel[1]}"
        else:
            continue
        break
    return TransientError(text, answered=False)
