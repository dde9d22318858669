//! Accumulates one stage: its operations, and when each slot is defined and last read.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::DataType as ArrowType;
use rulebound_core::{Result, names::Name, types::DataType};
use rulebound_kernels::{ConstraintChecker, Representation};
use rulebound_plan::{
    StageIndex, StepIndex,
    documents::{Cause, Effect, StageAccounting},
    logical::{Constraint, ExpressionKind, OnFailure, TypedExpression, build_invalid_plan_error},
};

use super::{
    Exit, FailureHandling, Operator, PlanOptions, RowOperation, Segment, Slot, SourceRowLayout, StagePlan,
    expressions::{BoundExpression, replace_leaves},
};

struct SlotUsage {
    ty: ArrowType,
    /// Positions count the stage's operations and operators.
    defined_at: usize,
    last_read_at: usize,
}

/// A segment, before the lifetimes of its slots are known.
struct SegmentDraft {
    /// Each with its position.
    operations: Vec<(usize, RowOperation)>,
    end_position: usize,
    carries_left_rows: bool,
    next_operator: Option<Operator>,
    /// The columns that the operator adds.
    added_slots: Vec<Slot>,
}

pub struct StageBuilder<'a> {
    options: &'a PlanOptions<'a>,
    index: StageIndex,
    accounting: &'a StageAccounting,
    codes: HashMap<(StepIndex, Option<&'a Name>, &'static str), (u32, Effect)>,
    slots: Vec<SlotUsage>,
    position: usize,
    operations: Vec<(usize, RowOperation)>,
    segments: Vec<SegmentDraft>,
    source_row_read_at: usize,
    stored_text_read_until: BTreeMap<Slot, usize>,
    warned_slot: Slot,
    outcome_slot: Slot,
    /// True until the rows outside the window have been counted, in a stage that counts them.
    pub carries_left_rows: bool,
    pub scope: BTreeMap<Name, Slot>,
    pub source_row: SourceRowLayout,
}

impl<'a> StageBuilder<'a> {
    pub fn new(options: &'a PlanOptions<'a>, (index, accounting): (StageIndex, &'a StageAccounting)) -> Self {
        let outcomes = (1..).zip(&accounting.outcomes);
        let codes = outcomes.map(|(code, outcome)| {
            ((outcome.step, outcome.column.as_ref(), outcome.cause.as_str()), (code, outcome.effect))
        });
        let slots = [ArrowType::Boolean, ArrowType::UInt32].map(|ty| SlotUsage { ty, defined_at: 0, last_read_at: 0 });
        Self {
            options,
            index,
            accounting,
            codes: codes.collect(),
            slots: slots.into(),
            position: 1,
            operations: Vec::new(),
            segments: Vec::new(),
            source_row_read_at: 0,
            stored_text_read_until: BTreeMap::new(),
            warned_slot: Slot(0),
            outcome_slot: Slot(1),
            carries_left_rows: false,
            scope: BTreeMap::new(),
            source_row: SourceRowLayout {
                dialect: options.dialect,
                is_imported: false,
                entries: Vec::new(),
                group: None,
            },
        }
    }

    /// Whether a row of this stage or of a lookup can be rejected, which makes the limits on failed rows depend on the
    /// window.
    pub fn can_reject_rows(&self) -> bool {
        let stages = self.options.pipeline.stages.iter().filter_map(|stage| stage.accounting.as_ref());
        let stages = stages.filter(|accounting| accounting.lookup.is_some()).chain([self.accounting]);
        let mut outcomes = stages.flat_map(|accounting| &accounting.outcomes);
        outcomes.any(|outcome| outcome.effect.is_failure() && outcome.effect != Effect::Fail)
    }

    /// The next operation or operator defines it.
    pub fn create_slot(&mut self, ty: DataType) -> Slot {
        let ty = Representation::from_type(ty).get_arrow_type();
        self.slots.push(SlotUsage { ty, defined_at: self.position, last_read_at: self.position });
        Slot(self.slots.len() - 1)
    }

    /// The next operation or operator reads them.
    pub fn mark_read(&mut self, slots: impl IntoIterator<Item = Slot>) {
        for Slot(index) in slots {
            self.slots.get_mut(index).into_iter().for_each(|usage| usage.last_read_at = self.position);
        }
    }

    pub fn find_slot(&self, name: &Name) -> Result<Slot> {
        self.scope
            .get(name)
            .copied()
            .ok_or_else(|| build_invalid_plan_error(format!("column `{name}` is not in scope")))
    }

    /// Replaces the columns of `expression` by their current slots.
    pub fn resolve_columns(&self, expression: &TypedExpression) -> Result<TypedExpression> {
        replace_leaves(expression, &mut |leaf| match &leaf.kind {
            ExpressionKind::Column(name) => Ok(self.find_slot(name)?.to_expression(leaf.ty)),
            _ => Err(build_invalid_plan_error("an aggregate is outside a group")),
        })
    }

    pub fn bind_expression(&mut self, resolved: &TypedExpression) -> Result<BoundExpression> {
        let expression = BoundExpression::compile(resolved, self.options.arguments)?;
        self.mark_read(expression.slots.values().copied());
        Ok(expression)
    }

    pub fn add_operation(&mut self, operation: RowOperation) {
        self.operations.push((self.position, operation));
        self.position += 1;
    }

    pub fn find_exit(&mut self, step: StepIndex, column: Option<&'a Name>, cause: Cause) -> Result<Exit> {
        let outcome = self.codes.get(&(step, column, cause.as_str())).copied();
        let (code, effect) = outcome
            .ok_or_else(|| build_invalid_plan_error(format!("step {step} does not count the cause `{cause}`")))?;
        let retains_source_row = self.options.retained_effects.contains(&effect)
            || self.options.retained_outcomes.contains(&(self.index, code));
        if retains_source_row {
            self.source_row_read_at = self.position;
        }
        Ok(Exit { code, retains_source_row })
    }

    pub fn plan_failures(
        &mut self,
        (step, policy): (StepIndex, OnFailure),
        column: Option<&'a Name>,
        causes: impl IntoIterator<Item = Cause>,
    ) -> Result<FailureHandling> {
        let mut causes = causes.into_iter().peekable();
        if policy == OnFailure::Warn && causes.peek().is_some() {
            let is_counted = self.accounting.warnings.contains(&step);
            let build_error = || build_invalid_plan_error(format!("step {step} does not count its warnings"));
            return is_counted.then_some(FailureHandling::Warn).ok_or_else(build_error);
        }
        let exits = causes.map(|cause| Ok((cause, self.find_exit(step, column, cause)?)));
        exits.collect::<Result<_>>().map(FailureHandling::Exit)
    }

    /// Returns the slot with the values of `resolved`.
    pub fn add_compute(&mut self, resolved: &TypedExpression, on_failure: FailureHandling) -> Result<Slot> {
        if let ExpressionKind::Column(name) = &resolved.kind {
            return Slot::from_name(name);
        }
        let (expression, output) = (self.bind_expression(resolved)?, self.create_slot(resolved.ty));
        self.add_operation(RowOperation::Compute { expression, on_failure, output });
        Ok(output)
    }

    /// Checks the column `name` in scope. With `stored_text`, it can have misfits.
    pub fn add_value_check(
        &mut self,
        (name, ty): (&'a Name, DataType),
        stored_text: Option<Slot>,
        constraints: &[Constraint],
        policy: (StepIndex, OnFailure),
    ) -> Result<()> {
        if constraints.is_empty() && stored_text.is_none() {
            return Ok(());
        }
        let causes =
            stored_text.map(|_| Cause::DoesNotFit).into_iter().chain(constraints.iter().map(Constraint::get_cause));
        let (value, on_failure) = (self.find_slot(name)?, self.plan_failures(policy, Some(name), causes)?);
        let index_columns = constraints.iter().flat_map(|constraint| match constraint {
            Constraint::MaxIndexBytes { columns, .. } => columns.as_slice(),
            _ => &[],
        });
        let index_columns: BTreeMap<Name, Slot> = index_columns
            .map(|column| Ok((column.name.clone(), self.find_slot(&column.name)?)))
            .collect::<Result<_>>()?;
        self.mark_read(index_columns.values().copied().chain([value]).chain(stored_text));
        let output = if policy.1 == OnFailure::Warn { self.create_slot(ty) } else { value };
        let checker = ConstraintChecker::new(constraints, ty.without_length())?;
        self.add_operation(RowOperation::CheckValue { value, stored_text, checker, index_columns, on_failure, output });
        self.scope.insert(name.clone(), output);
        Ok(())
    }

    /// No later `source_row` needs the stored text of a column, unless `is_needed`.
    pub fn end_stored_text(&mut self, is_needed: impl Fn(&Name) -> bool) {
        let entries = self.source_row.entries.iter().filter(|entry| !is_needed(&entry.name));
        self.stored_text_read_until =
            entries.filter_map(|entry| Some((entry.stored_text?, self.position - 1))).collect();
    }

    pub fn add_warning_count(&mut self, step: StepIndex) {
        if let Some(warning_index) = self.accounting.warnings.iter().position(|warning_step| *warning_step == step) {
            self.mark_read([self.warned_slot]);
            self.add_operation(RowOperation::CountWarnings { warning_index });
        }
    }

    pub fn add_window_count(&mut self, is_outside: Slot) {
        if std::mem::take(&mut self.carries_left_rows) {
            self.mark_read([is_outside, self.outcome_slot]);
            self.add_operation(RowOperation::CountOutsideWindow { is_outside });
        }
    }

    /// The rows that have left are in partitions of their own, in which they affect no active row.
    pub fn list_partition_slots(&self, keys: Vec<Slot>) -> Vec<Slot> {
        keys.into_iter().chain(self.carries_left_rows.then_some(self.outcome_slot)).collect()
    }

    /// Ends the segment. `read_slots` are those that `next_operator` reads. Returns a slot for each of `added_types`.
    pub fn end_segment(
        &mut self,
        next_operator: Option<Operator>,
        read_slots: Vec<Slot>,
        added_types: &[DataType],
    ) -> Vec<Slot> {
        self.mark_read(read_slots);
        let added_slots: Vec<Slot> = added_types.iter().map(|ty| self.create_slot(*ty)).collect();
        self.segments.push(SegmentDraft {
            operations: std::mem::take(&mut self.operations),
            end_position: self.position,
            carries_left_rows: self.carries_left_rows,
            next_operator,
            added_slots: added_slots.clone(),
        });
        self.position += 1;
        added_slots
    }

    /// The stage's input defines the slots that have been created so far.
    pub fn end_input(&mut self) {
        self.position += 1;
    }

    /// `inputs` are the columns of the batches that the stage receives, and `counts_window` whether it started with
    /// [`Self::carries_left_rows`].
    pub fn finish_stage(mut self, mut inputs: Vec<Slot>, counts_window: bool) -> StagePlan {
        let entries = self.source_row.entries.iter().flat_map(|entry| [Some(entry.value), entry.stored_text]);
        for Slot(index) in entries.chain([self.source_row.group]).flatten() {
            let read_at = self.stored_text_read_until.get(&Slot(index)).copied().unwrap_or(self.source_row_read_at);
            self.slots
                .get_mut(index)
                .into_iter()
                .for_each(|usage| usage.last_read_at = usage.last_read_at.max(read_at));
        }
        let list_slots = || self.slots.iter().enumerate().map(|(index, usage)| (Slot(index), usage));
        let mut released_at: HashMap<usize, Vec<Slot>> = HashMap::new();
        list_slots().for_each(|(slot, usage)| released_at.entry(usage.last_read_at).or_default().push(slot));
        let (mut segments, mut receives_left_rows) = (Vec::new(), counts_window);
        for draft in self.segments {
            let is_live =
                |usage: &SlotUsage| usage.defined_at < draft.end_position && usage.last_read_at >= draft.end_position;
            let outputs: Vec<_> = list_slots()
                .filter(|(_, usage)| is_live(usage))
                .map(|(slot, usage)| (slot, usage.ty.clone()))
                .collect();
            let operations = draft.operations.into_iter().flat_map(|(position, operation)| {
                [operation].into_iter().chain(released_at.remove(&position).map(RowOperation::Release))
            });
            let next_inputs = outputs.iter().map(|(slot, _)| *slot).chain(draft.added_slots).collect();
            segments.push(Segment {
                inputs: std::mem::replace(&mut inputs, next_inputs),
                operations: operations.collect(),
                outputs,
                carries_left_rows: [
                    std::mem::replace(&mut receives_left_rows, draft.carries_left_rows),
                    draft.carries_left_rows,
                ],
                next_operator: draft.next_operator,
            });
        }
        StagePlan {
            index: self.index,
            outcome_count: self.accounting.outcomes.len(),
            warning_count: self.accounting.warnings.len(),
            source_row: self.source_row,
            warned_slot: self.warned_slot,
            outcome_slot: self.outcome_slot,
            segments,
        }
    }
}
