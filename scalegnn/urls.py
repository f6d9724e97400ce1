"""Telling URLs from paths, and keeping their credentials out of everything that is printed or saved."""

import os
import re
from urllib.parse import unquote

_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE|GCS|REDIS|SERVICE_ACCOUNT).*(KEY|SECRET|TOKEN|PASSWORD|AUTH|SAS)")
# Azure's file systems are written container@account.
_NO_LOGIN = re.compile(r"abfss?://[a-z0-9-]+@[^@]*|(s3a?|gs|az|azure|https?)://[\w.-]+/.*")


def is_url(place: object) -> bool:
    return isinstance(place, str) and re.match(r"[A-Za-z][\w+]+://", place) is not None


def shown(url: str) -> str:
    """`url` without the parts that can hold credentials."""
    if "@" in url and not _NO_LOGIN.fullmatch(url):
        # A password may hold any character. So may a query, and then neither end is safe.
        login = url.rpartition("@")[0]
        url = url.partition(":")[0] + "://" + ("..." if "?" in login and "=" in login else url.rpartition("@")[2])
    return re.split(r"[?#]", url)[0]


def named(source: str) -> str:
    """For an error about something that may be a mistyped URL."""
    return shown(source) if re.search(r":.*[@?]", source) else source


def without_secrets(text: str, *more: str | None) -> str:
    """A library's message, without URLs' logins and queries, the environment's keys, and `more`."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.match(name)]
    secrets += [form for one in more if one for form in (one, unquote(one))]
    text = re.sub(r"\w+://\S+", lambda match: shown(match[0]), text)
    for secret in sorted((one for one in secrets if len(one) > 3), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
