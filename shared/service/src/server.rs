//! The gRPC server: health checks, reflection, metrics and graceful shutdown.

use std::{future::Future, net::SocketAddr, time::Duration};

use rulebound_api::proto;
use rulebound_core::{Reason, Result, ensure};
use rulebound_plan::documents::Service;
use rulebound_store::Store;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{
    service::{Routes, interceptor::InterceptedService},
    transport::{
        Server,
        server::{Connected, TcpIncoming},
    },
};
use tonic_health::ServingStatus;

use super::{
    Context, add_error_info,
    auth::Authenticator,
    config::{Config, ServiceConfig},
    listener::{ReloadingTlsAcceptor, accept_connection},
    metrics::{CallMetrics, PoolGauges, Registry},
    telemetry,
};

/// A service that [`crate::run_service`] or the CLI can host.
pub trait GrpcService: Clone + Send + Sync + 'static {
    const SERVICE: Service;
    const GRPC_NAME: &str;
    const DEFAULT_PORT: u16;

    fn new(context: Context, config: &Config) -> Result<Self>;

    /// Called for each scrape.
    fn add_metrics(&self, _: &mut Registry, _: &PoolGauges) {}

    fn add_routes(self, routes: Routes, authenticator: Authenticator) -> Routes;

    /// Rejects new runs, and returns once those in progress have finished or, after `timeout`, been rolled back.
    fn drain(&self, timeout: Duration) -> impl Future<Output = ()>;
}

/// Serves until SIGTERM or Ctrl-C, then drains.
pub async fn serve<S: GrpcService>(config: &Config, service: S, store: Store) -> Result<()> {
    let settings = &config.get_service_config(S::SERVICE);
    let address = settings.listen.unwrap_or(SocketAddr::from(([127, 0, 0, 1], S::DEFAULT_PORT)));
    let (authenticator, tls) =
        (Authenticator::from_config(&config.callers)?, ReloadingTlsAcceptor::from_config(config)?);
    ensure!(
        tls.is_some() || address.ip().is_loopback() || config.tls.provided_by_mesh,
        InvalidConfig,
        "listening on {address} needs `tls.cert_file` and `tls.key_file`, or `tls.provided_by_mesh = true`"
    );
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(S::GRPC_NAME, ServingStatus::Serving).await;
    let (probes, calls, shutdown_signal) =
        (Routes::new(health_service), CallMetrics::new(), listen_for_shutdown_signal()?);

    let mut monitor_address = None;
    if let Some(address) = settings.monitor_listen {
        let (listener, calls, service) = (bind_listener(address).await?, calls.clone(), service.clone());
        monitor_address = listener.local_addr().ok();
        let scrape = axum::routing::get(async move || calls.render_metrics(&service, &store));
        let routes = Routes::from(probes.clone().into_axum_router().route("/metrics", scrape));
        tokio::spawn(
            Server::builder().accept_http1(true).add_routes(routes).serve_with_incoming(TcpIncoming::from(listener)),
        );
    }
    let listener = bind_listener(address).await?;
    let (address, monitor_address) =
        (listener.local_addr().unwrap_or(address), monitor_address.map(|address| address.to_string()));
    tracing::info!(%address, monitor_address, "listening");

    let server = DrainingServer {
        routes: add_error_info(service.clone().add_routes(add_reflection::<S>(probes, &authenticator)?, authenticator)),
        calls,
        settings,
        draining: CancellationToken::new(),
        closing: CancellationToken::new(),
    };
    let result = async {
        match tls {
            Some(mut tls) => server.serve(listener, |stream| tls.start_handshake(stream)).await,
            None => server.serve(listener, |stream| std::future::ready(Some(stream))).await,
        }
    };
    let shutdown = async {
        shutdown_signal.await;
        for name in ["", S::GRPC_NAME] {
            health.set_service_status(name, ServingStatus::NotServing).await;
        }
        server.draining.cancel();
        tracing::info!("draining");
        let drain_timeout = tokio::time::sleep(settings.drain.0);
        service.drain(settings.drain.0).await;
        server.closing.cancel();
        tokio::select! {
            () = server.calls.wait_for_pending_calls() => {}
            () = drain_timeout => {}
        }
        // Bounds the wait for open streams, which would otherwise keep the process alive.
        tokio::time::sleep(Duration::from_secs(3)).await;
    };
    tokio::select! {
        result = result => result,
        () = shutdown => Ok(()),
    }
}

async fn bind_listener(address: SocketAddr) -> Result<TcpListener> {
    let result = TcpListener::bind(address).await;
    result.map_err(|error| Reason::InvalidConfig.with_message(format!("cannot listen on {address}: {error}")))
}

fn add_reflection<S: GrpcService>(routes: Routes, authenticator: &Authenticator) -> Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(S::GRPC_NAME)
            .with_service_name("grpc.health.v1.Health")
    };
    let to_internal_error = |error: tonic_reflection::server::Error| Reason::Internal.with_message(error.to_string());
    Ok(routes
        .add_service(InterceptedService::new(
            reflection().build_v1().map_err(to_internal_error)?,
            authenticator.clone(),
        ))
        .add_service(InterceptedService::new(
            reflection().build_v1alpha().map_err(to_internal_error)?,
            authenticator.clone(),
        )))
}

struct DrainingServer<'a> {
    routes: Routes,
    calls: CallMetrics,
    settings: &'a ServiceConfig,
    draining: CancellationToken,
    closing: CancellationToken,
}

impl DrainingServer<'_> {
    /// Runs two servers. The primary stops when the drain begins, so that its clients reconnect to other replicas. The
    /// other accepts connections during the drain, for `WatchRun` and health checks.
    async fn serve<Io, F>(&self, listener: TcpListener, mut handshake: impl FnMut(TcpStream) -> F) -> Result<()>
    where
        Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
        F: Future<Output = Option<Io>> + Send + 'static,
    {
        let build_server = |shutdown_token: &CancellationToken| {
            let ((connections, incoming), calls) =
                (mpsc::unbounded_channel::<std::io::Result<Io>>(), self.calls.clone());
            let server = Server::builder()
                .trace_fn(|request| telemetry::create_call_span(request.uri().path(), request.headers()))
                .http2_keepalive_interval(Some(Duration::from_secs(30)))
                .max_connection_age(self.settings.connection_age.0)
                .layer(tower::layer::layer_fn(move |routes| calls.instrument_routes(routes)))
                .add_routes(self.routes.clone())
                .serve_with_incoming_shutdown(
                    UnboundedReceiverStream::new(incoming),
                    shutdown_token.clone().cancelled_owned(),
                );
            (connections, server)
        };
        let ((primary_sender, primary_server), (drain_sender, drain_server)) =
            (build_server(&self.draining), build_server(&self.closing));
        let accept_loop = async {
            loop {
                let (pending_handshake, draining) =
                    (handshake(accept_connection(&listener).await), self.draining.clone());
                let (primary_sender, drain_sender) = (primary_sender.clone(), drain_sender.clone());
                tokio::spawn(async move {
                    let connection = pending_handshake.await?;
                    if draining.is_cancelled() { drain_sender } else { primary_sender }.send(Ok(connection)).ok()
                });
            }
        };
        tokio::select! {
            result = async { tokio::try_join!(primary_server, drain_server) } => {
                result.map(drop).map_err(|error| Reason::Internal.with_message(format!("the server stopped: {error}")))
            }
            never = accept_loop => never,
        }
    }
}

/// The future completes at the first SIGTERM or SIGINT after this call.
pub fn listen_for_shutdown_signal() -> Result<impl Future<Output = ()> + use<>> {
    let listen = |kind| {
        signal(kind).map_err(|error| Reason::Internal.with_message(format!("cannot listen for signals: {error}")))
    };
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
