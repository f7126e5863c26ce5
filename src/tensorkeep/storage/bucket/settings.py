"""Makes obstore's stores from `storage_options` and the environment, which obstore mostly reads itself."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tensorkeep.arguments import positive_number
from tensorkeep.errors import UnsupportedError

VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "TENSORKEEP_RETRY_SECONDS")
"""How the names of all the variables that matter begin."""

_RETRY_SECONDS = 600
_LONGEST_SIGNED_SECONDS = 240  # obstore repeats a request as it was signed, and signatures expire
_FAMILIES = {"s3": "aws_", "gs": "google_", "az": "azure_storage_"}
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_ENDPOINT = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)
# As fsspec and boto3 spell them.
_SYNONYMS = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "base_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
    "profile_name": "profile",
}
_OF_THE_CONNECTION = re.compile(
    r"allow_\w+|\w*timeout|(http[12]|pool|proxy)_\w+|default_(headers|content_type)|user_agent"
    r"|root_certificate|randomize_addresses"
)
_IN_A_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
}


class Settings:
    """No message from here has an option's value in it."""

    def __init__(self, scheme: str, bucket: str, options: Mapping[str, Any]) -> None:
        self._scheme, self._bucket = scheme, bucket
        self._config = config = _flattened(options, _FAMILIES[scheme])
        self._connection = {
            name: config.pop(name) for name in [*config] if _OF_THE_CONNECTION.fullmatch(name)
        }
        self._provider = config.pop("credential_provider", None)
        self.retry_seconds = _retry_seconds(config.pop("retry_seconds", None), config.pop("retry_config", {}))
        if scheme == "az":
            self._read_connection_string()
        self._settle_endpoint()
        if scheme == "s3":
            self._settle_aws_credentials()
            # The bulk call hides a refusal in a 200, and some servers lack it.
            config.setdefault("disable_bulk_delete", True)

    def store(self, *, for_parts: bool) -> Any:
        """Only obstore can repeat one part of an upload. All other requests are repeated by the client."""
        from obstore import exceptions, store

        # A read timeout also runs while a request's body is being sent.
        timeouts = {"timeout": "5min"} if for_parts else {"timeout": "5min", "read_timeout": "30s"}
        retries = {
            "max_retries": 1000 if for_parts and self.retry_seconds else 0,
            "retry_timeout": timedelta(seconds=min(self.retry_seconds, _LONGEST_SIGNED_SECONDS)),
            "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=10)},
        }
        kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[self._scheme]
        try:
            return kind(
                self._bucket,
                config=self._config,
                client_options=timeouts | self._connection,
                retry_config=retries,
                credential_provider=self._provider,
            )
        except exceptions.UnknownConfigurationKeyError as error:
            problem = f"storage_options has an unknown name. {str(error).splitlines()[0]}"
        except (exceptions.BaseError, TypeError, ValueError) as error:
            problem = (
                "Azure needs an account. Set AZURE_STORAGE_ACCOUNT_NAME, or account_name in storage_options."
                if "Account must be specified" in str(error)
                else "A value in storage_options or the environment is of the wrong form. Check them."
            )
        raise ValueError(f"Cannot use {self._scheme}://{self._bucket}. {problem}")

    def _read_connection_string(self) -> None:
        has_account = {"account_name", "account_key", "sas_key", "sas_token"} & self._config.keys()
        usual = "" if has_account else os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "")
        for part in self._config.pop("connection_string", usual).split(";"):
            name, _, value = part.partition("=")
            if known := _IN_A_CONNECTION_STRING.get(name.strip().lower()):
                self._config.setdefault(known, value)

    def _settle_endpoint(self) -> None:
        usual = filter(None, map(os.environ.get, _ENDPOINT_VARIABLES[self._scheme]))
        if endpoint := self._config.pop("endpoint", None) or next(usual, None):
            if not _ENDPOINT.fullmatch(str(endpoint)):
                raise ValueError(
                    f"The endpoint for {self._scheme}:// is not of the form https://host:port. Check "
                    f"storage_options and {_ENDPOINT_VARIABLES[self._scheme][0]}."
                )
            # Under the name that outranks every variable.
            name = {"s3": "aws_endpoint_url_s3", "gs": "base_url", "az": "endpoint"}[self._scheme]
            self._config[name] = endpoint
            if endpoint.startswith("http://"):
                self._connection.setdefault("allow_http", True)

    def _settle_aws_credentials(self) -> None:
        config = self._config
        has_keys = {"access_key_id", "secret_access_key"} <= config.keys()
        is_settled = has_keys or "skip_signature" in config or "AWS_ACCESS_KEY_ID" in os.environ
        profile = config.pop("profile", None if is_settled else os.environ.get("AWS_PROFILE"))
        if self._provider:
            return
        if profile:
            self._provider = _profile_provider(profile, config)
        elif (
            has_keys and not {"token", "session_token"} & config.keys() and "AWS_SESSION_TOKEN" in os.environ
        ):
            # obstore would add that token, which belongs to other keys.
            keys = {name: config[name] for name in ("access_key_id", "secret_access_key")}
            self._provider = lambda: {**keys, "token": None, "expires_at": None}


def _flattened(options: Mapping[str, Any], family: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if name in ("config", "client_options", "client_kwargs") and isinstance(value, Mapping):
            flat |= _flattened(value, family)
        elif value is not None:
            name = str(name).lower().removeprefix(family)
            flat[_SYNONYMS.get(name, name)] = value.strip() if isinstance(value, str) else value
    return flat


def _retry_seconds(given: Any, retry_config: Mapping[str, Any]) -> float:
    if given is not None:
        return positive_number("retry_seconds", given, or_zero=True)
    if retry_config.get("max_retries") == 0:
        return 0
    if "retry_timeout" in retry_config:
        return float(retry_config["retry_timeout"].total_seconds())
    text = os.environ.get("TENSORKEEP_RETRY_SECONDS") or str(_RETRY_SECONDS)
    if not re.fullmatch(r"\d{1,9}(\.\d*)?", text):
        raise ValueError(f"TENSORKEEP_RETRY_SECONDS must be a number of seconds, not {text!r}.")
    return float(text)


def _profile_provider(profile: str, config: dict[str, Any]) -> Any:
    try:
        from obstore.auth.boto3 import Boto3CredentialProvider, boto3  # type: ignore[attr-defined]
    except ImportError:
        raise UnsupportedError(
            f"The AWS profile {profile!r} needs boto3. Install it, or set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        ) from None
    try:
        session = boto3.Session(profile_name=profile)
        if session.region_name and "AWS_REGION" not in os.environ:
            config.setdefault("region", session.region_name)
        return Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    except Exception as error:
        problem = type(error).__name__
    raise ValueError(f"The AWS profile {profile!r} gives no credentials ({problem}). Check it.")
