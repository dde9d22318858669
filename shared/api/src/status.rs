//! Conversions between errors and gRPC statuses.

use std::{collections::HashMap, time::Duration};

use rulebound_core::{Error, Reason, error::StatusCode};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

const DOMAIN: &str = "rulebound";
/// The message is sent twice in HTTP/2 trailers, which many clients cap at 8 KiB.
const MAX_MESSAGE_BYTES: usize = 2_000;

pub fn get_grpc_code(reason: Reason) -> Code {
    match reason.code() {
        StatusCode::Aborted => Code::Aborted,
        StatusCode::AlreadyExists => Code::AlreadyExists,
        StatusCode::Cancelled => Code::Cancelled,
        StatusCode::DeadlineExceeded => Code::DeadlineExceeded,
        StatusCode::FailedPrecondition => Code::FailedPrecondition,
        StatusCode::Internal => Code::Internal,
        StatusCode::InvalidArgument => Code::InvalidArgument,
        StatusCode::NotFound => Code::NotFound,
        StatusCode::PermissionDenied => Code::PermissionDenied,
        StatusCode::ResourceExhausted => Code::ResourceExhausted,
        StatusCode::Unauthenticated => Code::Unauthenticated,
        StatusCode::Unavailable => Code::Unavailable,
        StatusCode::Unknown => Code::Unknown,
    }
}

pub fn to_status(error: Error) -> Status {
    to_status_with_metadata(error, HashMap::new())
}

pub fn to_status_with_metadata(Error { reason, mut message }: Error, metadata: HashMap<String, String>) -> Status {
    if message.len() > MAX_MESSAGE_BYTES {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.push_str(" [cut]");
    }
    let mut details = ErrorDetails::with_error_info(reason.name(), DOMAIN, metadata);
    if reason.is_retryable() {
        details.set_retry_info(Some(Duration::from_secs(1)));
    }
    Status::with_error_details(get_grpc_code(reason), message, details)
}

pub fn from_status(status: Status) -> Error {
    let is_retryable = status.get_details_retry_info().is_some();
    let reported_reason =
        status.get_details_error_info().and_then(|info| Reason::from_name(&info.reason, is_retryable));
    let reason = reported_reason.unwrap_or(match status.code() {
        Code::OutOfRange | Code::InvalidArgument | Code::Unimplemented => Reason::InvalidRequest,
        _ => Reason::ServiceUnavailable,
    });
    reason.with_message(match status.code() {
        Code::Unimplemented => "the address is that of the other service, or of an older version",
        _ => status.message(),
    })
}
