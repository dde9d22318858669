//! The backend that evaluates a rule as SQL in the target's database.

mod checks;
mod import;
mod stages;

pub use checks::measure_checks;
use rulebound_core::Result;
use rulebound_plan::documents::{Effect, StageAccounting};
use rulebound_sql::program::PushdownProgram;
use rulebound_store::Run;
pub use stages::fill_stages;
use tokio::sync::watch;

use super::{
    Evaluation, FailedRowPolicy, FailedRows, ReadMode,
    counters::RowCounters,
    staged_diff::{StagedRows, compute_change_set},
};
use crate::execute::{Execution, target::WriteTarget};

/// Fills the stages, and compares the result with the target.
pub async fn evaluate_rule<'a>(
    execution: &mut Execution<'_>,
    (target, program): (&WriteTarget<'a>, &PushdownProgram),
    read_mode: ReadMode,
    progress: &watch::Sender<Run>,
) -> Result<Evaluation<'a>> {
    let (mut counters, options) = (RowCounters::new(target.rule.pipeline), (read_mode, FailedRowPolicy::Abort));
    let checkpoint = fill_stages(execution, (target, program), options, &mut counters, progress).await?;
    // Deduplicating by the key sorts by it.
    let deduplicates_by_key = |accounting: &StageAccounting| {
        accounting.unique.is_empty() && accounting.outcomes.iter().any(|outcome| outcome.effect == Effect::Deduplicate)
    };
    let last_accounting = target.rule.pipeline.stages.last().and_then(|stage| stage.accounting.as_ref());
    let staged_rows = StagedRows {
        row_count: counters.get_totals().rows_out,
        are_changes: checkpoint.as_ref().is_some_and(|pending| pending.changed_groups.is_some()),
        is_in_key_order: last_accounting.is_some_and(deduplicates_by_key),
    };
    let change_set = compute_change_set(execution, target, staged_rows).await?;
    let failed_rows = FailedRows::from_counters(&counters, checkpoint.as_ref());
    Ok(Evaluation { change_set, bulk_changes: None, counters, failed_rows, checkpoint })
}
