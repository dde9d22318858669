//! The report of a deployment: its graph, latest runs and quarantine, as data and as one HTML page.

mod charts;
mod graph;
mod page;

pub use page::render_html;
use rulebound_core::{Result, names::Label};
use rulebound_service::auth::Caller;
use rulebound_store::{Page, Run};

use crate::{deployments::RuleGraph, maintenance::quarantine::QuarantineGroup, runner::Runner};

const MAX_RUNS_PER_RULE: u32 = 40;

pub struct Report {
    pub deployment: Label,
    pub graph: RuleGraph,
    /// Newest first.
    pub runs: Vec<Run>,
    /// Empty if the caller lacks `row_values`.
    pub quarantine: Vec<QuarantineGroup>,
}

impl Runner {
    pub async fn load_report(&self, caller: &Caller, deployment: Label) -> Result<Report> {
        let graph = self.load_graph(caller, &deployment, None).await?;
        let (page, mut runs) = (Page::new(MAX_RUNS_PER_RULE, ""), Vec::new());
        for rule in &graph.rules {
            let (rule_runs, _) = self.list_runs(caller, Some(&deployment), Some(&rule.rule), &page).await?;
            runs.extend(rule_runs);
        }
        runs.sort_by(|left, right| right.id.cmp(&left.id));
        let quarantine = match caller.require_row_values() {
            Ok(()) => self.list_quarantine(caller, &deployment).await?,
            Err(_) => Vec::new(),
        };
        Ok(Report { deployment, graph, runs, quarantine })
    }
}
