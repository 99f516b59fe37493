"""The settings that decide which server a URL leads to. They are part of its key in the cache."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

_VARIABLES = {"hf": ("HF_ENDPOINT",), "s3": ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL")}
_AZURE = ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING")
_FURTHER_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"),
    **dict.fromkeys(("gs", "gcs"), ("STORAGE_EMULATOR_HOST",)),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
}
_SAME_DRIVER = (("s3", "s3a"), ("gs", "gcs"), ("abfs", "abfss", "az"))
_PLACE_OPTION = re.compile("endpoint|host|port$|url|account_name|connection_string")


def endpoint_settings(url: str) -> list[str]:
    """Found with no request, so that they are the same offline. They may hold secrets."""
    settings: list[str] = []
    for protocol in re.findall(r"(?:^|::)([A-Za-z][\w+.-]+)://", url.strip()):
        protocol = "s3" if protocol.lower() == "s3a" else protocol.lower()
        usual = [os.environ.get(name, "") for name in _VARIABLES.get(protocol, ())]
        further = [os.environ.get(name, "") for name in _FURTHER_VARIABLES.get(protocol, ())]
        if protocol not in ("http", "https", "hf"):
            further += _configured(protocol)
        settings += usual + [setting for setting in further if setting and setting not in usual]
    return settings


def _configured(protocol: str) -> list[str]:
    """Those in fsspec's configuration, and in the AWS profile."""
    found: list[str] = []
    with contextlib.suppress(ImportError):  # opening the URL will name what to install
        from fsspec.config import conf

        names = next((names for names in _SAME_DRIVER if protocol in names), (protocol,))
        options = {key: value for name in names for key, value in conf.get(name, {}).items()}
        found += _places(options)
        if protocol == "s3":
            found += _places(_aws_profile(options.get("profile")))
    return found


def _aws_profile(name: str | None) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    with contextlib.suppress(BotoCoreError):  # the driver will say what is wrong
        session = Session(profile=name)
        profile = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        return {"endpoint_url": profile.get("endpoint_url"), "s3": services.get("s3")}
    return {}


def _places(options: dict[str, Any]) -> Iterator[str]:
    for key, value in sorted(options.items()):
        if isinstance(value, dict):
            yield from _places(value)
        elif value and _PLACE_OPTION.search(key):
            yield str(value)
