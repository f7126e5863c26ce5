"""What an error of obstore means. Its text is never passed on: servers repeat credentials in theirs."""

from __future__ import annotations

import errno
import re
from typing import Literal, NamedTuple

from tensorkeep.errors import CheckpointError

_STATUS = re.compile(r"(?:status code|\(code): (\d{3})\b")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_REQUEST = re.compile(r"Error performing [A-Z]+ (https?://)(?:[^/@\s]*@)?([^/?\s]+)([^?\s]*)")
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|specified (bucket|container) does not exist")
_FOR_CREDENTIALS = re.compile(r"/latest/(api/token|meta-data)|/metadata/identity|/computeMetadata/")
_REFUSALS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed"}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "OperationAborted", "InternalError", "SlowDown"}
_NO_OBJECT = {"NoSuchKey", "BlobNotFound"}
_SET_CREDENTIALS = "Log in again, or set the credentials in the environment or in storage_options"
_CAUSES = {
    "certificate": "its certificate is not trusted",
    "dns error": "its name is not known",
    "connection refused": "the connection is refused",
    "timedout": "it does not answer in time",
    "timed out": "it does not answer in time",
}


class StorageError(CheckpointError, OSError):
    """An object store failed. That says nothing about a checkpoint: neither damaged, nor absent."""


class Refused(StorageError, PermissionError):
    pass


class Unavailable(StorageError, ConnectionError):
    pass


class Changed(Exception):
    """A request's condition does not hold."""


class Fault(NamedTuple):
    kind: Literal["absent", "changed", "no bucket", "refused", "lasting", "passing"]
    cause: str  # a clause
    was_answered: bool = True
    is_vague: bool = False  # a 404 that does not say what is absent, as a gateway with no server gives
    advice: str = "Check the endpoint, the region and the network"

    def error(self, url: str) -> Exception:
        """For a fault that is not tried again."""
        if self.kind == "absent":
            return FileNotFoundError(errno.ENOENT, "No such object", str(url))
        if self.kind == "changed":
            return Changed()
        if self.kind == "no bucket":
            return StorageError(
                f"Cannot use {url}: the bucket {url.split('/')[2]!r} does not exist. Check its name and the "
                "endpoint, or create it."
            )
        if self.kind == "refused":
            return Refused(
                f"Access to {url} is denied: {self.cause}. Check the credentials, in the environment or in "
                "storage_options, and what they permit."
            )
        kind = Unavailable if self.kind == "passing" else StorageError
        return kind(f"Cannot use {url}: {self.cause}. {self.advice}.")


def fault_of(error: BaseException) -> Fault | None:
    """`None` for an error that is not obstore's. Its writers raise `OSError`, so all goes by the text."""
    name, text = type(error).__name__, str(error)
    if name == "PanicException":
        if "InvalidHeaderValue" in text:
            return Fault("refused", "a key or a token has a character such as a newline", was_answered=False)
        return Fault("lasting", "the client cannot make a request of these settings", was_answered=False)
    if not isinstance(error, OSError) and not type(error).__module__.startswith("obstore"):
        return None
    request = _REQUEST.search(text)
    server = f"{request[1]}{request[2]}" if request else "the server"
    if request and _FOR_CREDENTIALS.match(request[3]):
        cause = "no credentials are set, and the machine's metadata service gives none"
        is_final = re.search(r"status code: 40[0-4]", text)
        return Fault("refused" if is_final else "passing", cause, False, advice=_SET_CREDENTIALS)
    if "credential provider" in text and not request:
        return Fault(
            "passing", "the profile or the credential provider fails", False, advice=_SET_CREDENTIALS
        )
    if status := _STATUS.search(text):
        return _of_status(int(status[1]), server, text)
    if "redirect without LOCATION" in text:
        return Fault("lasting", "the bucket is in another region (set AWS_REGION)")
    if name in ("InvalidPathError", "NotSupportedError") or "builder error" in text:
        return Fault("lasting", f"the client will not send that request to {server}", was_answered=False)
    if isinstance(error, FileNotFoundError):
        return Fault("absent", "there is no such object")
    if name in ("PreconditionError", "AlreadyExistsError"):
        return Fault("changed", "it has changed")
    cause = next((cause for sign, cause in _CAUSES.items() if sign in text.lower()), "the connection broke")
    return Fault("passing", f"{server} cannot be reached ({cause})", was_answered=False)


def _of_status(status: int, server: str, text: str) -> Fault:
    code = next(iter(_CODE.findall(text)), "")
    cause = f"{server} answers {status} {code}".rstrip()
    if status == 404:
        if code == "NoSuchUpload":  # it was completed or aborted by a request whose reply was lost
            return Fault("passing", cause)
        if _NO_BUCKET.search(text):
            return Fault("no bucket", cause)
        if "list request" in text:  # which fails so for nothing but a missing bucket
            return Fault("no bucket", cause, is_vague=True)
        return Fault("absent", cause, is_vague="performing GET" in text and code not in _NO_OBJECT)
    if status in (401, 403) or code in _REFUSALS:
        return Fault("refused", cause)
    if status in (412, 416) or code == "BlobAlreadyExists":
        return Fault("changed", cause)
    is_passing = status in (408, 409, 429) or (status >= 500 and status != 501) or code in _PASSING_CODES
    return Fault("passing" if is_passing else "lasting", cause)
