"""obstore's arguments, as `storage_options` gives them, for each cloud's module to complete.

No error from here or from those modules shows a value, which may be secret.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}
_ENDPOINT = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)
# These are the options' names in fsspec and boto3, and obstore's second names.
_SYNONYMS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "base_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
    "profile_name": "profile",
    "service_account_path": "service_account",
    "access_key": "account_key",
    "master_key": "account_key",
    "sas_token": "sas_key",
    "authority_id": "tenant_id",
}
_CONNECTION_OPTION = re.compile(
    r"allow_\w+|\w*timeout|(http[12]|pool|proxy)_\w+|default_(headers|content_type)|user_agent"
    r"|root_certificate|randomize_addresses"
)
_TRUE, _FALSE = ("true", "1", "yes", "y", "on"), ("false", "0", "no", "n", "off")


class BadSetting(Exception):
    """Says in whole sentences what is wrong with the settings."""


class Arguments:
    """The `config`, the options of the `connection`, and the credential `provider` for one bucket."""

    def __init__(self, scheme: str, bucket: str, options: Mapping[str, Any]) -> None:
        self.bucket, self._prefix = bucket, _PREFIXES[scheme]
        self.config: dict[str, Any] = {}
        self.connection: dict[str, Any] = {}
        for name, value in _flattened(options, self._prefix):
            kept = self.connection if _CONNECTION_OPTION.fullmatch(name) else self.config
            if kept.setdefault(name, value) != value:
                raise BadSetting(f"storage_options gives {name} twice, with different values. Keep one.")
        self.provider = self.config.pop("credential_provider", None)
        self.is_anonymous = self.flag("skip_signature")
        # obstore forgets these variables as soon as it is given any option for the connection.
        for name in ("proxy_url", "proxy_excludes", "proxy_ca_certificate"):
            if value := self._variable_for(name):
                self.connection.setdefault(name, value)

    def setting(self, name: str) -> Any:
        """Returns an option, or else the variable that obstore reads in its place, or else `None`."""
        return self.config[name] if name in self.config else self._variable_for(name)

    def flag(self, name: str) -> bool:
        """Returns a setting that is true or false, which may be given as text."""
        if (value := self.setting(name)) is None:
            return False
        if str(value).lower() not in _TRUE + _FALSE:
            raise BadSetting(f"The setting {name} must be true or false.")
        self.config[name] = is_set = str(value).lower() in _TRUE
        return is_set

    def set_endpoint(self, name: str, endpoint: object) -> None:
        """Checks an endpoint's form, and puts it into `config` under that name."""
        if not _ENDPOINT.fullmatch(text := str(endpoint)):
            raise BadSetting(
                "The endpoint is not of the form https://host:port. Check storage_options, the environment, "
                "and any profile or connection string."
            )
        self.config[name] = text.rstrip("/")
        if text.startswith("http://"):
            self.connection.setdefault("allow_http", True)

    def _variable_for(self, name: str) -> str | None:
        prefixes = ("azure_storage_", "azure_") if self._prefix == "azure_" else (self._prefix,)
        return variable(*(f"{prefix}{name}".upper() for prefix in prefixes))


def variable(*names: str) -> str | None:
    """Returns the value of the first of these environment variables that is set and not empty."""
    return next(filter(None, map(os.environ.get, names)), None)


def _flattened(options: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields nested options one by one, under obstore's names without the cloud's prefix."""
    for name, value in options.items():
        if name in ("config", "client_options", "client_kwargs") and isinstance(value, Mapping):
            yield from _flattened(value, prefix)
        elif value is not None:
            name = str(name).lower().removeprefix("azure_storage_" if prefix == "azure_" else "")
            name = name.removeprefix(prefix)
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if name.endswith("timeout") and re.fullmatch(r"\d{1,9}(\.\d*)?", str(value)):
                value = timedelta(seconds=float(value))
            yield _SYNONYMS.get(name, name), value.strip() if isinstance(value, str) else value
