//! Dispatches one rule, and watches its run until it ends.

use std::{sync::Arc, time::Duration};

use rulebound_api::{
    from_status,
    proto::{CancelRunRequest, DispatchRequest, Run, RunState, WatchRunRequest, runner_client::RunnerClient},
};
use rulebound_core::{Error, Reason, Result};
use tokio_util::sync::CancellationToken;
use tonic_types::StatusExt;

use crate::{CallResult, Transport, require_response_field};

/// After this many consecutive failures to watch a run, its outcome is reported as unknown.
const MAX_WATCH_FAILURES: usize = 15;
const WATCH_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunEvent {
    PhaseChanged,
    /// `rows_read`, `rows_written` or `rows_estimated` changed within one phase.
    RowsProgressed,
    /// `CancelRun` is about to be called.
    Cancelling,
    /// The run succeeded, failed or was cancelled, or its rule was skipped.
    Ended,
}

/// Called from any task of the runtime.
pub type RunObserver = Arc<dyn Fn(RunEvent, &Run) + Send + Sync>;

#[derive(Clone)]
pub struct RunFollower {
    pub runner: RunnerClient<Transport>,
    pub cancellation: CancellationToken,
    pub observer: RunObserver,
}

impl RunFollower {
    /// Every failure is returned as a failed run.
    pub async fn run_rule(mut self, request: DispatchRequest) -> Run {
        let run = self.dispatch_and_wait(&request).await;
        // The request may have joined a run whose runner had already died.
        let is_lost = has_failure_reason(&run, Reason::RunnerLost);
        if is_lost && !self.cancellation.is_cancelled() { self.dispatch_and_wait(&request).await } else { run }
    }

    async fn dispatch_and_wait(&mut self, request: &DispatchRequest) -> Run {
        let error = match self.runner.dispatch(request.clone()).await {
            Ok(response) => match require_response_field(response.into_inner().run, "run") {
                Ok(run) => return self.wait_for_run(run).await,
                Err(error) => to_commit_unknown(&error),
            },
            Err(status) if was_rejected(&status) => from_status(status),
            Err(status) => to_commit_unknown(&from_status(status)),
        };
        let mut run = Run { rule: request.rule.clone(), request_id: request.request_id.clone(), ..Run::default() };
        run.fail(&error);
        run
    }

    async fn wait_for_run(&mut self, mut run: Run) -> Run {
        let mut failure_count = 0;
        while run.state() == RunState::Running {
            if let Err(error) = self.watch_or_cancel(&mut run, &mut failure_count).await {
                failure_count += 1;
                if failure_count == MAX_WATCH_FAILURES || !error.reason.is_retryable() {
                    run.fail(&to_commit_unknown(&error));
                    break;
                }
                tokio::time::sleep(WATCH_RETRY_INTERVAL).await;
            }
        }
        run
    }

    /// Any message resets `failure_count`, as a proxy may repeatedly close the idle stream of a healthy run.
    async fn watch_or_cancel(&mut self, run: &mut Run, failure_count: &mut usize) -> Result<()> {
        let run_id = run.id.clone();
        if self.cancellation.is_cancelled() {
            let response = self.runner.cancel_run(CancelRunRequest { run_id }).await.into_message()?;
            *run = require_response_field(response.run, "run")?;
            return Ok(());
        }
        let mut updates = self.runner.watch_run(WatchRunRequest { run_id }).await.into_message()?;
        let mut reported_phase = None;
        while run.state() == RunState::Running {
            let update = tokio::select! {
                () = self.cancellation.cancelled() => {
                    (self.observer)(RunEvent::Cancelling, run);
                    return Ok(());
                }
                update = updates.message() => update.map_err(from_status)?,
            };
            *run = update.and_then(|update| update.run).ok_or_else(|| {
                Reason::ServiceUnavailable.with_message("the runner closed the stream before the run ended")
            })?;
            *failure_count = 0;
            if run.state() == RunState::Running {
                let is_same_phase = reported_phase.replace(run.phase.clone()).is_some_and(|phase| phase == run.phase);
                (self.observer)(if is_same_phase { RunEvent::RowsProgressed } else { RunEvent::PhaseChanged }, run);
            }
        }
        Ok(())
    }
}

pub fn has_failure_reason(run: &Run, reason: Reason) -> bool {
    run.get_error().is_some_and(|error| error.reason == reason)
}

/// Whether `status` proves that no run was started.
fn was_rejected(status: &tonic::Status) -> bool {
    status.get_details_error_info().is_some()
        || matches!(status.code(), tonic::Code::OutOfRange | tonic::Code::Unimplemented)
}

fn to_commit_unknown(error: &Error) -> Error {
    Reason::CommitUnknown.with_message(format!(
        "{error}; the run may still be in progress. Repeat its request id, or see `rulebound runs`"
    ))
}
