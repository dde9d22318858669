//! Recovery of runs whose runner was lost, or whose commit is in doubt.

use std::{sync::Weak, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_connectors::state::{StateSchema, build_read_lock_key, build_run_lock_key};
use rulebound_core::{Reason, Result, names::Label};
use rulebound_plan::documents::{Document, Plan};
use rulebound_store::{Run, RunRecord, RunState, RunUpdateOutcome};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::{CALL_TIMEOUT, HEARTBEAT_INTERVAL, format_commit_for_log};
use crate::runner::Runner;

/// A false positive is safe: the ledger's primary key on `run_id` admits one outcome.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const LEDGER_TIMEOUT: Duration = Duration::from_secs(12);
const MAX_CONCURRENT_RECOVERIES: usize = 8;

/// Periodically recovers lost runs that no caller asks for, because their sessions may still lock a target.
pub async fn recover_lost_runs(runner: Weak<Runner>) {
    loop {
        sleep(HEARTBEAT_TIMEOUT / 2).await;
        let Some(runner) = runner.upgrade() else { return };
        // The next iteration retries after any error.
        let Ok(records) = runner.context.store.list_unresolved_runs().await else { continue };
        stream::iter(records)
            .for_each_concurrent(MAX_CONCURRENT_RECOVERIES, async |record| drop(runner.refresh_run_state(record).await))
            .await;
    }
}

impl Runner {
    /// Recovers those that are stored as running and are lost. In-doubt commits are left to [`recover_lost_runs`],
    /// because their datasource may be unreachable.
    pub(super) async fn refresh_run_states(&self, records: Vec<RunRecord>) -> Result<Vec<Run>> {
        let refresh_if_running = async |record: RunRecord| match record.run.state == RunState::Running {
            true => self.refresh_run_state(record).await,
            false => Ok(record.run),
        };
        stream::iter(records).map(refresh_if_running).buffered(MAX_CONCURRENT_RECOVERIES).try_collect().await
    }

    /// Returns the run's current state, recovering it first if it is lost or in doubt.
    pub(super) async fn refresh_run_state(&self, mut record: RunRecord) -> Result<Run> {
        if record.run.is_final() {
            return Ok(record.run);
        }
        if let Some(handle) = self.active_runs.find_handle(&record.run.id).await {
            return Ok(handle.progress.borrow().clone());
        }
        if record.run.state == RunState::Running && record.heartbeat_age > HEARTBEAT_TIMEOUT {
            // An outage of the store also stops heartbeats, so the runner gets time to send another.
            sleep(2 * HEARTBEAT_INTERVAL).await;
            record = self.load_run_record(&record.run.id).await?;
        }
        let is_alive = record.run.state == RunState::Running && record.heartbeat_age <= HEARTBEAT_TIMEOUT;
        if record.run.is_final() || is_alive { Ok(record.run) } else { self.recover_run(record.run).await }
    }

    async fn recover_run(&self, mut run: Run) -> Result<Run> {
        let was_running = run.state == RunState::Running;
        match self.resolve_from_ledger(&run).await {
            Ok(Some(committed_run)) => run = committed_run,
            Ok(None) => run.fail(
                &Reason::RunnerLost.with_message("the run's runner or connection was lost, and nothing was written"),
            ),
            Err(_) => run.fail(&Reason::CommitUnknown.with_message(
                "the run was lost, and its datasource is unreachable, so it is unknown whether it committed",
            )),
        }
        if self.context.store.update_run(&run).await? != RunUpdateOutcome::AlreadyFinal && was_running {
            self.metrics.record_run_end(&run);
        }
        tracing::warn!(
            run_id = run.id,
            commit = format_commit_for_log(run.commit),
            "a lost run was looked up in its ledger"
        );
        Ok(self.load_run_record(&run.id).await?.run)
    }

    /// Returns the run as it committed, or `None` if it did not and now cannot.
    async fn resolve_from_ledger(&self, run: &Run) -> Result<Option<Run>> {
        let run_id =
            run.id.parse().map_err(|_| Reason::UntrustedDocument.with_message("a stored run's id is not a UUID"))?;
        let resolution = async {
            let plan = self.context.store.load_document::<Plan>(run.plan_hash.parse()?, &self.context.trust).await?;
            // A quality rule commits nothing, and its datasource may have no ledger.
            if plan.get_target().is_none() {
                return Ok((None, plan));
            }
            let datasource = self.datasources.get(&plan.datasource.name)?;
            let committed_run =
                StateSchema(&datasource).resolve_in_doubt_commit(run_id, &plan.deployment, &plan.datasource).await?;
            Result::<_>::Ok((committed_run, plan))
        };
        let to_timeout_error = |_| Reason::DatasourceUnavailable.with_message("the query of the ledger timed out");
        let (committed_run, plan) = timeout(LEDGER_TIMEOUT, resolution).await.map_err(to_timeout_error)??;
        self.terminate_run_sessions(run_id, &plan).await;
        Ok(committed_run)
    }

    /// A statement keeps running after its client disconnects, and a session keeps its locks while its client is frozen.
    pub(super) async fn terminate_run_sessions(&self, run_id: Uuid, plan: &Plan) {
        for datasource in plan.list_datasources() {
            if !matches!(timeout(CALL_TIMEOUT, self.terminate_lock_holders(run_id, &datasource)).await, Ok(Ok(()))) {
                tracing::warn!("a database session of the run could not be terminated");
            }
        }
    }

    async fn terminate_lock_holders(&self, run_id: Uuid, datasource_name: &Label) -> Result<()> {
        let datasource = self.datasources.get(datasource_name)?;
        let mut session = datasource.open_session().await?;
        for key in [build_read_lock_key(run_id, datasource_name), build_run_lock_key(run_id, datasource_name)] {
            datasource.connector.terminate_lock_holder(&mut session, key).await?;
        }
        session.release().await;
        Ok(())
    }
}
