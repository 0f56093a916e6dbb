"""Choosing the client for a URL or a file system."""

from __future__ import annotations

import importlib.util
import inspect
import re
from collections.abc import Mapping
from typing import Any

from pyarrow import fs as arrow_fs

from tabload.errors import SourceError
from tabload.io.remote.faults import redact
from tabload.io.remote.filesystems import ArrowStorage, FsspecStorage
from tabload.io.remote.hub import HubStorage, is_hub
from tabload.io.remote.objects import CLIENT_OPTIONS, ObjectStorage
from tabload.io.remote.options import Limits, secrets_in, split_limits, unknown_option
from tabload.io.remote.s3 import connect_to_s3
from tabload.io.remote.storage import RemoteStorage
from tabload.io.remote.web import WebStorage

# polars' options for each store, without the prefix that they may have.
_GOOGLE = {
    *("service_account", "service_account_path", "service_account_key", "base_url"),
    *("application_credentials", "bearer_token", "skip_signature"),
}
_AZURE = {
    *("account_name", "account_key", "access_key", "master_key", "sas_key", "sas_token", "token"),
    *("bearer_token", "client_id", "client_secret", "tenant_id", "authority_id", "authority_host"),
    *("endpoint", "use_emulator", "use_fabric_endpoint", "use_azure_cli", "skip_signature"),
    *("msi_endpoint", "identity_endpoint", "object_id", "msi_resource_id", "federated_token_file"),
}
_FSSPEC = {"skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"}
_FSSPEC_WEB = {
    *("client_kwargs", "get_client", "auth", "cookies", "params", "proxy", "ssl", "verify_ssl"),
    *("allow_redirects", "block_size", "cache_type", "cache_options", "encoded", "same_scheme"),
    *("simple_links", "size_policy", "proxy_auth", "proxy_headers", "max_redirects", *_FSSPEC),
}
_HUB = {"token", "endpoint", "block_size", "expand_info", "max_workers", *_FSSPEC}


def wrap(filesystem: Any, limits: Limits, prefix: str = "") -> RemoteStorage:
    if isinstance(filesystem, arrow_fs.FileSystem):
        return ArrowStorage(filesystem, limits, prefix)
    return (HubStorage if is_hub(filesystem) else FsspecStorage)(filesystem, limits, prefix)


def connect(scheme: str, bucket: str, url: str, given: Mapping[str, Any]) -> RemoteStorage:
    """tabload's own choice of client, or fsspec's if only that knows the scheme or an option."""
    limits, options = split_limits(given)
    storage = None
    if scheme in ("s3", "s3a"):
        storage = connect_to_s3(scheme, bucket, options, limits)
    elif scheme in ("gs", "gcs"):
        storage = _to_google(scheme, bucket, options, limits)
    elif scheme in ("az", "azure", "abfs", "abfss"):
        storage = _to_azure(scheme, bucket, options, limits)
    elif scheme in ("http", "https"):
        storage = _to_web(scheme, url, options, limits)
    elif scheme == "hf":
        _refuse_unknown(scheme, options, _HUB)
    elif isinstance(given.get("timeout"), int | float):  # as FTP and SSH take
        options["timeout"] = given["timeout"]
    return storage or _through_fsspec(scheme, url, options, limits)


def _to_web(scheme: str, url: str, options: dict[str, Any], limits: Limits) -> WebStorage | None:
    """It leaves `options` in fsspec's names."""
    options.pop("allow_http", None)
    if "user_agent" in options:
        options["headers"] = {"User-Agent": options.pop("user_agent"), **options.get("headers", {})}
    for key in sorted(options.keys() & CLIENT_OPTIONS):
        raise SourceError(
            f"the storage option {key!r} is for object stores. For {scheme}:// URLs, set "
            "HTTPS_PROXY or SSL_CERT_FILE in the environment, or pass fsspec's client_kwargs."
        )
    _refuse_unknown(scheme, options, {"headers", "user_agent", *_FSSPEC_WEB})
    if options.keys() <= {"headers"}:
        return WebStorage(url, options.get("headers") or {}, limits)
    return None


def _to_google(
    scheme: str, bucket: str, options: Mapping[str, Any], limits: Limits
) -> RemoteStorage | None:
    if not options:  # pyarrow finds every kind of default credentials
        return ArrowStorage(arrow_fs.GcsFileSystem(), limits, f"{scheme}://")
    if (config := _in_obstore_names(scheme, options, "google_", _GOOGLE, "gcsfs")) is None:
        return None
    name = f"gcs {config.get('base_url', '')}"
    return ObjectStorage(f"{scheme}://{bucket}", name, config, limits)


def _to_azure(
    scheme: str, container: str, options: Mapping[str, Any], limits: Limits
) -> RemoteStorage | None:
    if options.keys() <= {"account_name"} and importlib.util.find_spec("adlfs"):
        return None  # it finds every kind of default credentials
    config = _in_obstore_names(scheme, options, "azure_(storage_)?", _AZURE, "adlfs")
    if config is None:
        return None
    name = f"azure {config.get('account_name', '')} {config.get('endpoint', '')}"
    return ObjectStorage(f"{scheme}://{container}", name, config, limits)


def _in_obstore_names(
    scheme: str, options: Mapping[str, Any], prefix: str, names: set[str], package: str
) -> dict[str, Any] | None:
    """None if an option is one of fsspec's `package`."""
    config, known = dict[str, Any](), names | CLIENT_OPTIONS
    needs_package = False
    for key, value in options.items():
        if (name := re.sub(f"^{prefix}", "", str(key).lower())) in known:
            config |= {} if value is None else {name: value}
        elif key in _options_of(scheme, package):
            needs_package = True
        else:
            error = unknown_option(str(key), scheme, known)
            error.add_note(f"The options of {package} work too, where it is installed.")
            raise error
    return None if needs_package else config


def _options_of(scheme: str, package: str) -> set[str]:
    if importlib.util.find_spec(package) is None:
        return set()
    import fsspec

    return {*inspect.signature(fsspec.get_filesystem_class(scheme).__init__).parameters, *_FSSPEC}


def _refuse_unknown(scheme: str, options: Mapping[str, Any], known: set[str]) -> None:
    for key in sorted(options.keys() - known):
        raise unknown_option(key, scheme, known)


def _through_fsspec(
    scheme: str, url: str, options: Mapping[str, Any], limits: Limits
) -> RemoteStorage:
    try:
        import fsspec

        filesystem = fsspec.url_to_fs(url, **options)[0]
    except Exception as error:
        given = f" with the options {sorted(options)}" if options else ""
        raise SourceError(
            f"cannot open {scheme}:// URLs{given}: {redact(str(error), secrets_in(options))}. "
            "Install fsspec and its package for this store, or pass filesystem=."
        ) from None
    return wrap(filesystem, limits, "" if scheme in ("http", "https") else f"{scheme}://")
