"""Chooses the host and the credentials for `az://`, and reads a connection string as Azure's SDK does."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from tensorkeep.storage.bucket.arguments import Arguments, BadSetting, variable

_FIELD = re.compile(
    r"account(name|key)|sharedaccesssignature|defaultendpointsprotocol|endpointsuffix"
    r"|(blob|queue|table|file)(secondary)?endpoint|usedevelopmentstorage|developmentstorageproxyuri"
)
# Microsoft publishes this account and its key, which every emulator has.
_EMULATOR_ACCOUNT = "devstoreaccount1"
_EMULATOR_KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
_SECRETS = ("account_key", "sas_key", "token", "bearer_token", "client_secret", "federated_token_file")
_OTHER_SOURCES = ("use_azure_cli", "credential_type", "fabric_session_token")


def settle(arguments: Arguments) -> None:
    """Completes the arguments from a connection string and the environment."""
    config = arguments.config
    if "use_emulator" in config and arguments.flag("use_emulator"):
        if config.keys() & {"endpoint", "connection_string"}:
            raise BadSetting("use_emulator has an address of its own. Give either it or an endpoint.")
        return
    _apply_connection_string(arguments)
    if account := arguments.setting("account_name") or variable("AZURE_STORAGE_ACCOUNT"):
        if not re.fullmatch(r"[\w-]+", str(account), re.ASCII):  # It becomes part of a host's name.
            raise BadSetting("The account's name may have only letters and digits. Check it.")
        config["account_name"] = account
    if endpoint := config.pop("endpoint", None) or variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"):
        arguments.set_endpoint("endpoint", endpoint)
        config["use_emulator"] = False  # With that variable set, obstore would pass over the endpoint.
    if not arguments.provider and not arguments.is_anonymous:
        _settle_credentials(arguments)


def _apply_connection_string(arguments: Arguments) -> None:
    """Takes what the options lack from their connection string, or else from the environment's."""
    config = arguments.config
    is_an_option = "connection_string" in config
    text = config.pop("connection_string", variable("AZURE_STORAGE_CONNECTION_STRING"))
    has_secret = bool(config.keys() & _SECRETS)
    if text is None or (not is_an_option and has_secret and config.keys() >= {"account_name", "endpoint"}):
        return
    fields = _fields_of(str(text))
    endpoint = fields.get("blobendpoint")
    account = fields.get("accountname") or (endpoint and _account_at(endpoint))
    if not account:
        raise BadSetting("The connection string needs AccountName or BlobEndpoint.")
    wanted = arguments.setting("account_name") if has_secret else config.get("account_name")
    if not is_an_option and wanted not in (None, account):
        return  # The environment's string is for another account.
    if is_an_option:
        config["use_emulator"] = False
    account = config.setdefault("account_name", account)
    if not has_secret and "accountkey" in fields:
        config["account_key"] = fields["accountkey"]
    elif not has_secret and "sharedaccesssignature" in fields:
        config["sas_key"] = fields["sharedaccesssignature"]
    is_overruled = not is_an_option and arguments.setting("endpoint")
    if not endpoint and "endpointsuffix" in fields and not is_overruled:
        protocol = fields.get("defaultendpointsprotocol", "https").lower()
        endpoint = f"{protocol}://{account}.blob.{fields['endpointsuffix']}"
    if endpoint and not config.get("endpoint"):
        config["endpoint"] = endpoint


def _fields_of(text: str) -> dict[str, str]:
    """Returns a connection string's fields. It refuses unknown ones, since a misspelt host would be lost."""
    parts = [part.partition("=") for part in text.split(";") if part.strip()]
    fields = {name.strip().lower(): value.strip() for name, _, value in parts}
    for number, (name, _, value) in enumerate(parts, 1):
        # The name is not shown, because a stray key looks like one.
        if not _FIELD.fullmatch(name.strip().lower()) or not value.strip():
            raise BadSetting(
                f"Part {number} of the connection string has an unknown name or no value. Check it."
            )
    if "blobsecondaryendpoint" in fields and "blobendpoint" not in fields:
        raise BadSetting("The connection string has BlobSecondaryEndpoint, but no BlobEndpoint. Add that.")
    if fields.get("usedevelopmentstorage", "").lower() != "true":
        return fields
    host = re.sub(r"(:\d+)?/?$", "", fields.get("developmentstorageproxyuri", "http://127.0.0.1"), count=1)
    return {
        "accountname": _EMULATOR_ACCOUNT,
        "accountkey": _EMULATOR_KEY,
        "blobendpoint": f"{host}:10000/{_EMULATOR_ACCOUNT}",
    }


def _account_at(endpoint: str) -> str:
    """Returns the account that an endpoint names: in its path, as an emulator's does, or else in its host."""
    try:
        url = urlsplit(endpoint)
    except ValueError:
        return ""
    return url.path.strip("/").partition("/")[0] or (url.hostname or "").partition(".")[0]


def _settle_credentials(arguments: Arguments) -> None:
    """Keeps obstore from asking a login server or the machine when other credentials are named."""
    config, setting = arguments.config, arguments.setting
    has_application = setting("client_secret") or setting("federated_token_file")
    if "sas_key" in config and "credential_type" not in config:
        # obstore would prefer any other kind that it finds in the environment.
        if config.keys() & _SECRETS == {"sas_key"}:
            signature = config["sas_key"]
            arguments.provider = lambda: {"sas_token": signature, "expires_at": None}
        return
    plain = ("account_key", "access_key", "master_key", "sas_key", "sas_token", "token", "bearer_token")
    if any(map(setting, (*plain, *_OTHER_SOURCES))):
        return
    if has_application:
        if not (setting("client_id") and (setting("tenant_id") or setting("authority_id"))):
            raise BadSetting("A client secret or a token file needs AZURE_CLIENT_ID and AZURE_TENANT_ID.")
    elif key := variable("AZURE_STORAGE_KEY"):  # This is the name that Azure's command reads.
        config["account_key"] = key
    elif variable("AZURE_CLIENT_CERTIFICATE_PATH"):
        raise BadSetting(
            "obstore cannot log in with AZURE_CLIENT_CERTIFICATE_PATH. Pass its AzureCredentialProvider as "
            "credential_provider in storage_options."
        )
