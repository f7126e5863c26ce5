"""Makes obstore's stores from `storage_options` and the environment, which obstore mostly reads itself."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tensorkeep.storage.bucket import aws, azure, gcp
from tensorkeep.storage.bucket.arguments import Arguments, BadSetting
from tensorkeep.util.arguments import positive_number

VARIABLES = (
    *("AWS_", "AZURE_", "AZURITE_", "GOOGLE_", "CLOUDSDK_CONFIG", "STORAGE_EMULATOR_HOST"),
    "TENSORKEEP_RETRY_SECONDS",
)
"""The prefixes of the environment variables that affect a client."""

_RETRY_SECONDS = 600
_LONGEST_SIGNED_SECONDS = 240  # obstore repeats a request as it was signed, and signatures expire.
_CLOUDS = {"s3": aws.settle, "gs": gcp.settle, "az": azure.settle}


class Settings:
    """obstore's arguments for one bucket. No error from here shows an option's value, which may be secret."""

    def __init__(self, scheme: str, bucket: str, options: Mapping[str, Any]) -> None:
        self._scheme, self._bucket = scheme, bucket
        try:
            self.arguments = Arguments(scheme, bucket, options)
            config = self.arguments.config
            self.retry_seconds = _retry_seconds(
                config.pop("retry_seconds", None), config.pop("retry_config", {})
            )
            _CLOUDS[scheme](self.arguments)
        except BadSetting as problem:
            raise ValueError(f"Cannot use {scheme}://{bucket}. {problem}") from None

    def store(self, *, for_parts: bool) -> Any:
        """Returns a new obstore store.

        One `for_parts` repeats its requests, because only obstore can repeat one part of an upload. `Client`
        repeats all other requests.
        """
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
                config=self.arguments.config,
                client_options=timeouts | self.arguments.connection,
                retry_config=retries,
                credential_provider=self.arguments.provider,
            )
        except exceptions.UnknownConfigurationKeyError as error:
            problem = f"storage_options has an unknown name. {str(error).splitlines()[0]}"
        except (exceptions.BaseError, TypeError, ValueError) as error:
            problem = "A value in storage_options or the environment is of the wrong form. Check them."
            if "Account must be specified" in str(error):
                problem = (
                    "Azure needs an account. Set AZURE_STORAGE_ACCOUNT_NAME, or account_name in "
                    "storage_options."
                )
            elif unknown := re.match(r"Invalid key: (\w+)", str(error)):
                problem = f"storage_options has an unknown name, {unknown[1]!r}. Check its spelling."
        raise ValueError(f"Cannot use {self._scheme}://{self._bucket}. {problem}")


def _retry_seconds(given: Any, retry_config: Mapping[str, Any]) -> float:
    """Returns for how long to repeat a request, from the options or else from the environment."""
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
