"""The error of a call or a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from rulebound.v1.runner_pb2 import Run

# The codes that gRPC itself reports for a failed connection.
_TRANSPORT_ERROR_CODES = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
}


class RuleboundError(Exception):
    """A call or a run failed. If it is `retryable`, repeat the same request id."""

    def __init__(self, reason: str, message: str, retryable: bool, run: Run | None = None) -> None:
        super().__init__(reason, message, retryable)
        self.reason = reason
        self.message = message
        self.retryable = retryable
        self.run = run

    def __str__(self) -> str:
        return f"{self.message} [{self.reason}]"


@contextmanager
def translate_errors() -> Iterator[None]:
    """Converts the `grpc.RpcError` of a stub call to a `RuleboundError`."""
    try:
        yield
    except grpc.RpcError as error:
        status = rpc_status.from_call(error)  # type: ignore[arg-type]
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        details, message = status.details if status else [], error.details() or ""
        if any(detail.Unpack(info) for detail in details):
            raise RuleboundError(info.reason, message, any(detail.Unpack(retry) for detail in details)) from error
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            message = "the address is that of the other service, or of an older version"
        is_transport_error = error.code() in _TRANSPORT_ERROR_CODES
        reason = "SERVICE_UNAVAILABLE" if is_transport_error else "INVALID_REQUEST"
        raise RuleboundError(reason, message, is_transport_error) from error
