//! Evaluates the lookups and then the source of a rule, counts each stage, and loads its failed rows.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use rulebound_arrow::{
    BranchOutput, LookupTables, RulePlan, Spool, StageReport, Task, evaluate_lookup, evaluate_source,
};
use rulebound_core::{Reason, Result};
use rulebound_plan::{InputIndex, StageIndex, documents::Id};
use rulebound_sql::program::ArrowProgram;
use rulebound_store::Run;
use tokio::sync::watch;

use super::{
    build_rule_plan,
    incremental::{GroupedSource, RowHasher, append_null_group},
    scans::{BatchSink, find_input, wait_for_task},
};
use crate::{
    backend::{
        FailedRowPolicy, ReadMode,
        counters::{OutcomeCount, RowCounters},
        incremental::{self, GROUPS_FEED_A_MASK, SourceRead},
    },
    execute::{Execution, target::WriteTarget},
};

pub struct StageEvaluator<'a> {
    target: &'a WriteTarget<'a>,
    program: &'a ArrowProgram,
    plan: Arc<RulePlan>,
    failed_row_policy: FailedRowPolicy,
    /// The stages whose table the quarantine's statements read even if it is empty.
    required_tables: Vec<StageIndex>,
    progress: &'a watch::Sender<Run>,
}

/// The source has been read, and is being evaluated.
pub struct PendingSource {
    task: Task<BranchOutput<Spool>>,
    pub incremental_read: Option<SourceRead>,
    /// About as many as the result has, or more. None if an aggregate makes that a poor estimate.
    pub max_result_rows: Option<u64>,
}

pub type SourceEvaluation = BatchSink<BranchOutput<Spool>>;

impl<'a> StageEvaluator<'a> {
    pub async fn new(
        execution: &mut Execution<'_>,
        (target, program): (&'a WriteTarget<'a>, &'a ArrowProgram),
        failed_row_policy: FailedRowPolicy,
        progress: &'a watch::Sender<Run>,
    ) -> Result<Self> {
        let quarantine = target.rule.program.quarantine.as_ref().filter(|_| !execution.plan.is_trial());
        let mut parameter_filters = quarantine.map(|writer| writer.list_parameter_filters()).unwrap_or_default();
        let required_tables = parameter_filters.iter().map(|(stage, _)| *stage).collect();
        // The rows that a parameter filters out are needed only to keep quarantined ones from being resolved.
        if let Some(writer) = quarantine.filter(|_| !parameter_filters.is_empty())
            && execution.query_count(&writer.build_probe()).await? == 0
        {
            parameter_filters.clear();
        }
        let plan = build_rule_plan(execution, (target.rule, program), parameter_filters)?;
        Ok(Self { target, program, plan, failed_row_policy, required_tables, progress })
    }

    pub async fn read_inputs(
        &self,
        execution: &mut Execution<'_>,
        read_mode: ReadMode,
        counters: &mut RowCounters<'_>,
    ) -> Result<PendingSource> {
        let view_settings = execution.get_view_settings();
        execution.session.run_optional_batch(view_settings.map(|[apply, _]| apply)).await?;
        let (tables, lookups_hash) = self.evaluate_lookups(execution, counters).await?;
        let (context, active_row_count) = (execution.context.clone(), Arc::new(AtomicU64::new(0)));
        let start_evaluation = || {
            active_row_count.store(0, Ordering::Relaxed);
            let (plan, tables, active_row_count) = (self.plan.clone(), tables.clone(), active_row_count.clone());
            BatchSink::start(&context, |input| evaluate_source(context.clone(), plan, tables, input, active_row_count))
        };
        let (evaluation, incremental_read) =
            self.read_source(execution, (read_mode, lookups_hash), &start_evaluation).await?;
        execution.session.run_optional_batch(view_settings.map(|[_, restore]| restore)).await?;
        let max_result_rows = (!self.plan.has_aggregate()).then(|| active_row_count.load(Ordering::Relaxed));
        Ok(PendingSource { task: evaluation.end_input(), incremental_read, max_result_rows })
    }

    /// Also returns a hash of their rows, if the rule is incremental.
    async fn evaluate_lookups(
        &self,
        execution: &mut Execution<'_>,
        counters: &mut RowCounters<'_>,
    ) -> Result<(LookupTables, Id)> {
        let (context, mut tables, mut hashes) = (execution.context.clone(), LookupTables::default(), Vec::new());
        for index in self.plan.list_lookup_inputs() {
            let input = find_input(self.program, index)?;
            let hasher = self.target.rule.output.incremental.as_ref().map(|_| RowHasher::new(&input.scan));
            let mut sink = BatchSink::start(&context, |batches| {
                let batches = match &hasher {
                    Some(hasher) => hasher.hash_batches(batches),
                    None => batches,
                };
                evaluate_lookup(context.clone(), self.plan.clone(), tables, batches)
            })?;
            sink.append_input(execution, input, self.progress, |_| ()).await?;
            let BranchOutput { stages, output } = wait_for_task(execution.session, sink.end_input()).await?;
            self.add_stages(execution, stages, counters).await?;
            hashes.extend(hasher.map(|hasher| hasher.format_sum()));
            tables = output;
        }
        Ok((tables, Id::hash_json(&hashes)?))
    }

    async fn read_source(
        &self,
        execution: &mut Execution<'_>,
        options: (ReadMode, Id),
        start_evaluation: &(dyn Fn() -> Result<SourceEvaluation> + Sync),
    ) -> Result<(SourceEvaluation, Option<SourceRead>)> {
        let input = find_input(self.program, InputIndex::SOURCE)?;
        let full_read_reason = match (&self.target.rule.output.incremental, &input.incremental) {
            (None, _) => None,
            (Some(_), _) if execution.arguments.masks.redaction.hides_group => Some(GROUPS_FEED_A_MASK),
            (Some(_), None) => Some("the database cannot compute its groups, because of a pattern"),
            (Some(_), Some(scan)) => {
                let mut sink = GroupedSource::new(execution, scan, start_evaluation, self.progress)?;
                match incremental::read_source(
                    execution,
                    self.target,
                    (&scan.program, &mut sink),
                    options,
                    self.progress,
                )
                .await
                {
                    Err(error) if error.reason == Reason::RegexLimit => {
                        Some("a pattern that computes its groups reached MySQL's limit")
                    }
                    result => return Ok((sink.into_evaluation(), Some(result?))),
                }
            }
        };
        let mut evaluation = start_evaluation()?;
        evaluation
            .append_input(execution, input, self.progress, |batch| {
                if full_read_reason.is_some() {
                    append_null_group(batch);
                }
            })
            .await?;
        if let Some(reason) = full_read_reason {
            self.progress.send_modify(|run| run.full_because = reason.into());
        }
        Ok((evaluation, None))
    }

    /// Returns the result, in key order.
    pub async fn finish_source(
        &self,
        execution: &mut Execution<'_>,
        source: PendingSource,
        counters: &mut RowCounters<'_>,
    ) -> Result<Spool> {
        let BranchOutput { stages, output } = wait_for_task(execution.session, source.task).await?;
        self.add_stages(execution, stages, counters).await?;
        counters.check_count_identity().map(|()| output)
    }

    async fn add_stages(
        &self,
        execution: &mut Execution<'_>,
        reports: Vec<StageReport>,
        counters: &mut RowCounters<'_>,
    ) -> Result<()> {
        for report in reports {
            let mut outcome_counts = list_outcome_counts(&report.row_counts);
            outcome_counts.iter_mut().take(1).for_each(|count| count.warning_counts.clone_from(&report.warning_counts));
            counters.add_stage(report.index, &outcome_counts)?;
            counters.exclude_rows_outside_window(report.index, &list_outcome_counts(&report.outside_window_counts))?;
            counters.publish_counts(self.failed_row_policy, self.progress)?;
            if report.retained_rows.get_row_count() > 0 || self.required_tables.contains(&report.index) {
                let table = self.program.build_failed_rows_table(report.index);
                execution.fill_temporary_table(&table, report.retained_rows.export_batches()?).await?;
                for column in &report.double_columns {
                    execution
                        .execute_optional(self.program.build_restore_double(report.index, column).as_ref())
                        .await?;
                }
            }
            counters.check_duplicate_keys(report.index, report.repeated_key_count)?;
        }
        Ok(())
    }
}

/// `row_counts` are by outcome code.
fn list_outcome_counts(row_counts: &[u64]) -> Vec<OutcomeCount> {
    let counts = (0..).zip(row_counts).filter(|(_, row_count)| **row_count > 0);
    counts.map(|(code, row_count)| OutcomeCount { code, row_count: *row_count, warning_counts: Vec::new() }).collect()
}
