//! Accounts for every row, from the number of rows with each outcome in each stage.
//!
//! A *branch* is the stages of the source (`None`), or those of one lookup (its step).

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{Reason, Result, bail, ensure};
use rulebound_plan::{
    StageIndex, StepIndex,
    documents::{Effect, Outcome, Pipeline, StageAccounting},
};
use rulebound_store::{Counts, Run, StepCounts};
use tokio::sync::watch;

use super::FailedRowPolicy;
use crate::execute::format_count;

/// The rows of a stage that have one outcome.
pub struct OutcomeCount {
    /// 0 for active rows, and otherwise the 1-based index of the outcome.
    pub code: u64,
    pub row_count: u64,
    /// One for each warning step of the stage and, if it has any, one for rows with any warning.
    pub warning_counts: Vec<u64>,
}

pub struct FailureCount<'a> {
    pub stage: StageIndex,
    pub code: u64,
    pub outcome: &'a Outcome,
    pub row_count: u64,
}

#[derive(Clone, Copy)]
pub struct RejectedShare {
    pub rejected: u64,
    pub total: u64,
}

struct StageCounts<'a> {
    index: StageIndex,
    accounting: &'a StageAccounting,
    /// By outcome code.
    rows: BTreeMap<u64, u64>,
    /// Like `rows`, without those known to be outside the window of `partition_replace`.
    rows_in_window: BTreeMap<u64, u64>,
    warning_counts: Vec<u64>,
    /// The active rows of the branch's previous stage, less the groups that they formed.
    merged_row_count: u64,
}

impl<'a> StageCounts<'a> {
    fn count_all_rows(&self) -> u64 {
        self.rows.values().sum()
    }

    fn count_active_rows(&self) -> u64 {
        self.rows.get(&0).copied().unwrap_or(0)
    }

    fn count_rows_in_window(&self, code: u64) -> u64 {
        self.rows_in_window.get(&code).copied().unwrap_or(0)
    }

    /// Lists the code and row count of each outcome that occurred.
    fn list_outcomes(&self) -> impl Iterator<Item = (u64, &'a Outcome, u64)> {
        (1..).zip(&self.accounting.outcomes).filter_map(|(code, outcome)| Some((code, outcome, *self.rows.get(&code)?)))
    }
}

pub struct RowCounters<'a> {
    pipeline: &'a Pipeline,
    /// The source rows that an incremental run did not need to read.
    unread_row_count: u64,
    stages: Vec<StageCounts<'a>>,
}

/// Subtracts a count from one that must include it.
fn subtract_rows(total: u64, subset: u64, subset_name: &str) -> Result<u64> {
    total.checked_sub(subset).ok_or_else(|| {
        Reason::Internal
            .with_message(format!("the row counts are inconsistent: {subset} {subset_name} out of {total} rows"))
    })
}

impl<'a> RowCounters<'a> {
    pub fn new(pipeline: &'a Pipeline) -> Self {
        Self { pipeline, unread_row_count: 0, stages: Vec::new() }
    }

    /// Empty for an index that the plan does not define.
    pub fn get_step_name(&self, step: StepIndex) -> &str {
        self.pipeline.steps.get(step.as_usize()).map_or("", |step| &step.name)
    }

    fn get_accounting(&self, stage: StageIndex) -> Result<&'a StageAccounting> {
        let accounting = self.pipeline.stages.get(stage.as_usize()).and_then(|stage| stage.accounting.as_ref());
        accounting.ok_or_else(|| Reason::Internal.with_message(format!("stage {stage} has no accounting")))
    }

    fn list_branch_stages(&self, branch: Option<StepIndex>) -> impl DoubleEndedIterator<Item = &StageCounts<'a>> {
        self.stages.iter().filter(move |stage| stage.accounting.lookup == branch)
    }

    /// The stages of a branch must be added in order.
    pub fn add_stage(&mut self, index: StageIndex, outcome_counts: &[OutcomeCount]) -> Result<()> {
        let accounting = self.get_accounting(index)?;
        let mut warning_counts = vec![0; accounting.warnings.len() + usize::from(!accounting.warnings.is_empty())];
        for OutcomeCount { code, warning_counts: added, .. } in outcome_counts {
            ensure!(
                *code <= accounting.outcomes.len() as u64,
                SqlRefused,
                "stage {index} has the undeclared outcome {code}"
            );
            warning_counts.iter_mut().zip(added).for_each(|(total, count)| *total += count);
        }
        let rows: BTreeMap<u64, u64> = outcome_counts.iter().map(|count| (count.code, count.row_count)).collect();
        let merged_row_count = match (accounting.grouped_by, self.list_branch_stages(accounting.lookup).next_back()) {
            (Some(_), Some(previous)) => subtract_rows(previous.count_active_rows(), rows.values().sum(), "groups")?,
            (None, _) | (_, None) => 0,
        };
        self.stages.push(StageCounts {
            index,
            accounting,
            rows_in_window: rows.clone(),
            rows,
            warning_counts,
            merged_row_count,
        });
        Ok(())
    }

    pub fn exclude_rows_outside_window(&mut self, index: StageIndex, outcome_counts: &[OutcomeCount]) -> Result<()> {
        for stage in self.stages.iter_mut().filter(|stage| stage.index == index) {
            for OutcomeCount { code, row_count, .. } in outcome_counts {
                let remaining =
                    subtract_rows(stage.count_rows_in_window(*code), *row_count, "rows outside the window")?;
                stage.rows_in_window.insert(*code, remaining);
            }
        }
        Ok(())
    }

    /// For an incremental run that read only part of its source.
    pub fn set_source_row_count(&mut self, row_count: u64) -> Result<()> {
        self.unread_row_count = subtract_rows(row_count, self.get_totals().rows_in, "rows read")?;
        Ok(())
    }

    /// Includes the rows that an incremental run did not read.
    pub fn count_all_source_rows(&self) -> u64 {
        self.get_totals().rows_in + self.unread_row_count
    }

    /// Follows [`Self::add_stage`].
    pub fn publish_counts(&self, failed_row_policy: FailedRowPolicy, progress: &watch::Sender<Run>) -> Result<()> {
        let step_counts = self.list_step_counts()?;
        progress.send_modify(|run| (run.counts, run.steps) = (Some(self.get_totals()), step_counts));
        match failed_row_policy {
            FailedRowPolicy::Abort => self.check_failed_rows(),
            FailedRowPolicy::Continue => Ok(()),
        }
    }

    /// Fails if a row has failed a step with `on_failure: fail`.
    pub fn check_failed_rows(&self) -> Result<()> {
        let fatal_failures = self.list_failures().into_iter().filter(|failure| failure.outcome.effect == Effect::Fail);
        let describe = |FailureCount { outcome, row_count, .. }| {
            let column = outcome.column.as_ref().map_or(String::new(), |column| format!(" in `{column}`"));
            format!(
                "{} failed step `{}` ({}{column})",
                format_count(row_count, "row"),
                self.get_step_name(outcome.step),
                outcome.cause
            )
        };
        let descriptions: Vec<String> = fatal_failures.map(describe).collect();
        ensure!(descriptions.is_empty(), RowsFailed, "{}; nothing was written", descriptions.join(", "));
        Ok(())
    }

    /// `key_count` is the number of keys that have more than one active row in `stage`.
    pub fn check_duplicate_keys(&self, stage: StageIndex, key_count: u64) -> Result<()> {
        if key_count == 0 {
            return Ok(());
        }
        let keys = format_count(key_count, "key");
        match self.get_accounting(stage)?.lookup {
            None => bail!(
                DuplicateKey,
                "the result has more than one row for {keys} of the target; add a `deduplicate` step"
            ),
            Some(step) => bail!(
                DuplicateKey,
                "the dataset of `{}` has more than one row for {keys}; add `deduplicate` to its `steps`",
                self.get_step_name(step)
            ),
        }
    }

    pub fn list_lookups(&self) -> BTreeSet<StepIndex> {
        self.stages.iter().filter_map(|stage| stage.accounting.lookup).collect()
    }

    pub fn list_failures(&self) -> Vec<FailureCount<'a>> {
        let list_stage_failures = |stage: &StageCounts<'a>| -> Vec<_> {
            let failures = stage.list_outcomes().filter(|(_, outcome, _)| outcome.effect.is_failure());
            failures
                .map(|(code, outcome, row_count)| FailureCount { stage: stage.index, code, outcome, row_count })
                .collect()
        };
        self.stages.iter().flat_map(list_stage_failures).collect()
    }

    /// First the share of all rejections among the input rows of `branch`. Then, for each grouping, the share of its
    /// groups that were rejected.
    pub fn list_rejected_shares(&self, branch: Option<StepIndex>) -> Vec<RejectedShare> {
        let unread_row_count = if branch.is_none() { self.unread_row_count } else { 0 };
        let mut shares: Vec<_> = self.list_branch_stages(branch).map(|stage| self.get_rejected_share(stage)).collect();
        let rejected = shares.iter().map(|share| share.rejected).sum();
        shares.iter_mut().take(1).for_each(|share| share.rejected = rejected);
        shares.iter_mut().for_each(|share| share.total += unread_row_count);
        shares
    }

    /// Excludes the rows outside the window, and those that were removed before any step could reject them.
    fn get_rejected_share(&self, stage: &StageCounts) -> RejectedShare {
        // Which stored values can be misfits depends on the engine, so the source's check is not such a step.
        let can_reject = |outcome: &&Outcome| {
            matches!(outcome.effect, Effect::Reject | Effect::Quarantine)
                && self.pipeline.steps.get(outcome.step.as_usize()).is_some_and(|step| step.kind != "source")
        };
        let first_rejecting_step = stage.accounting.outcomes.iter().find(can_reject).map(|outcome| outcome.step);
        let mut share = RejectedShare { rejected: 0, total: stage.count_rows_in_window(0) };
        for (code, outcome, _) in stage.list_outcomes() {
            if outcome.effect.is_failure() {
                share.rejected += stage.count_rows_in_window(code);
            }
            if outcome.effect.is_failure() || first_rejecting_step.is_some_and(|step| outcome.step >= step) {
                share.total += stage.count_rows_in_window(code);
            }
        }
        share
    }

    /// For an empty result, counts the rejected source rows in the window, and the rejected rows of each lookup that a
    /// source row in the window reached.
    pub fn count_rejections_affecting_result(&self) -> u64 {
        let was_reached = |step: &StepIndex| {
            self.list_branch_stages(None).any(|stage| {
                stage
                    .list_outcomes()
                    .any(|(code, outcome, _)| outcome.step >= *step && stage.count_rows_in_window(code) > 0)
            })
        };
        let branches = self.list_lookups().into_iter().filter(was_reached).map(Some).chain([None]);
        branches.filter_map(|branch| Some(self.list_rejected_shares(branch).first()?.rejected)).sum()
    }

    fn count_source_rows(&self, has_effect: impl Fn(Effect) -> bool) -> u64 {
        let outcomes = self.list_branch_stages(None).flat_map(StageCounts::list_outcomes);
        outcomes.filter(|(_, outcome, _)| has_effect(outcome.effect)).map(|(.., row_count)| row_count).sum()
    }

    fn count_input_rows(&self, branch: Option<StepIndex>) -> u64 {
        self.list_branch_stages(branch).next().map_or(0, StageCounts::count_all_rows)
    }

    pub fn count_quarantined_rows(&self) -> u64 {
        self.count_source_rows(|effect| effect == Effect::Quarantine)
    }

    /// Counts the source's rows. A lookup's rows appear only in the counts of its steps.
    pub fn get_totals(&self) -> Counts {
        Counts {
            rows_in: self.count_input_rows(None),
            rows_filtered: self.count_source_rows(|effect| effect == Effect::Filter),
            rows_rejected: self.count_source_rows(Effect::is_failure),
            rows_deduplicated: self.count_source_rows(|effect| effect == Effect::Deduplicate),
            rows_merged: self.list_branch_stages(None).map(|stage| stage.merged_row_count).sum(),
            rows_out: self.list_branch_stages(None).next_back().map_or(0, StageCounts::count_active_rows),
            rows_warned: self.list_branch_stages(None).filter_map(|stage| stage.warning_counts.last()).sum(),
            ..Counts::default()
        }
    }

    /// Fails unless every source row is in exactly one of the totals.
    pub fn check_count_identity(&self) -> Result<()> {
        let Counts { rows_in, rows_filtered, rows_rejected, rows_deduplicated, rows_merged, rows_out, .. } =
            self.get_totals();
        let sum = rows_filtered + rows_rejected + rows_deduplicated + rows_merged + rows_out;
        ensure!(
            rows_in == sum,
            Internal,
            "the row counts are inconsistent: `rows_in` is {rows_in}, and the outcomes add up to {sum}"
        );
        Ok(())
    }

    /// Lists an implicit step only if it removed a row or warned about one.
    pub fn list_step_counts(&self) -> Result<Vec<StepCounts>> {
        #[derive(Default)]
        struct StepEffects {
            removed: u64,
            merged: u64,
            failed: u64,
            warned: u64,
        }
        let mut effects_by_step: BTreeMap<StepIndex, StepEffects> = BTreeMap::new();
        for stage in &self.stages {
            for (_, outcome, row_count) in stage.list_outcomes() {
                let effects = effects_by_step.entry(outcome.step).or_default();
                effects.removed += row_count;
                effects.failed += if outcome.effect.is_failure() { row_count } else { 0 };
            }
            for (step, row_count) in stage.accounting.warnings.iter().zip(&stage.warning_counts) {
                effects_by_step.entry(*step).or_default().warned += row_count;
            }
            if let Some(step) = stage.accounting.grouped_by {
                effects_by_step.entry(step).or_default().merged += stage.merged_row_count;
            }
        }
        let (mut active_rows_by_branch, mut step_counts) = (BTreeMap::new(), Vec::new());
        for (index, step) in (0..).map(StepIndex).zip(&self.pipeline.steps) {
            let effects = effects_by_step.remove(&index).unwrap_or_default();
            let active_rows =
                active_rows_by_branch.entry(step.lookup).or_insert_with(|| self.count_input_rows(step.lookup));
            let rows_in = *active_rows;
            *active_rows = subtract_rows(rows_in, effects.removed + effects.merged, "rows removed by a step")?;
            let is_implicit = matches!(&*step.kind, "source" | "match" | "target");
            if !is_implicit || effects.removed + effects.warned > 0 {
                step_counts.push(StepCounts {
                    name: step.name.clone(),
                    kind: step.kind.clone(),
                    rows_in,
                    rows_out: *active_rows,
                    rows_failed: effects.failed,
                    rows_warned: effects.warned,
                });
            }
        }
        Ok(step_counts)
    }
}

#[cfg(test)]
mod tests {
    use rulebound_plan::documents::Stage;

    use super::*;

    #[test]
    fn more_groups_than_rows_is_an_error() {
        let build_stage = |grouped_by| {
            let accounting = Some(StageAccounting { grouped_by, ..StageAccounting::default() });
            Stage { columns: Vec::new(), accounting, import: None }
        };
        let pipeline = Pipeline { steps: Vec::new(), stages: vec![build_stage(None), build_stage(Some(StepIndex(0)))] };
        let build_active_rows = |row_count| [OutcomeCount { code: 0, row_count, warning_counts: Vec::new() }];
        let mut counters = RowCounters::new(&pipeline);
        counters.add_stage(StageIndex(0), &build_active_rows(5)).unwrap();
        assert_eq!(counters.add_stage(StageIndex(1), &build_active_rows(6)).unwrap_err().reason, Reason::Internal);
        counters.add_stage(StageIndex(1), &build_active_rows(2)).unwrap();
        assert_eq!((counters.get_totals().rows_merged, counters.check_count_identity().is_ok()), (3, true));
    }
}
