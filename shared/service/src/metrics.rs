//! Prometheus metrics of both services. No label takes its value from a caller.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Instant};

use axum::response::IntoResponse;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
pub use prometheus_client::registry::Registry;
use prost::Message;
use rulebound_api::proto::DESCRIPTORS;
use rulebound_store::Store;
use tokio_util::task::TaskTracker;
use tonic::{
    Code, Status,
    body::Body,
    codegen::http::{Request, Response, header::CONTENT_TYPE},
    service::Routes,
};
use tonic_types::StatusExt;
use tower::{ServiceExt, util::BoxCloneSyncService};

use super::GrpcService;

pub type Labels<const N: usize> = [(&'static str, String); N];
pub type DurationHistograms<const N: usize> = Family<Labels<N>, Histogram, fn() -> Histogram>;

/// From 5 ms to about 6 hours.
pub fn new_duration_histograms<const N: usize>() -> DurationHistograms<N> {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.005, 4.0, 12)))
}

#[derive(Clone, Default)]
pub struct PoolGauges(Family<Labels<2>, Gauge>);

impl PoolGauges {
    pub fn set(&self, pool: String, (open, idle): (u32, usize)) {
        let idle = i64::try_from(idle).unwrap_or(0);
        for (state, count) in [("idle", idle), ("busy", (i64::from(open) - idle).max(0))] {
            self.0.get_or_create(&[("pool", pool.clone()), ("state", state.into())]).set(count);
        }
    }
}

#[derive(Clone)]
pub(super) struct CallMetrics {
    /// Method names, such as `Runner/Dispatch`.
    methods: Arc<HashSet<String>>,
    call_counts: Family<Labels<2>, Counter>,
    call_durations: DurationHistograms<1>,
    pending_calls: TaskTracker,
}

impl CallMetrics {
    pub fn new() -> Self {
        let files = prost_types::FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file;
        let services = files.iter().flat_map(|file| &file.service);
        let methods = services
            .flat_map(|service| service.method.iter().map(|method| format!("{}/{}", service.name(), method.name())));
        Self {
            methods: Arc::new(methods.collect()),
            call_counts: Family::default(),
            call_durations: new_duration_histograms(),
            pending_calls: TaskTracker::new(),
        }
    }

    /// Waits until each call has sent its response headers.
    pub async fn wait_for_pending_calls(&self) {
        self.pending_calls.close();
        self.pending_calls.wait().await;
    }

    /// Records each call. One that fails before its first message has its status in the response headers.
    pub fn instrument_routes(&self, routes: Routes) -> BoxCloneSyncService<Request<Body>, Response<Body>, Infallible> {
        let calls = self.clone();
        BoxCloneSyncService::new(tower::service_fn(move |request: Request<Body>| {
            let (routes, calls, start) = (routes.clone(), calls.clone(), Instant::now());
            let method =
                request.uri().path().strip_prefix("/rulebound.v1.").and_then(|name| calls.methods.get(name)).cloned();
            async move {
                let response = calls.pending_calls.track_future(routes.oneshot(request)).await?;
                if let Some(method) = method {
                    calls.record_call(method, start, Status::from_header_map(response.headers()));
                }
                Ok(response)
            }
        }))
    }

    fn record_call(&self, method: String, start: Instant, status: Option<Status>) {
        let reason = status.filter(|status| status.code() != Code::Ok).map(|status| {
            let reason = status.get_details_error_info().map_or("OTHER".into(), |info| info.reason);
            super::telemetry::set_span_error(&reason);
            tracing::info!(method, reason, "call failed");
            reason
        });
        self.call_durations.get_or_create(&[("method", method.clone())]).observe(start.elapsed().as_secs_f64());
        self.call_counts.get_or_create(&[("method", method), ("reason", reason.unwrap_or("OK".into()))]).inc();
    }

    pub fn render_metrics<S: GrpcService>(&self, service: &S, store: &Store) -> impl IntoResponse + use<S> {
        let (mut registry, pools, mut text) =
            (Registry::with_prefix("rulebound"), PoolGauges::default(), String::new());
        pools.set("store".into(), store.count_connections());
        registry.register("calls", "Calls by their reason for failing, or OK", self.call_counts.clone());
        registry.register("call_seconds", "Time until a call's response headers", self.call_durations.clone());
        registry.register("pool_connections", "Open connections", pools.0.clone());
        service.add_metrics(&mut registry, &pools);
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    }
}
