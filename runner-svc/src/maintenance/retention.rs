//! Deletes the runs, ledger rows and resolved quarantine rows that are past their retention period.

use rulebound_connectors::{Session, TransactionMode, state::StateSchema};
use rulebound_core::{
    Result,
    names::{Label, Relation},
    time::{self, Period},
};
use rulebound_plan::documents::Document;
use rulebound_service::auth::Caller;

use super::quarantine::delete_resolved_rows;
use crate::runner::Runner;

#[derive(Default)]
pub struct PruneCounts {
    pub runs: u64,
    pub ledger_rows: u64,
    pub quarantine_rows: u64,
}

impl Runner {
    /// Uses the bindings of the published revision, because no one has approved one that is only applied.
    pub async fn prune_deployment(&self, caller: &Caller, deployment: &Label) -> Result<PruneCounts> {
        let publication = self.load_authorized_publication(caller, deployment).await?;
        let revision = self.load_published_revision(&publication).await?;
        let ledger_cutoff = self.retention.ledger.map(compute_cutoff);
        let quarantine_cutoff = self.retention.quarantine.map(compute_cutoff);
        let scope = self.load_quarantine_scope(&revision).await?;
        let mut counts = PruneCounts::default();
        for name in revision.list_datasources().into_iter().filter(|name| revision.writes_to(name)) {
            let datasource = self.datasources.get(&name)?;
            let _permit = datasource.acquire_permit()?;
            let tables: Vec<Relation> = scope
                .tables
                .iter()
                .filter(|(datasource, _)| *datasource == name)
                .map(|(_, table)| table.clone())
                .collect();
            let prune = async |session: &mut Session| {
                if let Some(cutoff) = ledger_cutoff {
                    counts.ledger_rows +=
                        StateSchema(&datasource).prune_ledger(session, &revision.name, cutoff).await?;
                }
                if let Some(cutoff) = quarantine_cutoff {
                    for table in &tables {
                        counts.quarantine_rows +=
                            delete_resolved_rows(&datasource, session, table, &scope, cutoff).await?;
                    }
                }
                session.commit().await
            };
            datasource.run_in_transaction(TransactionMode::ReadWrite, prune).await?;
        }
        if let Some(period) = self.retention.runs {
            counts.runs = self.context.store.prune_runs(&revision.name, period.0).await?;
        }
        Ok(counts)
    }
}

/// In microseconds since the epoch, and never before it.
fn compute_cutoff(retention: Period) -> i64 {
    time::get_current_microseconds().saturating_sub(retention.as_microseconds()).max(0)
}
