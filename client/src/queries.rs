//! Read-only operations, with pagination handled.

use rulebound_api::proto::*;
use rulebound_core::{Result, bail, names::format_names};

use crate::{CallResult, Clients, require_response_field};

impl Clients {
    pub async fn get_deployment(&self, deployment: &str) -> Result<GetDeploymentResponse> {
        self.compiler()?.get_deployment(GetDeploymentRequest { deployment: deployment.into() }).await.into_message()
    }

    pub async fn get_document(&self, id: String) -> Result<Document> {
        let response = self.compiler()?.get_document(GetDocumentRequest { id }).await.into_message()?;
        require_response_field(response.document, "document")
    }

    /// The hashes of the last applied plans in dependency order, or of the plan of `rule` alone.
    pub async fn list_applied_plans(&self, deployment: &str, rule: Option<&str>) -> Result<Vec<String>> {
        let applied = self.get_deployment(deployment).await?;
        applied.require_compiled(deployment)?;
        let Some(rule) = rule else { return Ok(applied.plans.into_iter().map(|plan| plan.plan_hash).collect()) };
        let Some(plan) = applied.plans.iter().find(|plan| plan.rule == rule) else {
            let rule_names = format_names(applied.plans.iter().map(|plan| &plan.rule));
            bail!(NotFound, "`{deployment}` has no rule `{rule}`; it has {rule_names}")
        };
        Ok(vec![plan.plan_hash.clone()])
    }

    /// Newest first. An empty `deployment` or `rule` matches all.
    pub async fn list_latest_runs(&self, deployment: String, rule: String, limit: u32) -> Result<Vec<Run>> {
        let mut request = ListRunsRequest { deployment, rule, page_size: limit, page_token: String::new() };
        let mut runs = Vec::new();
        // A page omits the runs that the caller cannot access, so it can be shorter than `page_size`.
        loop {
            let page = self.runner()?.list_runs(request.clone()).await.into_message()?;
            runs.extend(page.runs);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() || runs.len() >= limit as usize {
                runs.truncate(limit as usize);
                return Ok(runs);
            }
        }
    }

    /// Newest first. An empty `subject` matches all.
    pub async fn list_audit_events(&self, subject: String, limit: usize) -> Result<Vec<AuditEvent>> {
        let mut request = ListAuditEventsRequest { subject, ..Default::default() };
        let mut events = Vec::new();
        loop {
            let page = self.compiler()?.list_audit_events(request.clone()).await.into_message()?;
            events.extend(page.events);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() || events.len() >= limit {
                events.truncate(limit);
                return Ok(events);
            }
        }
    }
}
