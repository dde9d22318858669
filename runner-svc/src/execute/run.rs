//! A run: lock, evaluate and write in one transaction. The caller commits it.

use rulebound_connectors::state::{build_run_lock_key, build_write_lock_key};
use rulebound_core::{Reason, Result, ensure};
use rulebound_plan::documents::Id;
use rulebound_store::{Run, RunPhase};
use tokio::sync::watch;
use tracing::Instrument;

use super::{Execution, schemas, set_run_phase, target::WriteTarget};
use crate::{
    backend::{self, ReadMode, checks::run_checks},
    commit::{self, Completion, foreign_keys},
    verify::VerifiedRule,
};

/// Publishes the counts to `progress` as they become known, so that a failed run has them too.
pub async fn execute_plan(mut execution: Execution<'_>, progress: &watch::Sender<Run>) -> Result<()> {
    let (plan, arguments) = (execution.plan, execution.arguments);
    set_run_phase(progress, RunPhase::Locking);
    if plan.get_contract().get_incremental().is_some() {
        // Opens the source's connection concurrently. A failure is reported when the connection is used.
        let source_datasource = execution.datasources.get(&plan.get_relations().source.binding.datasource)?;
        tokio::spawn(async move { source_datasource.warm_up().await });
    }
    commit::masks::scrub_quarantines(&mut execution).await?;
    arguments.masks.stale_input_error.clone().map_or(Ok(()), Err)?;

    let read_mode =
        if arguments.full || arguments.rebuild { ReadMode::Full("it was asked to") } else { ReadMode::Default };
    let Completion::NeedsFullRead = run_transaction(&mut execution, read_mode, progress).await? else { return Ok(()) };

    let session = &mut *execution.session;
    session.run_batch("ROLLBACK").await?;
    session.run_optional_batch(session.connector.build_reset_sql(&session.temporary_tables)).await?;
    progress.send_modify(|run| run.incremental = false);
    let read_mode = ReadMode::Full("the rows rejected since the last full run may exceed `max_rejected`");
    let completion = run_transaction(&mut execution, read_mode, progress).await?;
    ensure!(completion == Completion::Done, Internal, "a full read did not decide `max_rejected`");
    Ok(())
}

async fn run_transaction(
    execution: &mut Execution<'_>,
    read_mode: ReadMode,
    progress: &watch::Sender<Run>,
) -> Result<Completion> {
    execution.begin_transaction().await?;
    acquire_run_locks(execution).await?;
    let target_schema =
        schemas::verify_local_schemas(execution).instrument(tracing::info_span!("prove schemas")).await?;
    set_run_phase(progress, RunPhase::Reading);
    match execution.plan.get_rule()? {
        VerifiedRule::Check(rule) => run_checks(execution, rule, progress).await.map(|()| Completion::Done),
        VerifiedRule::Write(rule) => {
            let target = WriteTarget::new(rule, execution.arguments);
            let write_order = foreign_keys::check_cascades(execution, &target, target_schema.as_ref()).await?;
            let evaluation = backend::evaluate_rule(execution, &target, (read_mode, write_order), progress).await?;
            commit::apply_evaluation(execution, &target, write_order, evaluation, progress).await
        }
    }
}

async fn acquire_run_locks(execution: &mut Execution<'_>) -> Result<()> {
    let target = execution.plan.get_target().map(|target| &target.relation);
    let run_lock = build_run_lock_key(execution.arguments.run_id, &execution.datasource.name);
    let locks: Vec<Id> = [run_lock].into_iter().chain(target.map(build_write_lock_key)).collect();
    let result = execution.session.acquire_advisory_locks(&locks, &execution.datasource.config).await;
    result.map_err(|error| match (error.reason, target) {
        (Reason::LockTimeout, Some(target)) => {
            error.reason.with_message(format!("another run is writing `{target}`: {error}"))
        }
        _ => error,
    })
}
