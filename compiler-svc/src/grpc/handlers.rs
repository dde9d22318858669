//! One handler for each method: it parses the request, calls the service and builds the response.

use rulebound_api::proto::*;
use rulebound_compiler_core::{FileSchemas, build_file_schemas, tools::draft::draft_flow};
use rulebound_core::{
    Result,
    names::{parse_label, parse_optional_label},
};
use rulebound_plan::signing::SignedDocument;
use rulebound_service::auth::Caller;
use rulebound_store::Page;

use super::convert::*;
use crate::service::{CompilerService, run_blocking};

pub struct Handlers(pub CompilerService);

impl Handlers {
    pub async fn check_flow(&self, _: Caller, request: CheckFlowRequest) -> Result<CheckFlowResponse> {
        let flow = require_field(request.flow, "flow")?;
        Ok(CheckFlowResponse { diagnostics: run_blocking(move || Ok(diagnose_files(flow, request.deployment))).await? })
    }

    pub async fn release_flow(&self, caller: Caller, request: ReleaseFlowRequest) -> Result<ReleaseFlowResponse> {
        let release = self.0.release_flow(&caller, to_source_file(require_field(request.flow, "flow")?)).await?;
        let rule_versions =
            release.rule_versions.iter().map(|(rule, id)| RuleVersion { rule: rule.to_string(), id: id.to_string() });
        Ok(ReleaseFlowResponse { release_id: release.id.to_string(), rule_versions: rule_versions.collect() })
    }

    pub async fn create_deployment(
        &self,
        caller: Caller,
        request: CreateDeploymentRequest,
    ) -> Result<CreateDeploymentResponse> {
        let file = to_source_file(require_field(request.deployment, "deployment")?);
        let (id, name) = self.0.create_deployment(&caller, request.release_id.parse()?, file).await?;
        Ok(CreateDeploymentResponse { deployment_id: id.to_string(), deployment: name.to_string() })
    }

    pub async fn compile_plan(&self, caller: Caller, request: CompilePlanRequest) -> Result<CompilePlanResponse> {
        let (deployment_id, version_id) = (request.deployment_id.parse()?, request.rule_version_id.parse()?);
        let plan = self.0.compile_plan(&caller, deployment_id, version_id, &request.snapshot_ids).await?;
        Ok(CompilePlanResponse { plan: Some(plan.into()) })
    }

    pub async fn publish(&self, caller: Caller, request: PublishRequest) -> Result<PublishResponse> {
        let plan_ids = request.plan_hashes.iter().map(|hash| hash.parse()).collect::<Result<Vec<_>>>()?;
        let after_number = Some(request.after_number).filter(|number| *number > 0);
        let publication =
            self.0.publish_plans(&caller, request.deployment_id.parse()?, &plan_ids, after_number).await?;
        Ok(PublishResponse { publication: Some(publication.into()) })
    }

    pub async fn revoke(&self, caller: Caller, request: RevokeRequest) -> Result<RevokeResponse> {
        let publication = self.0.revoke_deployment(&caller, &parse_label(&request.deployment)?).await?;
        Ok(RevokeResponse { publication: Some(publication.into()) })
    }

    pub async fn rollback(&self, caller: Caller, request: RollbackRequest) -> Result<RollbackResponse> {
        let from_number = Some(request.from_number).filter(|number| *number > 0);
        let outcome = self.0.roll_back_deployment(&caller, &parse_label(&request.deployment)?, from_number).await?;
        Ok(RollbackResponse { publication: Some(outcome.publication.into()), was_repeated: outcome.was_repeated })
    }

    pub async fn retire_rule_version(
        &self,
        caller: Caller,
        request: RetireRuleVersionRequest,
    ) -> Result<RetireRuleVersionResponse> {
        let publications = self.0.retire_rule_version(&caller, request.rule_version_id.parse()?).await?;
        Ok(RetireRuleVersionResponse { publications: publications.into_iter().map(Into::into).collect() })
    }

    pub async fn get_deployment(&self, caller: Caller, request: GetDeploymentRequest) -> Result<GetDeploymentResponse> {
        let (applied, publication) = self.0.get_deployment(&caller, &parse_label(&request.deployment)?).await?;
        Ok(GetDeploymentResponse {
            deployment_id: applied.id.to_string(),
            plans: applied.plans.into_iter().map(Into::into).collect(),
            publication: publication.map(Into::into),
            is_compiled: applied.is_compiled,
        })
    }

    pub async fn get_document(&self, caller: Caller, request: GetDocumentRequest) -> Result<GetDocumentResponse> {
        let entry = self.0.get_document(&caller, request.id.parse()?).await?;
        let header = to_document_header(&entry);
        let SignedDocument { body, envelope, .. } = entry.stored.signed;
        Ok(GetDocumentResponse { document: Some(Document { body, envelope, ..header }) })
    }

    pub async fn list_documents(&self, caller: Caller, request: ListDocumentsRequest) -> Result<ListDocumentsResponse> {
        let (kind, owner) = (parse_kind(&request.kind)?, parse_optional_label(&request.owner)?);
        let page = Page::new(request.page_size, &request.page_token);
        let (entries, next_page_token) = self.0.list_documents(&caller, kind, owner.as_ref(), &page).await?;
        Ok(ListDocumentsResponse { documents: entries.iter().map(to_document_header).collect(), next_page_token })
    }

    pub async fn list_audit_events(
        &self,
        caller: Caller,
        request: ListAuditEventsRequest,
    ) -> Result<ListAuditEventsResponse> {
        let subject = parse_optional_label(&request.subject)?;
        let page = Page::new(request.page_size, &request.page_token);
        let (events, next_page_token) = self.0.list_audit_events(&caller, subject.as_ref(), &page).await?;
        Ok(ListAuditEventsResponse { events: events.into_iter().map(to_audit_event).collect(), next_page_token })
    }

    pub async fn draft_flow(&self, _: Caller, request: DraftFlowRequest) -> Result<DraftFlowResponse> {
        let profile = to_relation_profile(require_field(request.profile, "profile")?)?;
        let draft = run_blocking(move || draft_flow(&profile, &request.name)).await?;
        Ok(DraftFlowResponse {
            flow: Some(to_proto_source_file(draft.flow)),
            deployment: Some(to_proto_source_file(draft.deployment)),
        })
    }

    pub async fn compile_preview(
        &self,
        caller: Caller,
        request: CompilePreviewRequest,
    ) -> Result<CompilePreviewResponse> {
        let trial = self.0.compile_preview(&caller, request.plan_hash.parse()?).await?;
        Ok(CompilePreviewResponse { trial: Some(to_trial_document(trial)) })
    }

    pub async fn compile_tests(&self, caller: Caller, request: CompileTestsRequest) -> Result<CompileTestsResponse> {
        let flow = to_source_file(require_field(request.flow, "flow")?);
        let datasource = require_field(request.datasource, "datasource")?;
        // Authorization precedes validation: a caller without access gets `PERMISSION_DENIED` for any other fields.
        caller.require_datasources(&[parse_label(&datasource.name)?])?;
        let (datasource, temporary_schema) = to_test_datasource(&datasource)?;
        let trials = self.0.compile_tests(&caller, flow, datasource, temporary_schema).await?;
        Ok(CompileTestsResponse { trials: trials.into_iter().map(to_trial_document).collect() })
    }

    pub async fn explain_plan(&self, caller: Caller, request: ExplainPlanRequest) -> Result<ExplainPlanResponse> {
        let bundle = self.0.load_plan_bundle(&caller, request.plan_hash.parse()?).await?;
        run_blocking(move || Ok(to_explain_response(&bundle))).await
    }

    pub async fn diff_deployment(
        &self,
        caller: Caller,
        request: DiffDeploymentRequest,
    ) -> Result<DiffDeploymentResponse> {
        let (number, pairs) = self.0.load_plan_pairs(&caller, &parse_label(&request.deployment)?).await?;
        let rules =
            run_blocking(move || Ok(pairs.iter().map(|(rule, pair)| to_rule_diff(rule, pair)).collect())).await?;
        Ok(DiffDeploymentResponse { publication: number.unwrap_or(0), rules })
    }

    pub async fn get_file_schemas(&self, _: Caller, _: GetFileSchemasRequest) -> Result<GetFileSchemasResponse> {
        let FileSchemas { flow, deployment } = build_file_schemas();
        Ok(GetFileSchemasResponse { flow, deployment })
    }
}
