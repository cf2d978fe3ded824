"""Requests through obstore: its stores, retrying, and errors in our own words.

obstore's messages quote the whole URL and the server's reply, and either may hold a credential. So none of their text
is passed on, and no exception of obstore's is chained to ours.
"""

import base64
import functools
import os
import random
import re
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

from fastload.errors import FastloadError, UsageError, missing_extra

Result = TypeVar("Result")

_PATIENCE_S = 90.0
# A server that has never answered is more likely misspelt than out of order, so it is given up sooner.
_FIRST_CONTACT_S = 10.0
_LONGEST_PAUSE_S = 5.0
_ACCESS_HINTS = {
    "s3": "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL. For a public bucket, set "
    "AWS_SKIP_SIGNATURE=true.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS. For a public bucket, set GOOGLE_SKIP_SIGNATURE=true.",
    "az": "Check AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY.",
}
_HTTP_HINT = "Check the URL, and any name and password in it. If it is signed, it may have expired."
# obstore panics, with a backtrace, if one of these cannot be part of a request.
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?(/[\w./~%-]*)?", re.ASCII)
_IN_REQUESTS = re.compile(r"(AWS|AZURE)_(\w*REGION|ACCESS_KEY_ID|SESSION_TOKEN|STORAGE_ACCOUNT_NAME)")
_used_in_process: int | None = None


class MissingObjectError(FastloadError):
    pass


class AccessDeniedError(FastloadError):
    pass


class EmptyRangeError(FastloadError):
    """The object ends before the bytes that were asked for."""


def patience_s() -> float:
    """How long a failing request is tried again."""
    text = os.environ.get("FASTLOAD_NETWORK_TIMEOUT", str(_PATIENCE_S))
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text) or not float(text):
        raise UsageError(f"FASTLOAD_NETWORK_TIMEOUT must be a number of seconds above 0, not {text!r}.")
    return float(text)


class Client:
    """Makes requests to one bucket or one web server. Any number of threads may use it."""

    def __init__(self, scheme: str, root: str, shown_root: str) -> None:
        self._hint = _ACCESS_HINTS.get(scheme, _HTTP_HINT)
        self._patience_s, self._has_answered = patience_s(), False
        self._store = _open_store(scheme, root, shown_root, self._hint)

    def request(self, name: object, action: Callable[[Any], Result], stop: threading.Event | None = None) -> Result:
        """Calls `action` with the store until it succeeds. Once `stop` is set, it is not tried again."""
        _require_first_process()
        from obstore.exceptions import BaseError

        stop, first_failure, pause_s = stop or threading.Event(), None, 0.1
        while True:
            try:
                result = action(self._store)
                self._has_answered = True
                return result
            except (BaseError, OSError, NotImplementedError) as error:
                failure, cause = self._judge(error, name)
            # This is raised outside the handler, so that it does not carry obstore's exception as its context.
            if failure:
                raise failure
            first_failure = first_failure or time.monotonic()
            limit_s = self._patience_s if self._has_answered else min(self._patience_s, _FIRST_CONTACT_S)
            if time.monotonic() - first_failure > limit_s or stop.wait(random.SystemRandom().uniform(0.5, 1) * pause_s):
                raise FastloadError(
                    f"Cannot reach {name}: {cause}, and trying again for {limit_s:g} s did not help. Check the network "
                    "and the server. "
                    + ("FASTLOAD_NETWORK_TIMEOUT sets those seconds." if self._has_answered else self._hint)
                )
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S, limit_s / 4)

    def _judge(self, error: Exception, name: object) -> tuple[FastloadError | None, str]:
        """The error to raise if another attempt cannot help, and otherwise a few words for the cause."""
        from obstore import exceptions

        text = str(error).lower()
        found = re.search(r"status code: (\d{3})", text)
        status = int(found[1]) if found else 0
        # Failures of the server itself, too many requests and timeouts all pass.
        may_pass = status in (0, 408, 429) or status >= 500
        self._has_answered |= bool(status)
        if isinstance(error, FileNotFoundError):
            self._has_answered = True
            return MissingObjectError(f"{name} does not exist. Check the URL."), ""
        if status == 416:
            return EmptyRangeError(f"{name} is empty or truncated. Upload it again."), ""
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            return AccessDeniedError(f"Access to {name} was denied. {self._hint}"), ""
        if isinstance(error, exceptions.NotSupportedError | NotImplementedError) or "non-partial response" in text:
            problem = f"The server of {name} does not answer a request for a range with the status 206."
            return FastloadError(f"{problem} Use a server that does, or download the data."), ""
        if isinstance(error, exceptions.InvalidPathError):
            return UsageError(f"{name} is not a valid name for an object. Check the URL."), ""
        if status == 404:  # A missing object is a FileNotFoundError, so it is the bucket that is missing.
            return FastloadError(f"The server has no bucket for {name}. Check its name, or create it first."), ""
        if not may_pass or "redirect" in text:
            return FastloadError(f"The server refused {name} ({status or 'a redirect'}). {self._hint}"), ""
        if status:
            return None, f"the server answers with the status {status}"
        return None, "the server does not answer in time" if re.search("timed ?out", text) else "the connection fails"


@functools.lru_cache(maxsize=64)
def client_for(scheme: str, root: str, shown_root: str, environment: tuple[tuple[str, str], ...]) -> Client:
    """`environment` only keys the cache, so that changed credentials or a changed endpoint make a new client."""
    return Client(scheme, root, shown_root)


def relevant_environment() -> tuple[tuple[str, str], ...]:
    prefixes = ("AWS_", "GOOGLE_", "AZURE_", "FASTLOAD_NETWORK_")
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(prefixes))


def _require_first_process() -> None:
    global _used_in_process
    _used_in_process = _used_in_process or os.getpid()
    if _used_in_process != os.getpid():
        raise FastloadError(
            "Object storage cannot be used in a process that was forked after its parent had used it, since every "
            'request would hang. Start processes with the method "spawn".'
        )


def _open_store(scheme: str, root: str, shown_root: str, hint: str) -> Any:
    try:
        from obstore import exceptions, store
    except ImportError:
        raise missing_extra(f"Using {shown_root}", "cloud") from None
    _require_first_process()
    _require_usable_variables({"s3": "AWS_", "az": "AZURE_"}.get(scheme, " "))
    # A connection that stays silent for this long is dropped, and its request is made again.
    stall = timedelta(seconds=min(patience_s() / 3, 15.0))
    options: dict[str, Any] = {
        # The whole request has no limit to speak of, since a large range on a slow link takes long and does no harm.
        "client_options": {"allow_http": True, "timeout": timedelta(hours=1), "read_timeout": stall},
        # These quick attempts save an upload from starting over. Waiting out an outage is left to `Client.request`.
        "retry_config": {"max_retries": 2, "retry_timeout": stall / 2},
    }
    kinds = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
    if scheme == "s3" and _uses_aws_profile():
        options["credential_provider"] = _profile_credentials()
    try:
        if scheme in kinds:
            return kinds[scheme](root, **options)
        credentials, _, host = (parts := urlsplit(root)).netloc.rpartition("@")
        if credentials:  # obstore would leave those in a URL unused.
            basic = base64.b64encode(unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:"))
            options["client_options"]["default_headers"] = {"Authorization": f"Basic {basic.decode()}"}
        return store.HTTPStore(parts._replace(netloc=host).geturl(), **options)
    except (exceptions.BaseError, ValueError):
        pass
    raise FastloadError(f"The settings for {shown_root} are incomplete or wrong. {hint}")


def _require_usable_variables(prefix: str) -> None:
    """Their values are not quoted, since they may be secret."""
    for name, value in ((name, value) for name, value in os.environ.items() if name.startswith(prefix)):
        if re.fullmatch(r"AWS_ENDPOINT(_URL(_S3)?)?|AZURE_(STORAGE_)?ENDPOINT", name) and not _ENDPOINT.fullmatch(
            value
        ):
            raise UsageError(f"{name} must be a whole URL without spaces, as in https://storage.example.com:9000.")
        if _IN_REQUESTS.fullmatch(name) and not re.fullmatch(r"[!-~]*", value):
            raise UsageError(f"{name} holds a space, a line break or another character that it cannot have. Remove it.")


def _uses_aws_profile() -> bool:
    """obstore reads keys from the environment and from the machine, but not the files that `aws configure` writes."""
    if {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys():
        return False
    named = {"AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"} & os.environ.keys()
    return bool(named) or Path("~/.aws/credentials").expanduser().exists()


def _profile_credentials() -> Any:
    try:
        from botocore.exceptions import BotoCoreError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise missing_extra("An AWS profile", "cloud") from None
    try:
        return Boto3CredentialProvider()
    except (BotoCoreError, ValueError) as error:
        kind = type(error).__name__
    raise FastloadError(f"The AWS profile gives no credentials ({kind}). Check AWS_PROFILE, or run `aws configure`.")
