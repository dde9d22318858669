//! An `ErrorInfo` for the requests that gRPC rejects before they reach a handler. A client retries an error without one.

use axum::{extract::Request, middleware::Next, response::Response};
use rulebound_core::{Reason, limits::MAX_MESSAGE_BYTES};
use tonic::{Code, Status, service::Routes};
use tonic_types::StatusExt;

pub fn add_error_info(routes: Routes) -> Routes {
    routes.into_axum_router().layer(axum::middleware::from_fn(annotate_response)).into()
}

async fn annotate_response(request: Request, next: Next) -> Response {
    let is_own_service = request.uri().path().starts_with("/rulebound.v1.");
    let response = next.run(request).await;
    let status = Status::from_header_map(response.headers());
    let Some(status) = status.filter(|status| is_own_service && status.details().is_empty()) else { return response };
    let message = match status.code() {
        Code::OutOfRange => {
            format!("the request exceeds the limit of {} MiB; split the flow or the request", MAX_MESSAGE_BYTES >> 20)
        }
        Code::Unimplemented if status.message().is_empty() => {
            "the address is that of the other service, or of an older version".into()
        }
        Code::Unimplemented => status.message().into(),
        Code::Internal if status.message().starts_with("failed to decode Protobuf message") => status.message().into(),
        _ => return response,
    };
    // The gRPC code stays, as generic clients depend on it.
    let details = rulebound_api::to_status(Reason::InvalidRequest.with_message("")).get_error_details();
    Status::with_error_details_and_metadata(status.code(), message, details, status.metadata().clone()).into_http()
}
