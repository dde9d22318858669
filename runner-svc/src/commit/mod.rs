//! Applies an [`Evaluation`] of any backend: enforces every limit, and only then writes the quarantine, the target and
//! the checkpoint. The caller adds the ledger entry, and commits the transaction.

mod checkpoint;
pub mod foreign_keys;
pub mod masks;
mod quarantine;
pub mod thresholds;
mod writes;

use foreign_keys::WriteOrder;
use masks::MaskChange;
use rulebound_core::{Reason, Result};
use rulebound_store::{Counts, Run, RunPhase};
use thresholds::DEFAULT_ROW_LIMIT;
use tokio::sync::watch;

use crate::{
    backend::{ChangeSet, Evaluation, ListedRemoval, counters::RowCounters},
    execute::{Execution, set_run_phase, target::WriteTarget},
};

#[derive(Clone, Copy, PartialEq)]
#[must_use]
pub enum Completion {
    Done,
    /// An incremental read cannot decide `max_rejected`. The caller must roll back, and evaluate the whole source.
    NeedsFullRead,
}

pub async fn apply_evaluation(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    write_order: WriteOrder,
    Evaluation { change_set, bulk_changes, counters, failed_rows, mut checkpoint }: Evaluation<'_>,
    progress: &watch::Sender<Run>,
) -> Result<Completion> {
    let (output, counts) = (target.rule.output, counters.get_totals());
    thresholds::check_rejected_rows(&counters, output)?;
    if let Some(pending) = &mut checkpoint {
        let mut share = thresholds::get_limited_share(&counters, output);
        // A row that fails in several runs is counted in each, so the sum is only an upper bound.
        share.rejected = share.total.min(share.rejected + pending.checkpoint.rejected_row_bound);
        pending.checkpoint.rejected_row_bound = share.rejected;
        if pending.changed_groups.is_some() && thresholds::exceeds_max_rejected(output, share) {
            return Ok(Completion::NeedsFullRead);
        }
    }
    let mask_change = MaskChange::detect(execution, target).await?;
    match change_set {
        ChangeSet::InsertAll { .. } => {}
        ChangeSet::Diff { may_delete, .. } => {
            let removal = bulk_changes.as_ref().and_then(|changes| changes.removal.as_ref());
            check_target_limits(execution, target, &counters, &mask_change, (may_delete, removal)).await?
        }
    }

    if let Some(writer) = &target.rule.program.quarantine {
        set_run_phase(progress, RunPhase::Quarantining);
        let groups = checkpoint.as_ref().and_then(|pending| pending.changed_groups.as_deref());
        quarantine::write_quarantine(execution, writer, &failed_rows, groups).await?;
    }
    set_run_phase(progress, RunPhase::Writing);
    let expected_write_count = change_set
        .get_expected_write_count()
        .map(|staged_count| staged_count + bulk_changes.as_ref().map_or(0, |changes| changes.new_row_count));
    let expected_delete_count = bulk_changes.as_ref().and_then(|changes| Some(changes.removal.as_ref()?.row_count));
    let written = match bulk_changes {
        Some(changes) => writes::write_bulk_changes(execution, target, change_set, changes, progress).await?,
        None => writes::write_target(execution, target, change_set, counts.rows_out, write_order).await?,
    };
    let write_count = written.inserted + written.updated;
    let is_expected = expected_write_count.is_none_or(|expected| expected == write_count)
        && expected_delete_count.is_none_or(|expected| expected == written.deleted);
    let rows_unchanged = counts.rows_out.checked_sub(write_count).filter(|_| is_expected).ok_or_else(|| {
        Reason::Conflict.with_message(format!(
            "another client changed rows of `{}` during the run; nothing was written",
            target.relation
        ))
    })?;

    mask_change.save_record(execution, target).await?;
    checkpoint::save_checkpoint(execution, target, checkpoint, change_set).await?;
    let counts = Counts {
        rows_inserted: written.inserted,
        rows_updated: written.updated,
        rows_deleted: written.deleted,
        rows_unchanged,
        rows_quarantined: counters.count_quarantined_rows(),
        ..counts
    };
    progress.send_modify(|run| (run.counts, run.rows_written) = (Some(counts), write_count));
    Ok(Completion::Done)
}

/// Enforces the limits that depend on the rows of a target that is not empty. `removal` has counts that need no query.
pub async fn check_target_limits(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    counters: &RowCounters<'_>,
    mask_change: &MaskChange,
    (may_delete, removal): (bool, Option<&ListedRemoval>),
) -> Result<()> {
    mask_change.check_stale_rows(execution, target).await?;
    let Some(count_scope) = target.program.count_scope.as_ref().filter(|_| may_delete) else { return Ok(()) };
    let scope_row_count = match removal {
        Some(removal) => removal.scope_row_count,
        None => execution.query_count(count_scope).await?,
    };
    thresholds::check_empty_result(counters, target, scope_row_count)?;
    // MASK_CHANGED has told the caller how many rows a rebuild removes.
    let ignores_max_deleted =
        execution.arguments.allow_deletes || execution.arguments.rebuild && !mask_change.columns.is_empty();
    if !ignores_max_deleted {
        thresholds::check_scope_deletion(target, counters.get_totals().rows_out, scope_row_count)?;
        let find_partitions = target.writer.build_find_shrinking_partitions(DEFAULT_ROW_LIMIT);
        let shrinking_partitions = match (removal, find_partitions.filter(|_| scope_row_count > DEFAULT_ROW_LIMIT)) {
            (Some(removal), _) => removal.shrinking_partitions.clone(),
            (None, Some(statement)) => {
                let rows = execution.query_rows(&statement).await?;
                rows.iter().map(|row| Ok((row.parse_count(0)?, row.parse_count(1)?))).collect::<Result<_>>()?
            }
            (None, None) => Vec::new(),
        };
        for (removed, total) in shrinking_partitions {
            thresholds::check_partition_deletion(target, removed, total)?;
        }
    }
    foreign_keys::require_visible_foreign_keys(execution, target.rule.target).await
}
