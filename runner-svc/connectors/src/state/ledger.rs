//! The ledger of committed runs. An entry is inserted in the run's transaction, so it exists exactly if the run committed.

use rulebound_core::{
    Reason, Result,
    names::{Label, Relation},
    time,
};
use rulebound_plan::documents::{DatasourceProfile, Id, to_canonical_json};
use rulebound_store::Run;
use uuid::Uuid;

use super::{StateSchema, build_run_lock_key};
use crate::{Session, TransactionMode};

/// The hashes by which a repeated request is recognized.
#[derive(Clone, Copy)]
pub struct RequestIdentity {
    /// Of the deployment, the rule and the request id.
    pub key: Id,
    pub arguments_hash: Id,
}

impl StateSchema<'_> {
    /// The rule's latest committed run.
    pub async fn find_last_run(&self, session: &mut Session, deployment: &Label, rule: &Label) -> Result<Option<Run>> {
        let rule_filter = format!("deployment = '{deployment}' AND position('\"rule\":\"{rule}\"' IN report) > 0");
        Ok(self.find_ledger_entry(session, &rule_filter).await?.map(|(run, _)| run))
    }

    pub fn get_ledger_relation(&self) -> Relation {
        self.get_relation("ledger")
    }

    /// The run that committed a request, and the hash of its arguments.
    pub async fn find_committed_request(
        &self,
        session: &mut Session,
        request_key: Id,
    ) -> Result<Option<(Run, String)>> {
        self.find_ledger_entry(session, &format!("request_key = '{request_key}'")).await
    }

    async fn find_ledger_entry(&self, session: &mut Session, condition: &str) -> Result<Option<(Run, String)>> {
        let sql = format!(
            "SELECT report, arguments FROM {} WHERE {condition} AND report IS NOT NULL ORDER BY recorded_at DESC LIMIT 1",
            self.quote_table("ledger")
        );
        let Some(row) = session.run_batch(&sql).await.map_err(self.add_error_context())?.pop() else { return Ok(None) };
        let run = serde_json::from_str(row.get_text(0))
            .map_err(|_| Reason::DatabaseError.with_message("the `report` of a ledger row is not a valid run"))?;
        Ok(Some((run, row.get_text(1).into())))
    }

    /// The statement has one parameter: the run as JSON.
    pub fn build_ledger_insert(&self, run_id: Uuid, deployment: &Label, identity: RequestIdentity) -> String {
        let (RequestIdentity { key, arguments_hash }, placeholder) =
            (identity, self.0.connector.get_dialect().format_placeholder(1));
        format!(
            "INSERT INTO {} VALUES ('{run_id}', '{deployment}', '{key}', '{arguments_hash}', {placeholder}, {})",
            self.quote_table("ledger"),
            self.format_timestamp_literal(time::get_current_microseconds())
        )
    }

    /// Must be called in the run's transaction.
    pub async fn insert_ledger_entry(
        &self,
        session: &mut Session,
        run_id: Uuid,
        deployment: &Label,
        identity: RequestIdentity,
        run: &Run,
    ) -> Result<()> {
        let result = session
            .execute(&self.build_ledger_insert(run_id, deployment, identity), &[Some(to_canonical_json(run)?)])
            .await;
        result.map(drop).map_err(|error| match error.reason {
            Reason::TargetConstraint => Reason::Conflict
                .with_message("the run was recorded as lost, or another run has committed its request id"),
            _ => self.add_error_context()(error),
        })
    }

    /// Returns the run if it committed, and otherwise inserts a tombstone that prevents it from committing. A read alone
    /// would miss a commit in flight; the insert waits for it.
    pub async fn resolve_in_doubt_commit(
        &self,
        run_id: Uuid,
        deployment: &Label,
        attested_profile: &DatasourceProfile,
    ) -> Result<Option<Run>> {
        let insert_tombstone = format!(
            "INSERT INTO {} (run_id, deployment, recorded_at) VALUES ('{run_id}', '{deployment}', {}) {}",
            self.quote_table("ledger"),
            self.format_timestamp_literal(time::get_current_microseconds()),
            self.0.connector.build_ignore_conflict_clause("run_id"),
        );
        let resolve = async |session: &mut Session| {
            self.verify_identity(session, &DatasourceProfile { capabilities: [].into(), ..attested_profile.clone() })
                .await?;
            self.0.connector.terminate_lock_holder(session, build_run_lock_key(run_id, &self.0.name)).await?;
            session.run_batch(&insert_tombstone).await?;
            let entry = self.find_ledger_entry(session, &format!("run_id = '{run_id}'")).await?;
            session.commit().await.map(|()| entry.map(|(run, _)| run))
        };
        self.0.run_in_transaction(TransactionMode::ReadWrite, resolve).await
    }

    pub async fn prune_ledger(&self, session: &mut Session, deployment: &Label, cutoff: i64) -> Result<u64> {
        let sql = format!(
            "DELETE FROM {} WHERE deployment = '{deployment}' AND recorded_at <= {}",
            self.quote_table("ledger"),
            self.format_timestamp_literal(cutoff)
        );
        session.execute(&sql, &[]).await.map_err(self.add_error_context())
    }
}
