//! The gRPC layer: each handler parses its request, calls the [`Runner`], and converts the result. Protobuf types stop here.

mod convert;
mod maintenance;
mod plans;
mod runs;
mod tools;

use std::{pin::Pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt};
use rulebound_api::{
    proto::{runner_server, runner_server::RunnerServer, *},
    to_status,
};
use rulebound_core::limits::MAX_MESSAGE_BYTES;
use rulebound_plan::documents::Service;
use rulebound_service::{
    Context, GrpcService,
    auth::{Authenticator, Caller, Role},
    config::Config,
    impl_grpc_handlers,
    metrics::{PoolGauges, Registry},
};
use tonic::{
    Request, Response, Status,
    service::{Routes, interceptor::InterceptedService},
};

use self::convert::IntoProto;
use crate::runner::Runner;

#[derive(Clone)]
pub struct RunnerService {
    runner: Arc<Runner>,
}

impl GrpcService for RunnerService {
    const SERVICE: Service = Service::Runner;
    const GRPC_NAME: &str = runner_server::SERVICE_NAME;
    const DEFAULT_PORT: u16 = 7412;

    fn new(context: Context, config: &Config) -> rulebound_core::Result<Self> {
        Ok(Self { runner: Runner::start(context, config)? })
    }

    fn add_metrics(&self, registry: &mut Registry, pools: &PoolGauges) {
        self.runner.metrics.register(registry, pools, &self.runner.datasources);
    }

    fn add_routes(self, routes: Routes, authenticator: Authenticator) -> Routes {
        let server = RunnerServer::new(Handlers(self)).max_decoding_message_size(MAX_MESSAGE_BYTES);
        routes.add_service(InterceptedService::new(server, authenticator))
    }

    async fn drain(&self, timeout: Duration) {
        self.runner.drain(timeout).await;
    }
}

struct Handlers(RunnerService);

impl_grpc_handlers! {
    impl runner_server::Runner for Handlers {
        Author: create_tables(CreateTablesRequest) -> CreateTablesResponse;
        Author: capture_schemas(CaptureSchemasRequest) -> CaptureSchemasResponse;
        Viewer: get_graph(GetGraphRequest) -> GetGraphResponse;
        Viewer: get_run(GetRunRequest) -> GetRunResponse;
        Operator: cancel_run(CancelRunRequest) -> CancelRunResponse;
        Viewer: list_runs(ListRunsRequest) -> ListRunsResponse;
        Viewer: list_quarantine(ListQuarantineRequest) -> ListQuarantineResponse;
        Operator: prune(PruneRequest) -> PruneResponse;
        Viewer: get_datasource(GetDatasourceRequest) -> GetDatasourceResponse;
        Viewer: profile_relation(ProfileRelationRequest) -> ProfileRelationResponse;
        Viewer: render_report(RenderReportRequest) -> RenderReportResponse;
    }

    // These four execute a plan, so admission checks the caller's role.

    async fn dispatch(&self, request: Request<DispatchRequest>) -> Result<Response<DispatchResponse>, Status> {
        let header = request.metadata().get("grpc-timeout");
        let call_timeout = header.and_then(|header| runs::parse_grpc_timeout(header.to_str().ok()?));
        let caller = Caller::from_request(&request).map_err(to_status)?;
        self.0.dispatch(caller, request.into_inner(), call_timeout).await.map(Response::new)
    }

    async fn test_plan(&self, request: Request<TestPlanRequest>) -> Result<Response<TestPlanResponse>, Status> {
        let caller = Caller::from_request(&request).map_err(to_status)?;
        self.0.test_plan(caller, request.into_inner()).await.map(Response::new).map_err(to_status)
    }

    async fn preview(&self, request: Request<PreviewRequest>) -> Result<Response<PreviewResponse>, Status> {
        let caller = Caller::from_request(&request).map_err(to_status)?;
        self.0.preview(caller, request.into_inner()).await.map(Response::new).map_err(to_status)
    }

    async fn run_tests(&self, request: Request<RunTestsRequest>) -> Result<Response<RunTestsResponse>, Status> {
        let caller = Caller::from_request(&request).map_err(to_status)?;
        self.0.run_tests(caller, request.into_inner()).await.map(Response::new).map_err(to_status)
    }

    type WatchRunStream = Pin<Box<dyn Stream<Item = Result<WatchRunResponse, Status>> + Send>>;

    async fn watch_run(&self, request: Request<WatchRunRequest>) -> Result<Response<Self::WatchRunStream>, Status> {
        let (caller, request) = Caller::authorize_request(request, Role::Viewer).map_err(to_status)?;
        let run = self.0.runner.get_run(&caller, &request.run_id).await.map_err(to_status)?;
        let responses = self.0.runner.clone().watch_run(run).map_ok(|run| WatchRunResponse { run: Some(run.into_proto()) });
        Ok(Response::new(responses.map_err(to_status).boxed()))
    }
}
