//! The backend that reads a rule's inputs in bulk, and evaluates it in the runner.

mod checks;
mod incremental;
mod plans;
mod scans;
mod stages;
mod target;

use std::sync::Arc;

pub use checks::measure_checks;
pub use plans::{build_measure_plan, build_rule_plan};
use rulebound_core::Result;
use rulebound_sql::program::ArrowProgram;
use rulebound_store::Run;
use stages::StageEvaluator;
use target::TargetComparison;
use tokio::sync::watch;

use super::{Evaluation, FailedRowPolicy, FailedRows, ReadMode, counters::RowCounters};
use crate::{
    commit::foreign_keys::WriteOrder,
    execute::{Execution, target::WriteTarget},
};

pub async fn evaluate_rule<'a>(
    execution: &mut Execution<'_>,
    (target, program): (&WriteTarget<'a>, &ArrowProgram),
    (read_mode, write_order): (ReadMode, WriteOrder),
    progress: &watch::Sender<Run>,
) -> Result<Evaluation<'a>> {
    let mut counters = RowCounters::new(target.rule.pipeline);
    let evaluator = StageEvaluator::new(execution, (target, program), FailedRowPolicy::Abort, progress).await?;
    let mut source = evaluator.read_inputs(execution, read_mode, &mut counters).await?;
    let mut comparison = TargetComparison::new(target, write_order);
    // The session reads the target while the evaluation goes on.
    comparison.read_target_early(execution, source.max_result_rows).await?;
    let read = source.incremental_read.take();
    let result = Arc::new(evaluator.finish_source(execution, source, &mut counters).await?);
    if let Some(row_count) = read.as_ref().and_then(|read| read.source_row_count) {
        counters.set_source_row_count(row_count)?;
    }
    let checkpoint = read.map(|read| read.pending);
    let is_partial_read = checkpoint.as_ref().is_some_and(|pending| pending.changed_groups.is_some());
    let (change_set, bulk_changes) = comparison.compare_result(execution, result, is_partial_read).await?;
    let failed_rows = FailedRows::from_counters(&counters, checkpoint.as_ref());
    Ok(Evaluation { change_set, bulk_changes, counters, failed_rows, checkpoint })
}

pub async fn fill_stages(
    execution: &mut Execution<'_>,
    (target, program): (&WriteTarget<'_>, &ArrowProgram),
    failed_row_policy: FailedRowPolicy,
    counters: &mut RowCounters<'_>,
    progress: &watch::Sender<Run>,
) -> Result<()> {
    let evaluator = StageEvaluator::new(execution, (target, program), failed_row_policy, progress).await?;
    let source = evaluator.read_inputs(execution, ReadMode::Default, counters).await?;
    let result = evaluator.finish_source(execution, source, counters).await?;
    target::fill_result_stage(execution, target, result.export_batches()?).await
}
