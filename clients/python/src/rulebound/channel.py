"""Opens a gRPC channel to a service."""

import ipaddress
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

_CHANNEL_OPTIONS = [
    # Balances calls over all addresses that the host name resolves to.
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.max_receive_message_length", 64 << 20),
]


class _BearerTokenInterceptor(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    """gRPC's own call credentials need TLS, which a mesh may provide instead."""

    def __init__(self, token: str) -> None:
        self._header = ("authorization", f"Bearer {token.strip()}")

    def intercept_unary_unary(self, continuation: Callable[..., Any], client_call_details: Any, request: Any) -> Any:
        metadata = [*(client_call_details.metadata or ()), self._header]
        return continuation(client_call_details._replace(metadata=metadata), request)

    intercept_unary_stream = intercept_unary_unary


def _is_loopback_host(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def open_channel(url: str, token: str | None, tls_files: list[str | None], tls_by_mesh: bool) -> grpc.Channel:
    """`tls_files` are the paths of the CA certificate, the client key and the client certificate."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        ca_pem, key, certificate = (Path(path).read_bytes() if path else None for path in tls_files)
        credentials = grpc.ssl_channel_credentials(ca_pem, key, certificate)
        channel = grpc.secure_channel(parts.netloc, credentials, _CHANNEL_OPTIONS)
    elif parts.scheme != "http":
        raise ValueError(f"{url!r}: an address starts with https:// or http://")
    elif tls_by_mesh or _is_loopback_host(parts.hostname or ""):
        channel = grpc.insecure_channel(parts.netloc, _CHANNEL_OPTIONS)
    else:
        raise ValueError(f"{url!r} would carry the token in the clear: use https://, or tls_by_mesh=True")
    return grpc.intercept_channel(channel, _BearerTokenInterceptor(token)) if token else channel
