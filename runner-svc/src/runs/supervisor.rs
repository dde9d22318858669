//! The task of one run: executes it under cancellation and a time limit, commits it, and records the outcome.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rulebound_connectors::{
    Session,
    state::{RequestIdentity, StateSchema},
};
use rulebound_core::{Reason, Result, ensure};
use rulebound_plan::documents::Document;
use rulebound_service::telemetry::{record_trace_id, set_span_error};
use rulebound_store::{CommitState, Run, RunPhase, RunRecord, RunState, RunUpdateOutcome};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use uuid::Uuid;

use super::{CALL_TIMEOUT, HEARTBEAT_INTERVAL, RunHandle, format_commit_for_log, recovery::LEDGER_TIMEOUT};
use crate::{
    admission::Admission,
    execute::{Execution, arguments::RunArguments, execute_plan, set_run_phase},
    runner::Runner,
    verify::VerifiedPlan,
};

/// For the reply to COMMIT. After it, the ledger decides the outcome.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

/// A run that has passed every check that precedes its start.
pub struct PreparedRun {
    pub admission: Admission,
    pub session: Session,
    pub arguments: RunArguments,
    pub identity: RequestIdentity,
    pub time_limit: Duration,
}

impl Runner {
    /// Returns `None` if another run claimed the request id first.
    pub(super) async fn spawn_run(self: &Arc<Self>, record: RunRecord, prepared: PreparedRun) -> Result<Option<Run>> {
        ensure!(!self.active_runs.tasks.is_closed(), ServiceUnavailable, "this runner is shutting down");
        let Run { id, deployment, rule, .. } = &record.run;
        let span = record_trace_id(tracing::info_span!(
            "run",
            run_id = id,
            deployment,
            rule,
            trace_id = tracing::field::Empty
        ));
        let (runner, (start_sender, start_receiver)) = (self.clone(), oneshot::channel());
        // The task inserts the record, so that a caller's disconnection cannot leave a stored run with no task.
        let task = async move {
            let (progress, cancellation) = (watch::Sender::new(record.run.clone()), CancellationToken::new());
            let handle = RunHandle { progress: progress.subscribe(), cancellation: cancellation.clone() };
            runner.active_runs.handles.lock().await.insert(record.run.id.clone(), handle);
            let insertion = runner.context.store.insert_run(&record).await;
            let _ = start_sender.send(insertion.clone().map(|is_inserted| is_inserted.then(|| record.run.clone())));
            match insertion {
                Ok(true) => runner.supervise_run(prepared, &progress, &cancellation).await,
                Ok(false) | Err(_) => prepared.session.release().await,
            }
            runner.active_runs.handles.lock().await.remove(&record.run.id);
        };
        self.active_runs.tasks.spawn(task.instrument(span));
        start_receiver
            .await
            .map_err(|_| Reason::Internal.with_message("the run's task ended before it stored the run"))?
    }

    async fn supervise_run(
        &self,
        prepared: PreparedRun,
        progress: &watch::Sender<Run>,
        cancellation: &CancellationToken,
    ) {
        let (plan, start_time) = (prepared.admission.plan.clone(), Instant::now());
        self.emit_lineage(&progress.borrow(), &plan);
        let completion = CancellationToken::new();
        let execution = async {
            let result = self.execute_and_commit(prepared, progress, cancellation).await;
            completion.cancel();
            result
        };
        let (result, ()) = tokio::join!(execution, self.send_heartbeats(progress, cancellation, &completion));
        let run = match result {
            Ok(run) => run,
            Err(error) => {
                let mut run = progress.borrow().clone();
                run.fail(&error);
                self.audit_if_refusal(&run.caller, &plan.deployment, &plan.list_datasources(), &error).await;
                run
            }
        };
        // Stored before watchers are notified, so that a retry finds it ended. If this fails, recovery reads the ledger.
        if !matches!(timeout(CALL_TIMEOUT, self.context.store.update_run(&run)).await, Ok(Ok(_))) {
            tracing::error!("the run's result could not be stored");
        }
        let (reason, counts) = (run.error.as_ref().map(|error| &*error.reason), run.counts.unwrap_or_default());
        tracing::info!(
            commit = format_commit_for_log(run.commit),
            reason,
            counts.rows_in,
            counts.rows_out,
            "run ended"
        );
        reason.into_iter().for_each(set_span_error);
        self.metrics.record_run_end(&run);
        self.metrics.record_run_duration(&plan.datasource.name, start_time.elapsed());
        self.emit_lineage(&run, &plan);
        progress.send_replace(run);
    }

    fn emit_lineage(&self, run: &Run, plan: &VerifiedPlan) {
        if let Some(lineage) = &self.lineage {
            lineage.emit(run, plan, &self.datasources);
        }
    }

    /// Stores the run's progress until `completion`, and relays a cancellation that another replica received.
    async fn send_heartbeats(
        &self,
        progress: &watch::Sender<Run>,
        cancellation: &CancellationToken,
        completion: &CancellationToken,
    ) {
        while timeout(HEARTBEAT_INTERVAL, completion.cancelled()).await.is_err() {
            let run = progress.borrow().clone();
            let update = timeout(CALL_TIMEOUT, self.context.store.update_run(&run)).await;
            if matches!(update, Ok(Ok(RunUpdateOutcome::CancelRequested))) {
                cancellation.cancel();
            }
        }
    }

    async fn execute_and_commit(
        &self,
        prepared: PreparedRun,
        progress: &watch::Sender<Run>,
        cancellation: &CancellationToken,
    ) -> Result<Run> {
        let PreparedRun { admission, mut session, arguments, identity, time_limit } = prepared;
        let Admission { plan, datasource, .. } = &admission;
        let has_target = plan.get_target().is_some();
        let execution = async {
            execute_plan(Execution::new(self, datasource, &mut session, plan, &arguments), progress).await?;
            let mut run = progress.borrow().clone();
            run.end(RunState::Succeeded, if has_target { CommitState::Committed } else { CommitState::NotCommitted });
            if has_target {
                StateSchema(datasource)
                    .insert_ledger_entry(&mut session, arguments.run_id, &plan.deployment, identity, &run)
                    .await?;
            }
            Ok(run)
        };
        let result: Result<Run> = tokio::select! {
            result = execution => result,
            () = cancellation.cancelled() => Err(Reason::Cancelled.with_message("the run was cancelled")),
            () = self.active_runs.shutdown.cancelled() => {
                Err(Reason::Interrupted.with_message("the runner shut down before the run ended"))
            }
            () = sleep(time_limit) => {
                Err(Reason::TimeLimit.with_message(format!("the run exceeded its time limit of {time_limit:.1?}")))
            }
        };
        match result {
            Err(error) if may_leave_statement_running(error.reason) => {
                self.terminate_run_sessions(arguments.run_id, plan).await;
                Err(error)
            }
            Ok(run) if has_target => {
                set_run_phase(progress, RunPhase::Committing);
                commit_run(&admission, session, arguments.run_id, run).await
            }
            result => {
                session.release().await;
                result
            }
        }
    }
}

fn may_leave_statement_running(reason: Reason) -> bool {
    reason.is_cancellation() || matches!(reason, Reason::TimeLimit | Reason::DatasourceUnavailable)
}

/// Cannot be cancelled. If COMMIT fails or times out, the ledger decides whether it took effect.
async fn commit_run(
    Admission { plan, datasource, .. }: &Admission,
    mut session: Session,
    run_id: Uuid,
    run: Run,
) -> Result<Run> {
    let commit = session.commit().instrument(tracing::info_span!("commit", otel.kind = "client"));
    let error = match timeout(COMMIT_TIMEOUT, commit).await {
        Ok(Ok(())) => {
            session.release().await;
            return Ok(run);
        }
        Ok(Err(error)) => error,
        Err(_) => Reason::DatasourceUnavailable.with_message(format!("COMMIT timed out after {COMMIT_TIMEOUT:?}")),
    };
    drop(session);
    let state = StateSchema(datasource);
    match timeout(LEDGER_TIMEOUT, state.resolve_in_doubt_commit(run_id, &plan.deployment, &plan.datasource)).await {
        Ok(Ok(committed_run)) => committed_run.ok_or(error),
        Ok(Err(_)) | Err(_) => Err(Reason::CommitUnknown.with_message(format!(
            "{error}; the run may have committed. Repeat the request id, or get the run, to find out"
        ))),
    }
}
