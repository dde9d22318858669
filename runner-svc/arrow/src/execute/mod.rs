//! Runs the branches of a physical plan.

mod frame;
mod segment;
mod source_row;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use frame::Frame;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use rulebound_core::{Result, names::Name, types::DataType};
use rulebound_plan::{NodeIndex, StageIndex};
use segment::{SegmentCounts, run_segment};

use crate::{
    batches::{BatchStream, ScanStream, build_batch, list_columns},
    errors::build_internal_error,
    operators::{
        aggregate::aggregate_groups,
        keys::{mark_first_rows, spool_sorted_rows},
        lookup::JoinTable,
        sort::{SortKey, sort_rows},
    },
    physical::{Branch, Operator, RulePlan, Segment, Slot, StagePlan},
    resources::{RunContext, Spool},
};

/// What became of the rows of one stage.
pub struct StageReport {
    pub index: StageIndex,
    /// By outcome code, from 0 for the rows that stayed.
    pub row_counts: Vec<u64>,
    /// Likewise for the rows outside the window of `partition_replace`, if the stage can reject a row.
    pub outside_window_counts: Vec<u64>,
    /// One for each step that can warn, and then one for the rows with any warning.
    pub warning_counts: Vec<u64>,
    /// The outcome code, `source_row` and group number of each retained row.
    pub retained_rows: Spool,
    /// The doubles in `source_row`.
    pub double_columns: Vec<Name>,
    /// The keys of the stage's output that have more than one row.
    pub repeated_key_count: u64,
}

pub struct BranchOutput<T> {
    pub stages: Vec<StageReport>,
    pub output: T,
}

/// The tables of the lookups that have been evaluated.
#[derive(Clone, Default)]
pub struct LookupTables(BTreeMap<NodeIndex, Arc<JoinTable>>);

/// Evaluates the first lookup that is not in `tables`, and returns `tables` with it.
pub async fn evaluate_lookup(
    context: RunContext,
    plan: Arc<RulePlan>,
    mut tables: LookupTables,
    input: ScanStream,
) -> Result<BranchOutput<LookupTables>> {
    let lookup_index = Some(tables.0.len());
    let run =
        BranchRun { context: &context, plan: &plan, lookup_index, tables: &tables, active_row_count: Arc::default() };
    let (node, branch) = plan.lookups.get(tables.0.len()).ok_or_else(|| build_internal_error("no lookup is left"))?;
    let rows = run.run_stages(input).await?;
    let table = JoinTable::build(&context, rows.batches, &branch.output_types, branch.key_columns.len()).await?;
    let stages = collect_reports(rows.reports, table.repeated_key_count)?;
    tables.0.insert(*node, Arc::new(table));
    Ok(BranchOutput { stages, output: tables })
}

/// Returns the result, in key order. `active_row_count` counts the rows that pass the steps before the first that
/// combines rows.
pub async fn evaluate_source(
    context: RunContext,
    plan: Arc<RulePlan>,
    tables: LookupTables,
    input: ScanStream,
    active_row_count: Arc<AtomicU64>,
) -> Result<BranchOutput<Spool>> {
    let run = BranchRun { context: &context, plan: &plan, lookup_index: None, tables: &tables, active_row_count };
    let (rows, Branch { outputs, key_columns, .. }) = (run.run_stages(input).await?, &plan.source);
    let key_slots: Vec<Slot> = key_columns.iter().filter_map(|index| outputs.get(*index).copied()).collect();
    let (output, repeated_key_count) = if key_columns.is_empty() {
        (Spool::from_batches(&context, rows.batches).await?, 0)
    } else if rows.sorted_by.starts_with(&key_slots) {
        spool_sorted_rows(&context, rows.batches, key_columns).await?
    } else {
        let sorted = sort_rows(&context, rows.batches, &SortKey::from_columns(key_columns)).await?;
        spool_sorted_rows(&context, sorted, key_columns).await?
    };
    Ok(BranchOutput { stages: collect_reports(rows.reports, repeated_key_count)?, output })
}

/// It is taken when the branch ends.
type SharedReport = Arc<Mutex<Option<StageReport>>>;

/// The branch's rows must have been consumed.
fn collect_reports(shared: Vec<SharedReport>, repeated_key_count: u64) -> Result<Vec<StageReport>> {
    let take_report = |report: SharedReport| {
        report.lock().map_err(build_internal_error)?.take().ok_or_else(|| build_internal_error("a stage has no report"))
    };
    let mut reports: Vec<StageReport> = shared.into_iter().map(take_report).collect::<Result<_>>()?;
    reports.last_mut().into_iter().for_each(|report| report.repeated_key_count = repeated_key_count);
    Ok(reports)
}

impl StageReport {
    fn new(context: &RunContext, stage: &StagePlan) -> Self {
        let StagePlan { index, outcome_count, warning_count, .. } = *stage;
        let doubles = stage.source_row.entries.iter().filter(|entry| entry.ty == DataType::Double);
        Self {
            index,
            double_columns: doubles.map(|entry| entry.name.clone()).collect(),
            row_counts: vec![0; outcome_count + 1],
            outside_window_counts: vec![0; outcome_count + 1],
            warning_counts: vec![0; warning_count + 1],
            retained_rows: Spool::new(context),
            repeated_key_count: 0,
        }
    }

    fn add_counts(&mut self, counts: SegmentCounts) -> Result<()> {
        let lists = [
            (&mut self.row_counts, counts.exits),
            (&mut self.outside_window_counts, counts.outside_window),
            (&mut self.warning_counts, counts.warnings),
        ];
        for (totals, added) in lists {
            for (index, row_count) in added {
                *totals.get_mut(index).ok_or_else(|| build_internal_error("a count has no outcome"))? +=
                    row_count as u64;
            }
        }
        counts.retained_rows.into_iter().try_for_each(|batch| self.retained_rows.append_batch(batch))
    }
}

struct BranchRun<'a> {
    context: &'a RunContext,
    plan: &'a Arc<RulePlan>,
    /// None for the source.
    lookup_index: Option<usize>,
    tables: &'a LookupTables,
    active_row_count: Arc<AtomicU64>,
}

struct BranchRows {
    /// With the branch's outputs.
    batches: BatchStream,
    sorted_by: Vec<Slot>,
    reports: Vec<SharedReport>,
}

fn find_branch(plan: &RulePlan, lookup_index: Option<usize>) -> Result<&Branch> {
    let branch = lookup_index.map_or(Some(&plan.source), |index| plan.lookups.get(index).map(|(_, branch)| branch));
    branch.ok_or_else(|| build_internal_error("a lookup has no branch"))
}

fn find_columns(segment: &Segment, slots: impl IntoIterator<Item = Slot>) -> Result<Vec<usize>> {
    let find_column = |slot| segment.outputs.binary_search_by_key(&slot, |(output, _)| *output);
    slots
        .into_iter()
        .map(|slot| find_column(slot).map_err(|_| build_internal_error("a segment lacks an output")))
        .collect()
}

impl BranchRun<'_> {
    async fn run_stages(&self, input: ScanStream) -> Result<BranchRows> {
        let branch = find_branch(self.plan, self.lookup_index)?;
        let scanned_slots = branch.scanned_slots.clone();
        let mut frames = input.map_ok(move |batch| Frame::from_scan(batch, &scanned_slots)).boxed();
        let (mut sorted_by, mut reports) = (Vec::new(), Vec::new());
        let mut segments = branch
            .stages
            .iter()
            .enumerate()
            .flat_map(|(stage_index, stage)| {
                stage.segments.iter().enumerate().map(move |(index, segment)| ((stage_index, index), stage, segment))
            })
            .collect::<Vec<_>>()
            .into_iter()
            .peekable();
        while let Some((indexes, stage, segment)) = segments.next() {
            if indexes.1 == 0 {
                reports.push(Arc::new(Mutex::new(Some(StageReport::new(self.context, stage)))));
            }
            let report = reports.last().ok_or_else(|| build_internal_error("a stage has no report"))?;
            let batches = self.map_segment(frames, indexes, report.clone());
            let (Some(operator), Some((_, _, next_segment))) = (&segment.next_operator, segments.peek()) else {
                let columns = find_columns(segment, branch.outputs.iter().copied())?;
                let batches = batches.map(move |batch| {
                    batch.and_then(|batch| build_batch(list_columns(&batch, &columns)?, batch.num_rows()))
                });
                return Ok(BranchRows { batches: batches.boxed(), sorted_by, reports });
            };
            let inputs = next_segment.inputs.clone();
            let batches = self.apply_operator(operator, segment, batches, &mut sorted_by).await?;
            frames = batches.map_ok(move |batch| Frame::from_batch(&batch, &inputs)).boxed();
        }
        Err(build_internal_error("a branch has no segment"))
    }

    fn map_segment(
        &self,
        frames: BoxStream<'static, Result<Frame>>,
        indexes: (usize, usize),
        report: SharedReport,
    ) -> BatchStream {
        let (plan, lookup_index) = (self.plan.clone(), self.lookup_index);
        let active_row_count = (indexes == (0, 0)).then(|| self.active_row_count.clone());
        self.context.map_in_parallel(frames, move |frame| {
            let stage = find_branch(&plan, lookup_index)?.stages.get(indexes.0);
            let segment = stage.and_then(|stage| Some((stage, stage.segments.get(indexes.1)?)));
            let (stage, segment) = segment.ok_or_else(|| build_internal_error("a segment is missing"))?;
            let (batch, counts) = run_segment(stage, segment, frame)?;
            if let Some(row_count) = &active_row_count {
                row_count.fetch_add(batch.num_rows() as u64, Ordering::Relaxed);
            }
            let mut report = report.lock().map_err(build_internal_error)?;
            report.as_mut().ok_or_else(|| build_internal_error("a stage has ended"))?.add_counts(counts).map(|()| batch)
        })
    }

    async fn apply_operator(
        &self,
        operator: &Operator,
        segment: &Segment,
        batches: BatchStream,
        sorted_by: &mut Vec<Slot>,
    ) -> Result<BatchStream> {
        match operator {
            Operator::MarkFirstRows { partition, order } => {
                let partition_columns = find_columns(segment, partition.iter().copied())?;
                let order_columns = find_columns(segment, order.iter().map(|(slot, _)| *slot))?;
                let order = order_columns
                    .into_iter()
                    .zip(order)
                    .map(|(column, (_, options))| SortKey { column, options: *options });
                let keys: Vec<SortKey> = SortKey::from_columns(&partition_columns).into_iter().chain(order).collect();
                sorted_by.clone_from(partition);
                Ok(mark_first_rows(sort_rows(self.context, batches, &keys).await?, &partition_columns))
            }
            Operator::Lookup { table, keys } => {
                let table =
                    self.tables.0.get(table).ok_or_else(|| build_internal_error("a lookup precedes its table"))?;
                if !table.preserves_order() {
                    sorted_by.clone_from(keys);
                }
                table.join_rows(self.context, batches, &find_columns(segment, keys.iter().copied())?).await
            }
            Operator::Aggregate { keys, reductions } => {
                let columns = find_columns(segment, reductions.iter().map(|(_, slot)| *slot))?;
                let reductions: Vec<_> = reductions.iter().map(|(reduction, _)| *reduction).zip(columns).collect();
                sorted_by.clear();
                aggregate_groups(self.context, batches, &find_columns(segment, keys.iter().copied())?, &reductions)
                    .await
            }
        }
    }
}
