//! The HTTP/2 transport to a remote service.

use std::time::Duration;

use http_body_util::{BodyExt, Full};
use rulebound_core::{Reason, host::is_loopback_host};
use tonic::{
    body::Body,
    codegen::{StdError, http},
    transport::{Channel, ClientTlsConfig, Endpoint},
};
use tower::{ServiceExt, util::BoxCloneSyncService};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const MAX_RETRIES: usize = 3;

/// A remote channel, or the routes of a service in the same process.
pub type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, tonic::Status>;

/// Not `Debug`: it contains credentials.
#[derive(Clone, Default)]
pub struct ConnectionOptions {
    pub bearer_token: Option<String>,
    /// For an `https://` address. `None` selects the system roots and no client certificate.
    pub tls: Option<ClientTlsConfig>,
    /// Allows an `http://` address that is not loopback.
    pub is_tls_provided_by_mesh: bool,
    /// A W3C trace context to send with each call. An invalid one is ignored.
    pub traceparent: Option<String>,
}

/// No variant quotes an address that may contain a credential.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("this is not a URL")]
    InvalidUrl,
    #[error("an address has no user, password or query")]
    CredentialInUrl,
    #[error("an address starts with https:// or http://")]
    UnsupportedScheme,
    #[error("`{0}` would carry the token in the clear")]
    Unencrypted(String),
    #[error("the TLS files are unusable")]
    InvalidTls,
    #[error("the token contains characters that are not valid in an HTTP header")]
    InvalidToken,
}

/// Validates `address`. The connection is opened on first use.
pub fn create_transport(address: &str, options: &ConnectionOptions) -> Result<Transport, ConnectionError> {
    let endpoint = build_endpoint(address, options)?;
    let channel =
        endpoint.connect_timeout(CONNECT_TIMEOUT).http2_keep_alive_interval(KEEPALIVE_INTERVAL).connect_lazy();
    let (headers, address) = (build_headers(options)?, address.to_owned());
    Ok(Transport::new(tower::service_fn(move |mut request: http::Request<Body>| {
        request.headers_mut().extend(headers.clone());
        let (channel, address) = (channel.clone(), address.clone());
        async move { send_with_retries(channel, request).await.map_err(|error| to_transport_status(&address, error)) }
    })))
}

fn build_endpoint(address: &str, options: &ConnectionOptions) -> Result<Endpoint, ConnectionError> {
    let endpoint = Endpoint::from_shared(address.to_owned()).map_err(|_| ConnectionError::InvalidUrl)?;
    if address.contains(['@', '?', '#']) {
        return Err(ConnectionError::CredentialInUrl);
    }
    match endpoint.uri().scheme_str() {
        Some("https") => {
            let tls = options.tls.clone().unwrap_or_else(|| ClientTlsConfig::new().with_native_roots());
            endpoint.tls_config(tls).map_err(|_| ConnectionError::InvalidTls)
        }
        Some("http") if options.is_tls_provided_by_mesh || endpoint.uri().host().is_some_and(is_loopback_host) => {
            Ok(endpoint)
        }
        Some("http") => Err(ConnectionError::Unencrypted(address.into())),
        _ => Err(ConnectionError::UnsupportedScheme),
    }
}

fn build_headers(options: &ConnectionOptions) -> Result<http::HeaderMap, ConnectionError> {
    let mut headers = http::HeaderMap::new();
    if let Some(token) = &options.bearer_token {
        let value = format!("Bearer {}", token.trim()).try_into().map_err(|_| ConnectionError::InvalidToken)?;
        headers.insert(http::header::AUTHORIZATION, value);
    }
    if let Some(value) = options.traceparent.as_ref().and_then(|traceparent| traceparent.try_into().ok()) {
        headers.insert("traceparent", value);
    }
    Ok(headers)
}

fn iterate_causes(error: &StdError) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(&**error as &dyn std::error::Error), |cause| cause.source())
}

/// A service closes each connection after `connection_age`. A request that races with that close was not processed, so
/// it is safe to retry.
async fn send_with_retries(channel: Channel, request: http::Request<Body>) -> Result<http::Response<Body>, StdError> {
    let was_not_processed = |cause: &(dyn std::error::Error + 'static)| {
        cause.downcast_ref::<hyper::Error>().is_some_and(|error| error.is_canceled() || error.is_closed())
            || cause.downcast_ref::<h2::Error>().is_some_and(|error| {
                let is_graceful = error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR);
                error.is_remote() && (is_graceful || error.reason() == Some(h2::Reason::REFUSED_STREAM))
            })
    };
    let (head, body) = request.into_parts();
    let (message, mut retries) = (Full::new(body.collect().await?.to_bytes()), 0..MAX_RETRIES);
    loop {
        let request = http::Request::from_parts(head.clone(), Body::new(message.clone()));
        match channel.clone().oneshot(request).await.map_err(StdError::from) {
            Err(error) if iterate_causes(&error).any(was_not_processed) && retries.next().is_some() => {}
            result => return result,
        }
    }
}

/// A call that was never sent gets an `ErrorInfo`, like a call that the service rejected. An interrupted call gets
/// none, as its outcome is unknown.
fn to_transport_status(address: &str, error: StdError) -> tonic::Status {
    let cause = iterate_causes(&error).last().map(ToString::to_string).unwrap_or_default();
    if iterate_causes(&error).any(|cause| cause.is::<tonic::ConnectError>()) {
        return rulebound_api::to_status(
            Reason::ServiceUnavailable.with_message(format!("cannot reach {address}: {cause}")),
        );
    }
    tonic::Status::unavailable(format!("the connection to {address} was interrupted: {cause}"))
}
