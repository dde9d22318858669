//! Applies the operations of a segment to one batch. A row that leaves is counted at once, and removed later.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, new_null_array},
    buffer::BooleanBuffer,
    compute::nullif,
    datatypes::UInt32Type,
};
use itertools::Itertools;
use rulebound_core::Result;
use rulebound_kernels::Failures;
use rulebound_plan::documents::Cause;

use super::{frame::Frame, source_row::build_retained_rows};
use crate::{
    batches::{build_batch, find_true_rows, find_valid_rows, to_boolean_array},
    errors::{build_internal_error, translate_arrow_error},
    physical::{Exit, FailureHandling, Operator, RowOperation, Segment, StagePlan},
};

/// Each list has indexes into the list of a [`super::StageReport`], with row counts.
#[derive(Default)]
pub struct SegmentCounts {
    pub exits: Vec<(usize, usize)>,
    pub outside_window: Vec<(usize, usize)>,
    pub warnings: Vec<(usize, usize)>,
    pub retained_rows: Vec<RecordBatch>,
}

struct SegmentRun<'a> {
    stage: &'a StagePlan,
    frame: Frame,
    is_active: BooleanBuffer,
    /// Each row's outcome code, while the rows that have left are carried.
    outcomes: Option<Vec<u32>>,
    /// The rows that the current step has warned of.
    step_warnings: Option<BooleanBuffer>,
    counts: SegmentCounts,
}

pub fn run_segment(stage: &StagePlan, segment: &Segment, mut frame: Frame) -> Result<(RecordBatch, SegmentCounts)> {
    let carried_outcomes = frame.columns.remove(&stage.outcome_slot);
    let outcomes = segment.carries_left_rows[0].then(|| {
        match carried_outcomes.as_ref().and_then(|codes| codes.as_primitive_opt::<UInt32Type>()) {
            Some(codes) => codes.values().to_vec(),
            None => vec![0; frame.row_count],
        }
    });
    let is_active = outcomes
        .as_ref()
        .map_or_else(|| BooleanBuffer::new_set(frame.row_count), |codes| codes.iter().map(|code| *code == 0).collect());
    let mut run =
        SegmentRun { stage, frame, is_active, outcomes, step_warnings: None, counts: SegmentCounts::default() };
    for operation in &segment.operations {
        run.apply_operation(operation)?;
        // Evaluating a few rows in vain costs less than copying the others.
        if run.step_warnings.is_none() && run.is_active.count_set_bits() < run.frame.row_count / 2 {
            run.remove_left_rows()?;
        }
    }
    run.frame.columns.retain(|slot, _| segment.outputs.binary_search_by_key(slot, |(output, _)| *output).is_ok());
    run.remove_left_rows()?;
    let SegmentRun { mut frame, outcomes, mut counts, .. } = run;
    frame.columns.extend(outcomes.map(|codes| (stage.outcome_slot, Arc::new(UInt32Array::from(codes)) as ArrayRef)));
    if matches!(segment.next_operator, None | Some(Operator::Aggregate { .. })) {
        counts.exits.push((0, frame.row_count));
    }
    let columns = segment
        .outputs
        .iter()
        .map(|(slot, ty)| frame.columns.remove(slot).unwrap_or_else(|| new_null_array(ty, frame.row_count)));
    Ok((build_batch(columns.collect(), frame.row_count)?, counts))
}

fn find_failed_rows(failures: &[Option<Cause>], is_selected: impl Fn(Cause) -> bool) -> BooleanBuffer {
    BooleanBuffer::collect_bool(failures.len(), |row| failures.get(row).copied().flatten().is_some_and(&is_selected))
}

impl SegmentRun<'_> {
    fn remove_left_rows(&mut self) -> Result<()> {
        if self.outcomes.is_none() {
            self.frame.retain_rows(&self.is_active)?;
            self.is_active = BooleanBuffer::new_set(self.frame.row_count);
        }
        Ok(())
    }

    fn apply_operation(&mut self, operation: &RowOperation) -> Result<()> {
        match operation {
            RowOperation::Compute { expression, on_failure, output } => {
                let value = self.frame.evaluate_expression(expression)?;
                self.handle_failures(&value.failures, on_failure)?;
                self.frame.columns.insert(*output, value.values);
            }
            RowOperation::CheckValue { value, stored_text, checker, index_columns, on_failure, output } => {
                let mut values = self.frame.get_column(*value)?.clone();
                if let Some(text) = stored_text.and_then(|slot| self.frame.columns.get(&slot)) {
                    self.fail_rows(
                        &(&find_valid_rows(text) & &!&find_valid_rows(&values)),
                        Cause::DoesNotFit,
                        on_failure,
                    )?;
                }
                let failures = checker.check(&values, &|name| self.frame.find_named_column(index_columns, name))?;
                self.handle_failures(&failures, on_failure)?;
                if let Some(failures) = failures.filter(|_| output != value) {
                    let has_failed = BooleanArray::new(find_failed_rows(&failures, |_| true), None);
                    values = nullif(&values, &has_failed).map_err(translate_arrow_error)?;
                }
                self.frame.columns.insert(*output, values);
            }
            RowOperation::Filter { condition, on_failure, exit } => {
                let condition = self.frame.evaluate_expression(condition)?;
                self.handle_failures(&condition.failures, on_failure)?;
                let mut is_kept = find_true_rows(&condition.values)?;
                if let Some(failures) = condition.failures {
                    is_kept = &is_kept | &find_failed_rows(&failures, |_| true);
                }
                self.exit_rows(&!&is_kept, *exit)?;
            }
            RowOperation::Assert { condition, cause, on_failure } => {
                let condition = self.frame.evaluate_expression(condition)?;
                self.handle_failures(&condition.failures, on_failure)?;
                self.fail_rows(&!&find_true_rows(&condition.values)?, *cause, on_failure)?;
            }
            RowOperation::CountWarnings { warning_index } => self.count_warnings(*warning_index)?,
            RowOperation::CountOutsideWindow { is_outside } => {
                let is_outside = find_true_rows(self.frame.get_column(*is_outside)?)?;
                let codes =
                    self.outcomes.take().ok_or_else(|| build_internal_error("the outcomes were not carried"))?;
                let codes = is_outside.set_indices().filter_map(|row| codes.get(row));
                self.counts
                    .outside_window
                    .extend(codes.dedup_with_count().map(|(row_count, code)| (*code as usize, row_count)));
            }
            RowOperation::Release(slots) => slots.iter().for_each(|slot| _ = self.frame.columns.remove(slot)),
        }
        Ok(())
    }

    fn handle_failures(&mut self, failures: &Failures, handling: &FailureHandling) -> Result<()> {
        let Some(failures) = failures else { return Ok(()) };
        let mut causes = Vec::new();
        for cause in failures.iter().flatten() {
            if !causes.contains(cause) {
                causes.push(*cause);
            }
        }
        causes
            .into_iter()
            .try_for_each(|cause| self.fail_rows(&find_failed_rows(failures, |other| other == cause), cause, handling))
    }

    fn fail_rows(&mut self, rows: &BooleanBuffer, cause: Cause, handling: &FailureHandling) -> Result<()> {
        match handling {
            FailureHandling::Ignore => {}
            FailureHandling::Warn => {
                self.step_warnings =
                    Some(self.step_warnings.as_ref().map_or_else(|| rows.clone(), |earlier| earlier | rows));
            }
            FailureHandling::Exit(exits) => {
                let exit = exits.iter().find(|(exit_cause, _)| *exit_cause == cause);
                self.exit_rows(
                    rows,
                    exit.ok_or_else(|| build_internal_error(format!("a step cannot count `{cause}`")))?.1,
                )?;
            }
        }
        Ok(())
    }

    /// Ignores the rows that have already left.
    fn exit_rows(&mut self, rows: &BooleanBuffer, exit: Exit) -> Result<()> {
        let rows = rows & &self.is_active;
        let row_count = rows.count_set_bits();
        if row_count == 0 {
            return Ok(());
        }
        self.counts.exits.push((exit.code as usize, row_count));
        if exit.retains_source_row {
            self.counts.retained_rows.push(build_retained_rows(&self.stage.source_row, &self.frame, &rows, exit.code)?);
        }
        if let Some(codes) = &mut self.outcomes {
            codes.iter_mut().zip(&rows).filter(|(_, leaves)| *leaves).for_each(|(code, _)| *code = exit.code);
        }
        self.is_active = &self.is_active & &!&rows;
        Ok(())
    }

    fn count_warnings(&mut self, warning_index: usize) -> Result<()> {
        let Some(warnings) = self.step_warnings.take() else { return Ok(()) };
        let warnings = &warnings & &self.is_active;
        let earlier =
            self.frame.columns.get(&self.stage.warned_slot).map(|column| find_true_rows(column as &dyn Array));
        let earlier = earlier.transpose()?.unwrap_or_else(|| BooleanBuffer::new_unset(self.frame.row_count));
        let first_warning_count = (&warnings & &!&earlier).count_set_bits();
        self.counts
            .warnings
            .extend([(warning_index, warnings.count_set_bits()), (self.stage.warning_count, first_warning_count)]);
        self.frame.columns.insert(self.stage.warned_slot, to_boolean_array(&warnings | &earlier));
        Ok(())
    }
}
