//! Checking, testing, applying and publishing a flow.

use rulebound_api::proto::*;
use rulebound_core::{Result, ensure};

use crate::{CallResult, Clients, require_response_field};

#[derive(serde::Serialize)]
pub struct AppliedDeployment {
    pub deployment: String,
    pub deployment_id: String,
    /// The tables that were created, as `schema.table`.
    pub created: Vec<String>,
    pub plans: Vec<PlanSummary>,
}

impl AppliedDeployment {
    pub fn to_publish_request(&self) -> PublishRequest {
        let plan_hashes = self.plans.iter().map(|plan| plan.plan_hash.clone()).collect();
        PublishRequest { deployment_id: self.deployment_id.clone(), plan_hashes, after_number: 0 }
    }
}

impl Clients {
    /// Returns no diagnostics if the files are valid.
    pub async fn check_flow(&self, flow: &SourceFile, deployment: Option<&SourceFile>) -> Result<Vec<Diagnostic>> {
        let request = CheckFlowRequest { flow: Some(flow.clone()), deployment: deployment.cloned() };
        Ok(self.compiler()?.check_flow(request).await.into_message()?.diagnostics)
    }

    /// Runs the flow's `tests`. `datasource` may be `None` if the caller can access only one.
    pub async fn run_flow_tests(&self, flow: SourceFile, datasource: Option<String>) -> Result<Vec<TestResult>> {
        let (mut compiler, mut runner) = (self.compiler()?, self.runner()?);
        let request = GetDatasourceRequest { name: datasource.unwrap_or_default() };
        let datasource = runner.get_datasource(request).await.into_message()?.datasource;
        let request = CompileTestsRequest { flow: Some(flow), datasource };
        let mut results = Vec::new();
        for trial in compiler.compile_tests(request).await.into_message()?.trials {
            results.extend(runner.run_tests(RunTestsRequest { trial: Some(trial) }).await.into_message()?.results);
        }
        Ok(results)
    }

    /// Releases the flow, creates a revision of the deployment, captures its schemas, and compiles and tests each plan.
    pub async fn apply_flow(
        &self,
        flow: SourceFile,
        deployment: SourceFile,
        create_tables: bool,
    ) -> Result<AppliedDeployment> {
        let (mut compiler, mut runner) = (self.compiler()?, self.runner()?);
        let release = compiler.release_flow(ReleaseFlowRequest { flow: Some(flow) }).await.into_message()?;
        let request = CreateDeploymentRequest { release_id: release.release_id, deployment: Some(deployment) };
        let CreateDeploymentResponse { deployment_id, deployment } =
            compiler.create_deployment(request).await.into_message()?;
        let mut created = Vec::new();
        if create_tables {
            let request = CreateTablesRequest { deployment_id: deployment_id.clone() };
            created = runner.create_tables(request).await.into_message()?.created;
        }
        let request = CaptureSchemasRequest { deployment_id: deployment_id.clone() };
        let snapshot_ids = runner.capture_schemas(request).await.into_message()?.snapshot_ids;
        for version in release.rule_versions {
            let request = CompilePlanRequest {
                deployment_id: deployment_id.clone(),
                rule_version_id: version.id,
                snapshot_ids: snapshot_ids.clone(),
            };
            let plan = require_response_field(compiler.compile_plan(request).await.into_message()?.plan, "plan")?;
            runner.test_plan(TestPlanRequest { plan_hash: plan.plan_hash }).await.into_message()?;
        }
        let current = self.get_deployment(&deployment).await?;
        ensure!(
            current.deployment_id == deployment_id,
            Conflict,
            "another revision of `{deployment}` was applied concurrently"
        );
        Ok(AppliedDeployment { deployment, deployment_id, created, plans: current.plans })
    }

    /// Publishes the last applied revision: with `reviewed_hashes` or, if that is empty, with its latest plans.
    pub async fn publish_applied_plans(
        &self,
        deployment: &str,
        reviewed_hashes: Vec<String>,
        after_number: u32,
    ) -> Result<PublishResponse> {
        let applied = self.get_deployment(deployment).await?;
        applied.require_compiled(deployment)?;
        let plan_hashes = match reviewed_hashes.is_empty() {
            true => applied.plans.into_iter().map(|plan| plan.plan_hash).collect(),
            false => reviewed_hashes,
        };
        let request = PublishRequest { deployment_id: applied.deployment_id, plan_hashes, after_number };
        self.compiler()?.publish(request).await.into_message()
    }
}
