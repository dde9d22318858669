//! Commands that show or cancel runs, and show the quarantine and the audit log.

use std::{collections::BTreeSet, path::PathBuf};

use rulebound_api::proto::*;
use rulebound_client::CallResult;
use rulebound_core::Result;
use serde_json::json;

use super::{Session, to_file_error};
use crate::output::{plans, print_stdout, print_table, rows, runs};

impl Session {
    pub async fn show_status(&self, deployment: String) -> Result<()> {
        let response = self.clients.get_deployment(&deployment).await?;
        let plans = response.plans.iter().chain(response.publication.iter().flat_map(|publication| &publication.plans));
        let mut last_runs = Vec::new();
        for rule in BTreeSet::from_iter(plans.map(|plan| &plan.rule).filter(|_| self.clients.runner().is_ok())) {
            last_runs.extend(self.clients.list_latest_runs(deployment.clone(), rule.clone(), 1).await?);
        }
        let last_runs_json: Vec<_> = last_runs.iter().map(runs::run_to_json).collect();
        self.format.print_result(
            json!({"plans": response.plans, "publication": response.publication, "last_runs": last_runs_json}),
            |_| {
                print_stdout("last applied");
                let lines = response
                    .plans
                    .into_iter()
                    .map(|plan| [plan.rule, plan.status, plan.plan_hash, plan.rule_version_id]);
                print_table(["rule", "status", "plan", "rule version"], lines);
                plans::print_publication(response.publication);
                if !last_runs.is_empty() {
                    print_stdout("last runs");
                    runs::print_run_list(&last_runs);
                }
            },
        );
        Ok(())
    }

    pub async fn list_runs(&self, deployment: String) -> Result<()> {
        let latest = self.clients.list_latest_runs(deployment, String::new(), 100).await?;
        self.format.print_result(runs::runs_to_json(&latest), |_| runs::print_run_list(&latest));
        Ok(())
    }

    fn print_one_run(&self, run: Option<Run>) {
        self.format.print_result(runs::runs_to_json(run.as_slice()), |_| run.iter().for_each(runs::print_run));
    }

    pub async fn show_run(&self, run_id: String) -> Result<()> {
        self.print_one_run(self.clients.runner()?.get_run(GetRunRequest { run_id }).await.into_message()?.run);
        Ok(())
    }

    pub async fn cancel_run(&self, run_id: String) -> Result<()> {
        self.print_one_run(self.clients.runner()?.cancel_run(CancelRunRequest { run_id }).await.into_message()?.run);
        Ok(())
    }

    pub async fn show_quarantine(&self, deployment: String) -> Result<()> {
        let response =
            self.clients.runner()?.list_quarantine(ListQuarantineRequest { deployment }).await.into_message()?;
        self.format.print_result(response, |response| rows::print_quarantine(response.groups));
        Ok(())
    }

    pub async fn write_report(&self, deployment: String, output_path: Option<PathBuf>) -> Result<()> {
        let report = self.clients.runner()?.render_report(RenderReportRequest { deployment }).await.into_message()?;
        output_path.iter().try_for_each(|path| std::fs::write(path, &report.html).map_err(to_file_error(path)))?;
        let runs_json: Vec<_> = report.runs.iter().map(runs::run_to_json).collect();
        self.format
            .print_result(json!({"graph": report.graph, "runs": runs_json, "quarantine": report.quarantine}), |_| {
                output_path.iter().for_each(|path| print_stdout(format!("wrote {}", path.display())))
            });
        Ok(())
    }

    pub async fn show_audit_log(&self, subject: String, limit: usize) -> Result<()> {
        let events = self.clients.list_audit_events(subject, limit).await?;
        self.format.print_result(json!({"events": events}), |_| {
            let lines =
                events.into_iter().map(|event| [event.at, event.actor, event.action, event.subject, event.detail]);
            print_table(["at", "who", "what", "subject", "detail"], lines);
        });
        Ok(())
    }
}
