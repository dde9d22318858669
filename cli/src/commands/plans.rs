//! Explaining, comparing, exporting and verifying a plan.

use std::path::Path;

use rulebound_api::proto::*;
use rulebound_client::CallResult;
use rulebound_core::{Reason, Result, time::format_rfc3339};
use rulebound_plan::{
    documents::{Id, Kind, Plan},
    signing::{SignedDocument, TrustedKeys},
};
use rulebound_service::config::Config;
use rulebound_store::{DocumentSet, StoredDocument};
use serde_json::json;

use super::{Session, to_file_error};
use crate::{
    arguments::PlanSelection,
    hosting::load_trusted_keys,
    output::{self, OutputFormat, print_stdout},
};

fn parse_plan(document: &Document) -> Result<Plan> {
    serde_json::from_str(&document.body)
        .map_err(|_| Reason::NotFound.with_message(format!("that is a {}, not a plan", document.kind)))
}

/// The documents that `plan` attests, each with the stem of its file names.
fn list_attested_documents(plan: &Plan) -> impl Iterator<Item = (String, Kind, Id)> {
    let snapshots = (1..)
        .zip(&plan.relations)
        .map(|(number, relation)| (format!("snapshot-{number}"), Kind::Snapshot, relation.snapshot));
    snapshots.chain([("rule_version".into(), Kind::RuleVersion, plan.rule_version)])
}

impl Session {
    async fn explain_plans(&self, hashes: Vec<String>) -> Result<()> {
        let mut plans = Vec::new();
        for plan_hash in hashes {
            plans.push(self.clients.compiler()?.explain_plan(ExplainPlanRequest { plan_hash }).await.into_message()?);
        }
        self.format
            .print_result(json!({"plans": plans}), |_| plans.into_iter().for_each(output::plans::print_explanation));
        Ok(())
    }

    pub async fn explain_applied_plans(&self, PlanSelection { deployment, rule }: PlanSelection) -> Result<()> {
        self.explain_plans(self.clients.list_applied_plans(&deployment, rule.as_deref()).await?).await
    }

    pub async fn show_plan(&self, hash: String) -> Result<()> {
        self.explain_plans(vec![hash]).await
    }

    pub async fn show_diff(&self, deployment: String, with_sql: bool) -> Result<()> {
        let request = DiffDeploymentRequest { deployment: deployment.clone() };
        let response = self.clients.compiler()?.diff_deployment(request).await.into_message()?;
        self.format
            .print_result(response, |response| output::plans::print_deployment_diff(&deployment, response, with_sql));
        Ok(())
    }

    pub async fn export_plan(&self, hash: String, directory: &Path) -> Result<()> {
        let plan = self.clients.get_document(hash).await?;
        let attested: Vec<_> = list_attested_documents(&parse_plan(&plan)?).collect();
        let mut documents = vec![("plan".to_owned(), plan)];
        for (name, _, id) in attested {
            documents.push((name, self.clients.get_document(id.to_string()).await?));
        }
        std::fs::create_dir_all(directory).map_err(to_file_error(directory))?;
        for (name, document) in documents {
            std::fs::write(directory.join(format!("{name}.json")), document.body).map_err(to_file_error(directory))?;
            std::fs::write(directory.join(format!("{name}.dsse.json")), document.envelope)
                .map_err(to_file_error(directory))?;
        }
        let directory = directory.display().to_string();
        self.format.print_result(json!({"folder": directory}), |_| print_stdout(format!("exported to {directory}")));
        Ok(())
    }
}

/// Runs the runner's verifier. It cannot tell whether the plan is published, which needs the store and the datasource.
pub fn verify_exported_plan(
    directory: &Path,
    config: &Config,
    compiler_keys: &[String],
    runner_keys: &[String],
    format: OutputFormat,
) -> Result<()> {
    let configured = load_trusted_keys(config)?;
    let select_keys = |arguments: &[String], configured| match arguments {
        [] => Ok(configured),
        _ => arguments
            .iter()
            .map(|key| key.parse())
            .collect::<Result<_, String>>()
            .map_err(|message| Reason::InvalidRequest.with_message(message)),
    };
    let trust = TrustedKeys {
        compiler_keys: select_keys(compiler_keys, configured.compiler_keys)?,
        runner_keys: select_keys(runner_keys, configured.runner_keys)?,
    };
    let read_document = |name: &str, id: Option<Id>| {
        let [body, envelope] = ["json", "dsse.json"]
            .map(|extension| directory.join(format!("{name}.{extension}")))
            .map(|path| std::fs::read_to_string(&path).map_err(to_file_error(&path)));
        let body = body?;
        Result::<_>::Ok(SignedDocument { id: id.unwrap_or(Id::hash_bytes(&body)), body, envelope: envelope? })
    };
    let signed = read_document("plan", None)?;
    let plan = signed.verify_signature::<Plan>(&trust)?;
    let mut documents = vec![StoredDocument::from_export(Kind::Plan, signed)];
    for (name, kind, id) in list_attested_documents(&plan) {
        documents.push(StoredDocument::from_export(kind, read_document(&name, Some(id))?));
    }
    rulebound_runner::verify_plan(&DocumentSet::from_iter(documents), &trust, plan.id)?;
    let (id, deployment, rule, signed_by, signed_at) =
        (plan.id, &plan.deployment, &plan.rule, &plan.signed_by, format_rfc3339(plan.signed_at));
    let result = json!({"plan_hash": id, "deployment": deployment, "rule": rule, "signed_by": signed_by, "signed_at": signed_at});
    format.print_result(result, |_| {
        print_stdout(format!("plan {id} of {deployment}/{rule} is sound, compiled for {signed_by} at {signed_at}"))
    });
    Ok(())
}
