//! Compares a result with the target: in the runner if that is cheaper, and otherwise in the database.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use futures_util::{StreamExt, TryStreamExt, stream};
use rulebound_arrow::{
    BatchStream, DiffOptions, DiffScope, Difference, SortedTarget, Spool, Task, build_batch, compare_with_target,
    sort_target,
};
use rulebound_core::{Reason, Result, names::Name};
use rulebound_plan::documents::{Partition, Strategy};

use super::{
    plans::build_kernel_arguments,
    scans::{BatchSink, wait_for_task},
};
use crate::{
    backend::{
        BulkChanges, ChangeSet, ListedRemoval,
        staged_diff::{StagedRows, compute_change_set, find_changed_rows},
    },
    commit::{foreign_keys::WriteOrder, masks::MaskChange},
    execute::{Execution, sentinels::KEYS_PER_RUN, target::WriteTarget},
};

/// Up to this many rows, staging the result costs less than the queries that could avoid it.
const MAX_ALWAYS_STAGED_ROWS: u64 = 1_000;
/// Reading this many target rows costs about as much as staging one row and looking up its key.
const TARGET_ROWS_PER_RESULT_ROW: u64 = 6;
/// The same, for a result whose size is still an upper bound.
const TARGET_ROWS_PER_EXPECTED_ROW: u64 = 2;
/// The checkpoint of an incremental rule takes its sentinels from the result stage.
const SAMPLE_ROWS: usize = KEYS_PER_RUN as usize;

#[derive(Clone, Copy)]
enum TargetAccess {
    /// The commit needs the whole result in the database, or the target has no key.
    StagedOnly,
    Empty,
    Readable {
        estimated_row_count: u64,
    },
}

struct TargetRead {
    options: Arc<DiffOptions>,
    task: Task<SortedTarget>,
    /// The estimate may be far too low. A read that returns this many rows is incomplete.
    limit: u64,
}

pub struct TargetComparison<'a> {
    target: &'a WriteTarget<'a>,
    /// None until the target has been inspected.
    access: Option<TargetAccess>,
    read: Option<TargetRead>,
}

impl<'a> TargetComparison<'a> {
    pub fn new(target: &'a WriteTarget<'a>, write_order: WriteOrder) -> Self {
        // Writes that are tried in two orders must be repeatable.
        let access = (write_order == WriteOrder::DeletesFirstOrInsertsFirst).then_some(TargetAccess::StagedOnly);
        Self { target, access, read: None }
    }

    async fn inspect_target(&mut self, execution: &mut Execution<'_>, row_count: u64) -> Result<TargetAccess> {
        let (connector, target) = (execution.datasource.connector, self.target);
        let access = match self.access {
            Some(access) => access,
            None if row_count <= MAX_ALWAYS_STAGED_ROWS => return Ok(TargetAccess::StagedOnly),
            None if connector.may_alter_rows(execution.session, target.relation, row_count).await? => {
                TargetAccess::StagedOnly
            }
            None if execution.query_count(&target.program.probe_target).await? == 0 => TargetAccess::Empty,
            None if target.rule.output.dataset.key.is_empty()
                || !MaskChange::detect(execution, target).await?.columns.is_empty() =>
            {
                TargetAccess::StagedOnly
            }
            None => TargetAccess::Readable {
                estimated_row_count: connector.estimate_row_count(execution.session, target.relation).await?,
            },
        };
        Ok(*self.access.insert(access))
    }

    /// Reads the target if it has at most `rows_per_row` rows for each of the result's `row_count`.
    async fn read_target(&mut self, execution: &mut Execution<'_>, row_count: u64, rows_per_row: u64) -> Result<()> {
        let TargetAccess::Readable { estimated_row_count } = self.inspect_target(execution, row_count).await? else {
            return Ok(());
        };
        if self.read.is_some() || estimated_row_count > row_count.saturating_mul(rows_per_row) {
            return Ok(());
        }
        let (options, context) = (Arc::new(build_diff_options(execution, self.target)?), execution.context.clone());
        let all_columns = Vec::from_iter(0..self.target.rule.output.dataset.columns.len());
        let limit = row_count.saturating_mul(2 * TARGET_ROWS_PER_RESULT_ROW);
        let scan = self
            .target
            .writer
            .build_scan(if options.updates_rows { &all_columns } else { &options.key_columns }, limit);
        let mut sink = BatchSink::start(&context, |batches| sort_target(context.clone(), options.clone(), batches))?;
        let result = sink.append_scan_with_settings(execution.session, (&scan, &[]), |_| Ok(())).await;
        result.map_err(|error| execution.add_privilege_context(&scan.statement, error))?;
        self.read = Some(TargetRead { options, task: sink.end_input(), limit });
        Ok(())
    }

    pub async fn read_target_early(
        &mut self,
        execution: &mut Execution<'_>,
        max_result_rows: Option<u64>,
    ) -> Result<()> {
        self.read_target(execution, max_result_rows.unwrap_or(0), TARGET_ROWS_PER_EXPECTED_ROW).await
    }

    /// `result` is in key order.
    pub async fn compare_result(
        mut self,
        execution: &mut Execution<'_>,
        result: Arc<Spool>,
        is_partial_read: bool,
    ) -> Result<(ChangeSet, Option<BulkChanges>)> {
        let (target, row_count, context) = (self.target, result.get_row_count(), execution.context.clone());
        self.read_target(execution, row_count, TARGET_ROWS_PER_RESULT_ROW).await?;
        if let Some(TargetAccess::Empty) = self.access {
            return split_insert(execution, target, result).await;
        }
        if let Some(TargetRead { options, task, limit }) = self.read {
            let sorted_target = wait_for_task(execution.session, task).await?;
            if sorted_target.row_count < limit {
                let comparison =
                    context.spawn_task(compare_with_target(context.clone(), options, result.clone(), sorted_target))?;
                if let Some(difference) = wait_for_task(execution.session, comparison).await? {
                    return stage_difference(execution, target, difference).await;
                }
            }
        }
        fill_result_stage(execution, target, result.export_batches()?).await?;
        let staged_rows = StagedRows { row_count, are_changes: is_partial_read, is_in_key_order: true };
        Ok((compute_change_set(execution, target, staged_rows).await?, None))
    }
}

fn build_diff_options(execution: &Execution<'_>, target: &WriteTarget<'_>) -> Result<DiffOptions> {
    let (output, strategy, key_columns) =
        (target.rule.output, target.writer.get_strategy(), target.writer.list_key_columns());
    let find_column = |name: &Name| {
        let column = output.dataset.columns.iter().enumerate().find(|(_, field)| field.name == *name);
        column.ok_or_else(|| Reason::AttestationMismatch.with_message(format!("the target has no column `{name}`")))
    };
    let scope = match (strategy, &output.partition) {
        (Strategy::Upsert | Strategy::DeduplicationKey, _) => None,
        (Strategy::Replace, _) | (Strategy::PartitionReplace, None) => Some(DiffScope::WholeTable),
        (Strategy::PartitionReplace, Some(Partition::InBatch(names))) => {
            Some(DiffScope::Partitions(names.iter().map(|name| Ok(find_column(name)?.0)).collect::<Result<_>>()?))
        }
        (Strategy::PartitionReplace, Some(Partition::Window { column, from, to })) => {
            let (index, field) = find_column(column)?;
            Some(DiffScope::from_window(index, field.ty, [from, to], &build_kernel_arguments(execution))?)
        }
    };
    Ok(DiffOptions {
        updates_rows: strategy != Strategy::DeduplicationKey,
        scope,
        listed_columns: [key_columns.clone(), target.writer.list_scope_columns()].concat(),
        key_columns,
        sample_count: SAMPLE_ROWS,
    })
}

pub async fn fill_result_stage(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    rows: BatchStream,
) -> Result<()> {
    let append_outcome = |batch: RecordBatch| {
        let outcomes: ArrayRef = Arc::new(Int64Array::from_value(0, batch.num_rows()));
        build_batch(batch.columns().iter().cloned().chain([outcomes]).collect(), batch.num_rows())
    };
    let rows = rows.map(move |batch| batch.and_then(append_outcome)).boxed();
    execution.fill_temporary_table(&target.writer.build_result_table(), rows).await
}

/// For an empty target, stages only the first rows.
async fn split_insert(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    result: Arc<Spool>,
) -> Result<(ChangeSet, Option<BulkChanges>)> {
    let mut new_rows = result.export_batches()?;
    let sample = new_rows.try_next().await?.map(|batch| (batch.slice(0, SAMPLE_ROWS.min(batch.num_rows())), batch));
    let sample_count = sample.as_ref().map_or(0, |(sample, _)| sample.num_rows());
    let (sample, first_batch) = sample.unzip();
    fill_result_stage(execution, target, stream::iter(sample.map(Ok)).boxed()).await?;
    let remainder = first_batch.map(|batch| Ok(batch.slice(sample_count, batch.num_rows() - sample_count)));
    let bulk_changes = BulkChanges {
        new_rows: stream::iter(remainder).chain(new_rows).boxed(),
        new_row_count: result.get_row_count() - sample_count as u64,
        removal: None,
    };
    Ok((ChangeSet::InsertAll { row_count: sample_count as u64 }, Some(bulk_changes)))
}

/// The database compares the candidates again, with the rows as they are now.
async fn stage_difference(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    difference: Difference,
) -> Result<(ChangeSet, Option<BulkChanges>)> {
    let Difference { candidates, new_rows, removed_rows, scope_row_count, shrinking_partitions } = difference;
    fill_result_stage(execution, target, candidates.export_batches()?).await?;
    let staged_rows = StagedRows { row_count: candidates.get_row_count(), are_changes: true, is_in_key_order: true };
    let changed_row_count = find_changed_rows(execution, target, staged_rows).await?;
    let mut removal = None;
    if let row_count @ 1.. = removed_rows.get_row_count() {
        let listed = target.writer.build_listed_delete();
        execution.fill_temporary_table(&listed.table, removed_rows.export_batches()?).await?;
        removal = Some(ListedRemoval { delete: listed.delete, row_count, scope_row_count, shrinking_partitions });
    }
    let change_set = ChangeSet::Diff { changed_row_count, may_delete: removal.is_some() };
    Ok((
        change_set,
        Some(BulkChanges { new_rows: new_rows.export_batches()?, new_row_count: new_rows.get_row_count(), removal }),
    ))
}
