//! Previews the rules of a deployment.

use std::collections::BTreeMap;

use rulebound_api::proto::{CompilePreviewRequest, PreviewRequest, Rejection, RowChange, Run};
use rulebound_core::{Reason, Result, bail};
use rulebound_plan::documents::Deployment;

use crate::{CallResult, Clients, require_response_field};

pub struct RulePreview {
    pub run: Run,
    pub rejections: Vec<Rejection>,
    pub changes: Vec<RowChange>,
    /// Upstream rules that would change this rule's input. If there are any, the rule cannot be previewed: `run` has
    /// only its names and backend, and there are no rejections or changes.
    pub changing_rules: Vec<String>,
}

impl RulePreview {
    fn may_change_target(&self) -> bool {
        let has_writes =
            self.run.counts.is_some_and(|counts| counts.rows_inserted + counts.rows_updated + counts.rows_deleted > 0);
        has_writes || !self.changing_rules.is_empty()
    }
}

impl Clients {
    /// Previews the last applied plans in dependency order, or the plan of `rule` alone.
    pub async fn preview_rules(
        &self,
        deployment: &str,
        rule: Option<&str>,
        parameters: &BTreeMap<String, String>,
        sample_count: u32,
    ) -> Result<Vec<RulePreview>> {
        let mut dependencies = self.load_dependencies(deployment).await?;
        let (mut previews, mut declared_parameters) = (Vec::<RulePreview>::new(), Vec::new());
        for plan_hash in self.list_applied_plans(deployment, rule).await? {
            let trial =
                self.compiler()?.compile_preview(CompilePreviewRequest { plan_hash }).await.into_message()?.trial;
            let request = PreviewRequest { trial, parameters: parameters.clone(), samples: sample_count };
            let response = self.runner()?.preview(request).await.into_message()?;
            let run = require_response_field(response.run, "run")?;
            declared_parameters.extend(response.parameters);
            let mut changing_rules = dependencies.remove(&run.rule).unwrap_or_default();
            changing_rules.retain(|upstream| {
                previews.iter().any(|preview| preview.run.rule == *upstream && preview.may_change_target())
            });
            previews.push(if changing_rules.is_empty() {
                RulePreview { run, rejections: response.rejections, changes: response.changes, changing_rules }
            } else {
                let run = Run { deployment: run.deployment, rule: run.rule, backend: run.backend, ..Run::default() };
                RulePreview { run, rejections: Vec::new(), changes: Vec::new(), changing_rules }
            });
        }
        if let Some(name) = parameters.keys().find(|name| !declared_parameters.contains(name)) {
            bail!(InvalidRequest, "no rule has a parameter `{name}`");
        }
        Ok(previews)
    }

    /// The dependencies of each rule of the last applied revision.
    async fn load_dependencies(&self, deployment: &str) -> Result<BTreeMap<String, Vec<String>>> {
        let document = self.get_document(self.get_deployment(deployment).await?.deployment_id).await?;
        let revision: Deployment = serde_json::from_str(&document.body).map_err(|error| {
            Reason::UnsupportedProfile.with_message(format!("the deployment cannot be read: {error}"))
        })?;
        let rules = revision.rules.into_iter();
        Ok(rules
            .map(|rule| (rule.name.to_string(), rule.depends_on.iter().map(ToString::to_string).collect()))
            .collect())
    }
}
