//! The calls with which `apply` prepares a plan: tables, snapshots and evidence.

use rulebound_api::proto::*;
use rulebound_core::Result;
use rulebound_service::auth::Caller;

use super::{RunnerService, convert::format_all};

impl RunnerService {
    pub(super) async fn create_tables(
        &self,
        caller: Caller,
        request: CreateTablesRequest,
    ) -> Result<CreateTablesResponse> {
        let created = self.runner.create_tables(&caller, request.deployment_id.parse()?).await?;
        Ok(CreateTablesResponse { created: format_all(created) })
    }

    pub(super) async fn capture_schemas(
        &self,
        caller: Caller,
        request: CaptureSchemasRequest,
    ) -> Result<CaptureSchemasResponse> {
        let snapshot_ids = self.runner.capture_schemas(&caller, request.deployment_id.parse()?).await?;
        Ok(CaptureSchemasResponse { snapshot_ids: format_all(snapshot_ids) })
    }

    pub(super) async fn test_plan(&self, caller: Caller, request: TestPlanRequest) -> Result<TestPlanResponse> {
        let evidence_id = self.runner.preflight_plan(&caller, &request.plan_hash).await?;
        Ok(TestPlanResponse { evidence_id: evidence_id.to_string() })
    }
}
