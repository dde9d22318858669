//! JSON logs on stderr and, where a collector is configured, OTLP traces.

use opentelemetry::{
    propagation::{Extractor, TextMapPropagator},
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use rulebound_core::{Reason, Result};
use rulebound_plan::documents::Service;
use tonic::codegen::http::HeaderMap;
use tracing::{Level, Span, field};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{
    Layer, filter::filter_fn, fmt::format::FmtSpan, layer::SubscriberExt, util::SubscriberInitExt,
};

use super::trace_exporter::{build_exporter, get_variable};

/// Sends the last spans when dropped.
pub struct Telemetry(SdkTracerProvider);

impl Drop for Telemetry {
    fn drop(&mut self) {
        // An unreachable collector must not delay the exit, and the error cannot be logged any more.
        let _ = self.0.shutdown_with_timeout(std::time::Duration::from_secs(1));
    }
}

pub fn init_telemetry(service: Service) -> Result<Telemetry> {
    let build_error = |cause: String| Reason::InvalidConfig.with_message(format!("telemetry: {cause}"));
    let name = get_variable("OTEL_SERVICE_NAME").unwrap_or(format!("rulebound-{service}"));
    let mut provider = SdkTracerProvider::builder().with_resource(Resource::builder().with_service_name(name).build());
    if let Some(exporter) = build_exporter()? {
        provider = provider.with_batch_exporter(exporter);
    }
    let provider = provider.build();
    let level = std::env::var("RULEBOUND_LOG").map_or(Ok(Level::INFO), |level| level.parse());
    let level = level.map_err(|_| build_error("RULEBOUND_LOG is one of error, warn, info and debug".into()))?;
    // Only Rulebound's events pass: a driver's may quote a server notice that contains row values. Spans pass at every
    // level, as they add their ids to each log line.
    let build_filter = |level: Level| {
        filter_fn(move |metadata| {
            metadata.target().starts_with("rulebound") && (metadata.is_span() || *metadata.level() <= level)
        })
    };
    let is_debug = level >= Level::DEBUG;
    let logs = tracing_subscriber::fmt::layer().json().flatten_event(true).with_writer(std::io::stderr);
    let logs = logs.with_span_list(is_debug).with_span_events(if is_debug { FmtSpan::CLOSE } else { FmtSpan::NONE });
    tracing_subscriber::registry()
        .with(logs.with_filter(build_filter(level)))
        .with(
            tracing_opentelemetry::layer()
                .with_tracer(provider.tracer("rulebound"))
                .with_filter(build_filter(Level::INFO)),
        )
        .try_init()
        .map_err(|error| build_error(error.to_string()))?;
    Ok(Telemetry(provider))
}

struct HeaderExtractor<'a>(&'a HeaderMap);

impl Extractor for HeaderExtractor<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|key| key.as_str()).collect()
    }
}

/// The span of one call, continuing the caller's `traceparent`.
pub(super) fn create_call_span(path: &str, headers: &HeaderMap) -> Span {
    let Some(method) = path.strip_prefix("/rulebound.v1.") else { return Span::none() };
    let span = tracing::info_span!("call", otel.name = method, otel.kind = "server", trace_id = field::Empty);
    // It fails only when no tracer is installed.
    let _ = span.set_parent(TraceContextPropagator::new().extract(&HeaderExtractor(headers)));
    record_trace_id(span)
}

/// Fills a span's `trace_id` field, so that its log lines carry it.
pub fn record_trace_id(span: Span) -> Span {
    span.record("trace_id", field::display(span.context().span().span_context().trace_id()));
    span
}

/// Sets the current span's status to `reason`. The message is omitted, as it may name sensitive objects.
pub fn set_span_error(reason: &str) {
    Span::current().set_status(opentelemetry::trace::Status::error(reason.to_owned()));
}
