//! Getting, listing, watching and cancelling runs, from any replica.

use std::{sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use rulebound_core::{Reason, Result, ensure, names::Label};
use rulebound_service::auth::Caller;
use rulebound_store::{Page, Run, RunRecord, RunState};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use uuid::Uuid;

use crate::runner::Runner;

/// For a run that another replica executes.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The minimum time from one update of a watched run to the next, unless its phase changes.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

impl Runner {
    pub async fn get_run(&self, caller: &Caller, run_id: &str) -> Result<Run> {
        let record = self.load_run_record(run_id).await?;
        caller.require_datasources(&record.datasources)?;
        self.refresh_run_state(record).await
    }

    /// Returns the runs of one page that the caller may see, newest first, and the next page's token.
    pub async fn list_runs(
        &self,
        caller: &Caller,
        deployment: Option<&Label>,
        rule: Option<&Label>,
        page: &Page,
    ) -> Result<(Vec<Run>, String)> {
        ensure!(rule.is_none() || deployment.is_some(), InvalidRequest, "`rule` requires `deployment`");
        let (mut records, next_page_token) = self.context.store.list_runs(deployment, rule, page).await?;
        records.retain(|record| caller.can_access_datasources(&record.datasources));
        Ok((self.refresh_run_states(records).await?, next_page_token))
    }

    /// Yields `run`, and then the run after each change of its phase or row progress.
    pub fn watch_run(self: Arc<Self>, run: Run) -> impl Stream<Item = Result<Run>> {
        let updates =
            stream::try_unfold((self, run.clone()), async |(runner, run)| match run.state == RunState::Running {
                true => runner.wait_for_next_update(&run).await.map(|run| Some((run.clone(), (runner, run)))),
                false => Ok(None),
            });
        stream::iter([Ok(run)]).chain(updates)
    }

    /// Returns the run once it has ended.
    pub async fn cancel_run(&self, caller: &Caller, run_id: &str) -> Result<Run> {
        let run = self.get_run(caller, run_id).await?;
        match self.active_runs.find_handle(&run.id).await {
            Some(handle) => handle.cancellation.cancel(),
            None => self.context.store.request_cancel(&run.id).await?,
        }
        self.wait_until_ended(run).await
    }

    pub(super) async fn wait_until_ended(&self, run: Run) -> Result<Run> {
        match run.state == RunState::Running {
            true => self.wait_for_run(&run.id, |current| current.state != RunState::Running).await,
            false => Ok(run),
        }
    }

    async fn wait_for_next_update(&self, run: &Run) -> Result<Run> {
        if let Some(mut handle) = self.active_runs.find_handle(&run.id).await
            && let Some(current) = wait_for_throttled_update(&mut handle.progress, run).await
        {
            return Ok(current);
        }
        // Stored progress needs no throttling, as it changes only with each heartbeat.
        self.wait_for_run(&run.id, |current| has_progressed(run, current)).await
    }

    async fn wait_for_run(&self, run_id: &str, condition: impl Fn(&Run) -> bool) -> Result<Run> {
        let handle = self.active_runs.find_handle(run_id).await;
        if let Some(mut handle) = handle
            && let Ok(current) = handle.progress.wait_for(&condition).await
        {
            return Ok(current.clone());
        }
        loop {
            let current = self.refresh_run_state(self.load_run_record(run_id).await?).await?;
            if condition(&current) {
                return Ok(current);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn load_run_record(&self, run_id: &str) -> Result<RunRecord> {
        let run_id: Uuid =
            run_id.parse().map_err(|_| Reason::InvalidRequest.with_message("`run_id` must be a UUID"))?;
        let record = self.context.store.find_run(&run_id.to_string()).await?;
        record.ok_or_else(|| Reason::NotFound.with_message(format!("there is no run {run_id}")))
    }
}

/// Returns `None` if the run's task ended without an update.
async fn wait_for_throttled_update(progress: &mut watch::Receiver<Run>, previous: &Run) -> Option<Run> {
    drop(timeout(PROGRESS_INTERVAL, progress.wait_for(|current| current.phase != previous.phase)).await);
    progress.wait_for(|current| has_progressed(previous, current)).await.ok().map(|current| current.clone())
}

fn has_progressed(previous: &Run, current: &Run) -> bool {
    let get_progress = |run: &Run| (run.phase, run.rows_read, run.rows_written, run.rows_estimated);
    get_progress(previous) != get_progress(current)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use rulebound_store::RunPhase;

    use super::*;

    #[tokio::test]
    async fn row_progress_is_throttled_and_a_phase_change_is_not() {
        let (sender, mut receiver) = watch::channel(Run::default());
        let previous = Run::default();
        sender.send_modify(|run| run.rows_read = 8_192);
        let start_time = Instant::now();
        let update = wait_for_throttled_update(&mut receiver, &previous).await;
        assert_eq!(update.map(|run| run.rows_read), Some(8_192));
        assert!(start_time.elapsed() >= PROGRESS_INTERVAL);

        sender.send_modify(|run| run.phase = RunPhase::Writing);
        let update = futures_util::FutureExt::now_or_never(wait_for_throttled_update(&mut receiver, &previous));
        assert_eq!(update.flatten().map(|run| run.phase), Some(RunPhase::Writing));
    }
}
