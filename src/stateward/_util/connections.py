"""The one way to make an HTTP client, so that a bad proxy or certificate setting is named."""

import ssl
from functools import cache

import httpx

from stateward.errors import InvalidInputError


def http_client(
    timeout: float, *, verify: ssl.SSLContext | bool = True, use_proxy: bool = True
) -> httpx.Client:
    verify = _trusted_authorities() if verify is True else verify
    headers = {"User-Agent": "stateward"}
    try:
        return httpx.Client(timeout=timeout, verify=verify, headers=headers, trust_env=use_proxy)
    except (ValueError, ImportError, httpx.InvalidURL):
        # The cause would quote the proxy's URL, which may hold a password.
        raise InvalidInputError(
            "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY or NO_PROXY cannot be used. A proxy's URL begins "
            "with http:// or https://, or with socks5:// after `pip install socksio`. NO_PROXY "
            "takes no IPv6 range."
        ) from None


@cache
def _trusted_authorities() -> ssl.SSLContext:
    """Loading them takes tens of milliseconds, so all pools share one copy."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise InvalidInputError(
            f"SSL_CERT_FILE does not name a file of PEM certificates: {error.strerror}."
        ) from error
