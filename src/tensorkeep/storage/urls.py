"""The URLs of object stores."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import UnsupportedError

SCHEMES = ("s3", "gs", "az")

# pathlib makes one slash of the two, and that must not become a local folder named "s3:".
_SCHEME = re.compile(rf"([a-z][a-z0-9+.-]+)://|({'|'.join(SCHEMES)}):/", re.IGNORECASE)
_MANGLED = re.compile(
    rf"(?:^|[/\\])\s*({'|'.join(SCHEMES)}|s3a|gcs|abfss?|azure|hdfs|https?|file):(?=[/\\]|$)", re.IGNORECASE
)
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_SIGNED = re.compile(r"\?.*\b(sig|signature|credential|token|key|secret)\w*=", re.IGNORECASE)


class Url(str):
    """A string `scheme://bucket/key` with its storage options, which it neither prints nor pickles."""

    options: Mapping[str, Any]
    _tensorkeep_is_text = True  # A state may hold a URL, and stores only its text.

    def __new__(cls, text: str, options: Mapping[str, Any]) -> Url:
        url = super().__new__(cls, text)
        url.options = options
        return url

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    @property
    def scheme(self) -> str:
        return self.partition(":")[0]

    @property
    def bucket(self) -> str:
        return self.split("/")[2]

    @property
    def key(self) -> str:
        return "".join(self.split("/", 3)[3:])

    @property
    def parent(self) -> Url:
        return Url(self.rpartition("/")[0], self.options) if self.key else self

    def child(self, name: str) -> Url:
        return Url(f"{self}/{name}", self.options)


def path_of_file_url(text: str) -> str:
    """Returns the path that a `file://` URL means, and any other text as it is."""
    if text[:7].lower() != "file://":
        return text
    from urllib.request import url2pathname

    host, slash, path = text[7:].partition("/")
    if host.lower() not in ("", "localhost") or not slash:
        raise ValueError(f"{text!r} names the host {host!r}. A local path is written file:///path.")
    return url2pathname(f"/{path}")


def as_url(path: object) -> Url | None:
    """Returns the path as a `Url`, or `None` if it is local.

    It raises for a URL that cannot be used, with a message that repeats no secret from it.
    """
    if isinstance(path, Url):
        return path
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    # `str` is tried first, because the path classes for clouds answer `os.fspath` with a download.
    match = _SCHEME.match(str(path)) or _SCHEME.match(os.fsdecode(path))
    if not match:
        return None
    scheme, rest = (match[1] or match[2]).lower(), match.string[match.end() :]
    if scheme == "file":
        return None
    if scheme not in SCHEMES:
        raise UnsupportedError(
            f"{scheme}:// URLs are not supported. Use s3://, gs://, az://, or a mounted file system."
        )
    bucket, _, key = rest.partition("/")
    if not _BUCKET.fullmatch(bucket) or _SIGNED.search(key):
        raise ValueError(
            f"This {scheme}:// URL is not of the form {scheme}://bucket/path. Credentials and endpoints go "
            "into the environment, or into storage_options."
        )
    steps = [step for step in key.split("/") if step not in ("", ".")]
    if ".." in steps or not key.isprintable():
        raise ValueError(
            f"{match.string!r} has '..' or a control character, which no object's name may. Write the path "
            "without it."
        )
    return Url("/".join([f"{scheme}://{bucket}", *steps]), {})


def refuse_mangled(path: str) -> None:
    """Raises `ValueError` if a local path looks like a URL that has been through `abspath` or `join`.

    A run that was meant for a bucket must not end up on a disk that vanishes with its machine.
    """
    if (match := _MANGLED.search(path)) and not os.path.isdir(path[: match.end()]):
        raise ValueError(
            f"The path that begins {path[: match.end()]!r} looks like a URL that has been treated as a local "
            "path, as by abspath() or join(). Pass s3://, gs:// or az:// URLs as they are."
        )
