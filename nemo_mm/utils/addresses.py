"""Tell an address from a path, and keep the credentials in one out of messages and settings."""

import re

from nemo_mm.errors import ConfigError, without_secrets

OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "hf", "memory")
"""The kinds of address that a record may give. None names a server, so no record chooses one."""
_ADDRESS = re.compile(r"(?:\w+::)*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_CHAIN = re.compile(r"::[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def protocol_of(location: object) -> str | None:
    """Return the `s3` of `s3://bucket/key`. A local path has none."""
    match = _ADDRESS.match(location) if isinstance(location, str) else None
    return match[1].lower() if match and match[1].lower() != "file" else None


def is_known(location: object) -> bool:
    """Return whether a location is an address of a kind that fsspec has heard of."""
    if not (protocol := protocol_of(location)):
        return False
    import fsspec

    return protocol in fsspec.registry or protocol in fsspec.available_protocols()


def address_problem(address: str) -> str | None:
    """Say why an address cannot be used. Addresses are logged and stored, so none has a secret."""
    if (shown := without_secrets(address)) != address:
        return (
            f"{shown} holds a login or a signature, which would be stored with the run. Give the "
            "plain address, and the credentials as the store's own tools take them, such as in "
            "AWS_PROFILE, GOOGLE_APPLICATION_CREDENTIALS or HF_TOKEN"
        )
    if _CHAIN.search(address):
        last = address.rpartition("::")[2]
        return f"{address} chains several addresses. Give one, such as {last}; files are cached"
    return None


def check_address(location: object, key: str) -> None:
    """Refuse a setting that holds credentials. A plugin's own kind of address is its own affair."""
    if (is_known(location) or protocol_of(location) == "msc") and (
        problem := address_problem(str(location))
    ):
        raise ConfigError(f"{key}: {problem}.")
