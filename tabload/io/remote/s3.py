"""From any library's spelling of S3's options to a client, with its region and credentials."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from pyarrow import fs as arrow_fs

from tabload.errors import SourceError
from tabload.io.remote.faults import redact
from tabload.io.remote.filesystems import ArrowStorage
from tabload.io.remote.objects import CLIENT_OPTIONS, ObjectStorage
from tabload.io.remote.options import Limits, is_true, secrets_in, unknown_option
from tabload.io.remote.storage import RemoteStorage
from tabload.io.threads import in_background
from tabload.once import once
from tabload.waiting import wait_or_stop

# polars' name for each option, which may also start with "aws_", then pyarrow's and s3fs's.
_SPELLINGS = {
    "access_key_id": ("access_key", "key", "username"),
    "secret_access_key": ("secret_key", "secret", "password"),
    "session_token": ("token",),
    "region": ("region_name",),
    "endpoint": ("endpoint_url", "endpoint_url_s3", "endpoint_override"),
    "skip_signature": ("anonymous", "anon"),
    "virtual_hosted_style_request": ("force_virtual_addressing",),
    "request_payer": ("requester_pays",),
}
# With one of these, obstore finds the credentials.
_OWN_CREDENTIALS = {
    *("web_identity_token_file", "metadata_endpoint", "imdsv1_fallback", "sts_endpoint"),
    *("container_credentials_relative_uri", "container_credentials_full_uri"),
    "container_authorization_token_file",
}
_PASSED_ON = {
    *("checksum_algorithm", "conditional_put", "copy_if_not_exists", "disable_tagging"),
    *("s3_express", "server_side_encryption", "sse_bucket_key_enabled", "sse_kms_key_id"),
    *("sse_customer_key_base64", "unsigned_payload", "role_session_name"),
}
_OTHERS = {"default_region", "profile", "role_arn", "scheme"}
_NAMES = {alias: name for name, aliases in _SPELLINGS.items() for alias in aliases}
_NAMES |= {name: name for name in (*_SPELLINGS, *_OWN_CREDENTIALS, *_PASSED_ON, *_OTHERS)}
_NAMES |= {name: name for name in CLIENT_OPTIONS}
_ONLY_S3FS = {
    *("use_ssl", "config_kwargs", "s3_additional_kwargs", "session", "version_aware"),
    *("default_block_size", "default_fill_cache", "default_cache_type", "cache_regions"),
    *("asynchronous", "loop", "max_concurrency", "fixed_upload_size", "local_expiry_check"),
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"),
}
_KEYS = ("access_key_id", "secret_access_key", "session_token")


def connect_to_s3(
    scheme: str, bucket: str, given: Mapping[str, Any], limits: Limits
) -> RemoteStorage | None:
    """None if an option is one that only s3fs knows."""
    if (options := in_polars_names(scheme, given)) is None:
        return None
    endpoint = options.pop("endpoint", None) or _variable("ENDPOINT_URL_S3", "ENDPOINT_URL")
    fallback = options.pop("default_region", None) or _variable("REGION", "DEFAULT_REGION")
    options["region"] = options.get("region") or _region(bucket, endpoint, fallback)
    options["skip_signature"] = is_true(options.get("skip_signature", _variable("SKIP_SIGNATURE")))
    credentials = _credentials(options)
    needs_sdk = not (credentials or options["skip_signature"] or options.keys() & _OWN_CREDENTIALS)
    if needs_sdk and ("role_arn" in options or not is_true(options.get("request_payer"))):
        return _through_pyarrow(scheme, endpoint, options, limits)
    name, protocol = f"s3 {endpoint or ''}", options.pop("scheme", "https")
    is_virtual = is_true(options.pop("virtual_hosted_style_request", False))
    if endpoint:
        protocol, _, host = (
            endpoint if "://" in endpoint else f"{protocol}://{endpoint}"
        ).partition("://")
        host = f"{bucket}.{host}" if is_virtual and not host.startswith(f"{bucket}.") else host
        # Under both names, or the environment's would win.
        options["endpoint"] = options["aws_endpoint_url_s3"] = f"{protocol}://{host}"
        options["allow_http"] = protocol == "http"
    options["virtual_hosted_style_request"] = is_virtual
    if "request_payer" in options:
        payer = options["request_payer"]
        options["request_payer"] = is_true(payer) or str(payer).lower() == "requester"
    options = {name: value for name, value in options.items() if name not in (*_KEYS, "profile")}
    return ObjectStorage(f"{scheme}://{bucket}", name, options, limits, credentials)


def in_polars_names(scheme: str, given: Mapping[str, Any]) -> dict[str, Any] | None:
    client = given.get("client_kwargs") or {}
    options, needs_s3fs = dict[str, Any](), False
    for key, value in {**given, **client}.items():
        if (name := _NAMES.get(str(key).lower().removeprefix("aws_"))) is not None:
            options |= {} if value is None else {name: value}
        elif key in _ONLY_S3FS or key in client:
            needs_s3fs = True
        elif key != "client_kwargs":
            known = [*_NAMES, *_ONLY_S3FS, *(f"aws_{name}" for name in _NAMES)]
            raise unknown_option(str(key), scheme, known)
    if str(options.get("request_payer")).lower() == "requester":
        options["request_payer"] = True
    return None if needs_s3fs else options


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), None)


def _region(bucket: str, endpoint: str | None, fallback: str | None) -> str:
    # Only AWS's main partition can be asked.
    if endpoint or re.match("cn-|us-gov-|us-iso", fallback or ""):
        return fallback or "us-east-1"
    wait_or_stop([asked := in_background(lambda: arrow_fs.resolve_s3_region(bucket))])
    try:
        return str(asked.result())
    except (OSError, ValueError) as error:
        if fallback:
            return fallback
        raise SourceError(
            f"cannot find the region of s3://{bucket}: {error}. Check the bucket's name, or give "
            '"region" or "endpoint_url" in storage_options.'
        ) from error


@dataclass(repr=False)
class _FixedKeys:
    keys: dict[str, str | None]

    def __call__(self) -> dict[str, Any]:
        return {**self.keys, "expires_at": None}


class _BotocoreKeys:
    """Whatever the AWS SDK finds: a profile, SSO, or a role. Each process finds its own."""

    def __init__(self, profile: str | None) -> None:
        self._profile = profile

    def __reduce__(self) -> tuple[Any, ...]:
        return _BotocoreKeys, (self._profile,)

    @once
    def found(self) -> Any:
        from botocore.session import Session

        return Session(profile=self._profile).get_credentials()

    def __call__(self) -> dict[str, Any]:
        key, secret, token = self.found.get_frozen_credentials()[:3]
        # botocore renews them ten minutes before they expire, if it is asked.
        soon = datetime.now(UTC) + timedelta(minutes=10)
        return _FixedKeys(_named(key, secret, token))() | {"expires_at": soon}


def _named(key: Any, secret: Any, token: Any) -> dict[str, str | None]:
    return {"access_key_id": key, "secret_access_key": secret, "token": token}


def _credentials(options: dict[str, Any]) -> _FixedKeys | _BotocoreKeys | None:
    """Sets `skip_signature` if the SDK finds none, since a public bucket needs none."""
    if options["skip_signature"] or options.keys() & {"role_arn", *_OWN_CREDENTIALS}:
        return None
    keys = [options.get(name) for name in _KEYS]
    if not any(keys) and "profile" not in options:
        keys = [_variable(name.upper()) for name in _KEYS]
    if keys[0] and keys[1]:
        return _FixedKeys(_named(*keys))
    if any(name in options for name in _KEYS):
        raise SourceError("storage_options must give both the access key's id and its secret.")
    if importlib.util.find_spec("botocore") is None:
        if "profile" in options:
            raise SourceError("the storage option 'profile' needs botocore: pip install botocore")
        return None
    provider = _BotocoreKeys(options.get("profile"))
    try:
        options["skip_signature"] = provider.found is None
    except Exception as error:
        raise SourceError(f"cannot load AWS credentials: {redact(str(error))}") from None
    return None if options["skip_signature"] else provider


def _through_pyarrow(
    scheme: str, endpoint: str | None, options: Mapping[str, Any], limits: Limits
) -> ArrowStorage:
    """pyarrow holds the AWS SDK, which finds credentials that obstore does not."""
    filesystem = arrow_fs.S3FileSystem(
        **{name: options[name] for name in ("region", "scheme", "role_arn") if name in options},
        endpoint_override=endpoint,
        force_virtual_addressing=is_true(options.get("virtual_hosted_style_request")),
        proxy_options=options.get("proxy_url"),
        connect_timeout=limits.connect_timeout,
        request_timeout=limits.read_timeout,
        retry_strategy=arrow_fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
    return ArrowStorage(filesystem, limits, f"{scheme}://", secrets_in(options))
