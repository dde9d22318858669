//! The gRPC layer: the role that each method requires, and the conversion of messages.

pub mod convert;
mod handlers;

use std::time::Duration;

use handlers::Handlers;
use rulebound_api::proto::{compiler_server, compiler_server::CompilerServer, *};
use rulebound_core::limits::MAX_MESSAGE_BYTES;
use rulebound_plan::documents::Service;
use rulebound_service::{Context, GrpcService, auth::Authenticator, config::Config, impl_grpc_handlers};
use tonic::service::{Routes, interceptor::InterceptedService};

use crate::CompilerService;

impl GrpcService for CompilerService {
    const SERVICE: Service = Service::Compiler;
    const GRPC_NAME: &str = compiler_server::SERVICE_NAME;
    const DEFAULT_PORT: u16 = 7411;

    fn new(context: Context, config: &Config) -> rulebound_core::Result<Self> {
        Ok(Self::from_config(context, config))
    }

    fn add_routes(self, routes: Routes, authenticator: Authenticator) -> Routes {
        let server = CompilerServer::new(RoleGuard(Handlers(self))).max_decoding_message_size(MAX_MESSAGE_BYTES);
        routes.add_service(InterceptedService::new(server, authenticator))
    }

    /// The compiler has no background work, and the server waits for calls in progress.
    async fn drain(&self, _: Duration) {}
}

struct RoleGuard(Handlers);

impl_grpc_handlers! {
    impl compiler_server::Compiler for RoleGuard {
        Viewer: check_flow(CheckFlowRequest) -> CheckFlowResponse;
        Author: release_flow(ReleaseFlowRequest) -> ReleaseFlowResponse;
        Author: create_deployment(CreateDeploymentRequest) -> CreateDeploymentResponse;
        Author: compile_plan(CompilePlanRequest) -> CompilePlanResponse;
        Publisher: publish(PublishRequest) -> PublishResponse;
        Publisher: revoke(RevokeRequest) -> RevokeResponse;
        Publisher: rollback(RollbackRequest) -> RollbackResponse;
        Publisher: retire_rule_version(RetireRuleVersionRequest) -> RetireRuleVersionResponse;
        Viewer: get_deployment(GetDeploymentRequest) -> GetDeploymentResponse;
        Viewer: get_document(GetDocumentRequest) -> GetDocumentResponse;
        Viewer: list_documents(ListDocumentsRequest) -> ListDocumentsResponse;
        Viewer: list_audit_events(ListAuditEventsRequest) -> ListAuditEventsResponse;
        Viewer: draft_flow(DraftFlowRequest) -> DraftFlowResponse;
        Viewer: compile_preview(CompilePreviewRequest) -> CompilePreviewResponse;
        Author: compile_tests(CompileTestsRequest) -> CompileTestsResponse;
        Viewer: explain_plan(ExplainPlanRequest) -> ExplainPlanResponse;
        Viewer: diff_deployment(DiffDeploymentRequest) -> DiffDeploymentResponse;
        Viewer: get_file_schemas(GetFileSchemasRequest) -> GetFileSchemasResponse;
    }
}
