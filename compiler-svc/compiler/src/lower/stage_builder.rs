//! Accumulates one stage: the current columns, and the conditions that decide each row's outcome.

use std::collections::BTreeSet;

use rulebound_core::{Result, names::Name, types::DataType};
use rulebound_plan::{
    StepIndex,
    documents::{Cause, Effect, Outcome, StageAccounting, StageColumn},
    logical::{Direction, OnFailure},
};
use rulebound_sql::{Function, Op, Source, stage};

use super::{
    expression::{Columns, get_column},
    fallible::FallibleTerm,
    graph::{ExpressionGraph, Term},
    grouping::to_grouping_key,
    layers::{self, JoinInput, Layer},
};

/// Outcomes are decided in chunks, so that an inner query can reduce a chunk's conditions to one column.
const OUTCOMES_PER_CHUNK: usize = 16;
/// A pattern cannot reach MySQL's time limit on text of this size.
const MAX_SHORT_TEXT_BYTES: i64 = 100;

#[derive(Clone, Copy)]
pub struct FailurePolicy<'a> {
    pub step: StepIndex,
    pub on_failure: OnFailure,
    /// The step's explicit name.
    pub name: Option<&'a str>,
}

pub struct StageBuilder<'g> {
    graph: &'g ExpressionGraph,
    /// A row whose outcome has one of these effects keeps its `source_row`.
    retained_effects: &'g [Effect],
    pub from: Source,
    pub joins: Vec<JoinInput>,
    pub columns: Columns<'g>,
    /// The keys and values of `source_row`.
    pub source_row_entries: Vec<[Term<'g>; 2]>,
    /// In an incremental rule, the row's group number.
    pub group: Option<Term<'g>>,
    pub accounting: StageAccounting,
    /// Whether a run parameter can affect the remaining steps.
    pub uses_parameter: bool,
    /// Whether the rows that a parameter filters out keep their `source_row`, which shows that they are in the source.
    pub retains_filtered_rows: bool,
    /// One for each of `accounting.outcomes`.
    outcome_conditions: Vec<Term<'g>>,
    /// The outcome code by a prefix of the conditions, and the length of that prefix.
    partial_outcome: Option<(Term<'g>, usize)>,
    /// Likewise for `source_row`.
    partial_source_row: (Option<Term<'g>>, usize),
    warnings: Vec<(StepIndex, Term<'g>)>,
    /// Terms that no two active rows share.
    unique_key: Option<Vec<Term<'g>>>,
}

impl<'g> StageBuilder<'g> {
    pub fn new(
        graph: &'g ExpressionGraph,
        from: Source,
        lookup: Option<StepIndex>,
        retained_effects: &'g [Effect],
    ) -> Self {
        Self {
            graph,
            retained_effects,
            from,
            joins: Vec::new(),
            columns: Columns::new(),
            source_row_entries: Vec::new(),
            group: None,
            accounting: StageAccounting { lookup, ..StageAccounting::default() },
            uses_parameter: false,
            retains_filtered_rows: false,
            outcome_conditions: Vec::new(),
            partial_outcome: None,
            partial_source_row: (None, 0),
            warnings: Vec::new(),
            unique_key: None,
        }
    }

    pub fn get_column(&self, name: &Name) -> Result<Term<'g>> {
        Ok(get_column(&self.columns, name)?.term)
    }

    /// Applies `policy` to the failures of `value`, and returns the column's new value.
    pub fn assign_column(&mut self, name: &Name, value: &FallibleTerm<'g>, policy: FailurePolicy) -> Term<'g> {
        let term = self.apply_failure_policy(value, policy, Some(name));
        self.columns.insert(name.clone(), term.into());
        term
    }

    pub fn add_outcome(
        &mut self,
        condition: Term<'g>,
        effect: Effect,
        cause: Cause,
        policy: FailurePolicy,
        column: Option<&Name>,
    ) {
        self.accounting.outcomes.push(Outcome {
            step: policy.step,
            effect,
            column: column.cloned(),
            cause,
            reason: policy.name.unwrap_or(cause.as_str()).into(),
            depends_on_parameter: self.uses_parameter && cause == Cause::Filtered,
        });
        self.outcome_conditions.push(condition);
        let outcome_count = self.outcome_conditions.len();
        if outcome_count.is_multiple_of(OUTCOMES_PER_CHUNK) {
            self.partial_outcome = Some((self.build_outcome_code(outcome_count), outcome_count));
        }
    }

    /// Adds the outcomes or the warning for the failures of `value`, and returns the value in the rows that continue.
    pub fn apply_failure_policy(
        &mut self,
        value: &FallibleTerm<'g>,
        policy: FailurePolicy,
        column: Option<&Name>,
    ) -> Term<'g> {
        let Some(effect) = policy.on_failure.get_effect() else {
            self.warnings.extend(value.build_failure_condition().map(|failed| (policy.step, failed)));
            return value.null_on_failure();
        };
        for same_cause in value.failures.chunk_by(|left, right| left.1 == right.1) {
            let condition = self.graph.disjunction(same_cause.iter().map(|(failed, _)| *failed));
            if let Some((_, cause)) = same_cause.first() {
                self.add_outcome(condition, effect, *cause, policy, column);
            }
        }
        value.term
    }

    /// Tests at least the first `outcome_count` conditions. NULL in a row that meets none.
    fn build_outcome_code(&self, outcome_count: usize) -> Term<'g> {
        let (prefix_code, prefix_length) =
            self.partial_outcome.map_or((None, 0), |(code, length)| (Some(code), length));
        let conditions = self.outcome_conditions.iter().zip(1..).take(outcome_count).skip(prefix_length);
        let branches = conditions.map(|(condition, code)| (*condition, self.graph.number(code)));
        let suffix_code = (outcome_count > prefix_length).then(|| self.graph.case(branches, None));
        prefix_code.into_iter().chain(suffix_code).reduce(Term::coalesce).unwrap_or(self.graph.null(DataType::Integer))
    }

    /// Replaces long text by NULL in the rows that already have an outcome.
    pub fn null_if_inactive(&self, text: Term<'g>) -> Term<'g> {
        if self.outcome_conditions.is_empty() {
            return text;
        }
        let is_active = self.build_outcome_code(self.outcome_conditions.len()).is_null().mark_cold();
        text.null_unless(text.call(Function::OctetLength, ()).lt_eq(MAX_SHORT_TEXT_BYTES).or(is_active))
    }

    /// The `source_row` of the retained rows among those with one of the first `outcome_count` outcomes.
    fn build_source_row(&self, outcome_count: usize) -> Option<Term<'g>> {
        let (prefix_row, prefix_length) = self.partial_source_row;
        let outcomes = self.accounting.outcomes.iter().zip(1_usize..).take(outcome_count).skip(prefix_length);
        let is_retained = |outcome: &Outcome| {
            self.retained_effects.contains(&outcome.effect)
                || outcome.depends_on_parameter && self.retains_filtered_rows
        };
        let codes: Vec<usize> = outcomes.filter(|(outcome, _)| is_retained(outcome)).map(|(_, code)| code).collect();
        let suffix_row = codes.last().map(|last_code| {
            let has_code =
                self.build_outcome_code(*last_code).in_list(codes.iter().map(|code| self.graph.number(code)));
            let row = self.graph.lowering.build_json_object(self.graph, self.source_row_entries.clone());
            row.mark_cold().null_unless(has_code)
        });
        prefix_row.into_iter().chain(suffix_row).reduce(Term::coalesce)
    }

    /// Keeps the first row of each key. Rows that already have an outcome are numbered in separate partitions.
    pub fn deduplicate(
        &mut self,
        by: &[(Name, DataType)],
        order: &[(Term<'g>, Direction)],
        policy: FailurePolicy,
    ) -> Result<()> {
        // Everything is computed before the sort, which then carries only results.
        let outcome_count = self.outcome_conditions.len();
        self.partial_source_row = (self.build_source_row(outcome_count).map(Term::materialize), outcome_count);
        self.warnings.iter_mut().for_each(|(_, is_warned)| *is_warned = is_warned.materialize());
        self.columns.values_mut().for_each(|value| value.term = value.term.materialize());
        let outcome = (outcome_count > 0).then(|| self.build_outcome_code(outcome_count).materialize());
        self.partial_outcome = outcome.map(|outcome| (outcome, outcome_count));

        let key: Vec<Term> = by.iter().map(|(name, _)| self.get_column(name)).collect::<Result<_>>()?;
        let mut sorted_ids: BTreeSet<_> = key.iter().map(|term| term.id).collect();
        let (sort_keys, order): (Vec<_>, Vec<_>) = order
            .iter()
            .filter(|(term, _)| sorted_ids.insert(term.materialize().id))
            .flat_map(|(term, direction)| self.graph.lowering.build_sort_keys(term.materialize(), *direction))
            .unzip();
        let partition: Vec<Term> =
            key.iter().zip(by).map(|(term, (_, ty))| to_grouping_key(*term, *ty)).chain(outcome).collect();
        let row_number = self
            .graph
            .apply(Op::RowNumber { partition: partition.len(), order }, partition.into_iter().chain(sort_keys));
        self.add_outcome(row_number.gt(1), Effect::Deduplicate, Cause::Duplicate, policy, None);
        self.mark_unique(key);
        Ok(())
    }

    pub fn mark_unique(&mut self, key: Vec<Term<'g>>) {
        self.unique_key = Some(key);
    }

    /// Makes the runner count duplicates of `key`, given as value indexes and terms, unless the steps exclude them.
    pub fn require_unique(&mut self, key: &[(usize, Term<'g>)]) {
        let is_in_key = |term: &Term| key.iter().any(|(_, part)| part.id == term.id);
        if !self.unique_key.as_ref().is_some_and(|unique_key| unique_key.iter().all(is_in_key)) {
            self.accounting.unique = key.iter().map(|(index, _)| stage::get_value_column(*index)).collect();
        }
    }

    /// The layers and the columns of a stage that stores `values`.
    pub fn finish(&mut self, values: Vec<(Term<'g>, DataType)>) -> Result<(Vec<Layer>, Vec<StageColumn>)> {
        let mut columns: Vec<_> = values
            .into_iter()
            .enumerate()
            .map(|(index, (term, ty))| (term, stage::get_value_column(index), ty))
            .collect();
        let outcome = self.build_outcome_code(self.outcome_conditions.len()).coalesce(0);
        columns.push((outcome, stage::get_outcome_column(), DataType::Integer));
        for same_step in self.warnings.chunk_by(|left, right| left.0 == right.0) {
            let is_warned = self.graph.disjunction(same_step.iter().map(|(_, condition)| *condition));
            if let Some((step, _)) = same_step.first() {
                self.accounting.warnings.push(*step);
                columns.push((is_warned, stage::get_warning_column(*step), DataType::Boolean));
            }
        }
        let last_retained =
            self.accounting.outcomes.iter().rposition(|outcome| self.retained_effects.contains(&outcome.effect));
        if let Some(row) = last_retained.and_then(|index| self.build_source_row(index + 1)) {
            columns.push((row, stage::get_source_row_column(), DataType::Json));
            columns.extend(self.group.map(|group| (group, stage::get_source_group_column(), DataType::Bigint)));
        }
        let outputs: Vec<_> = columns.iter().map(|(term, name, _)| (*term, name.clone())).collect();
        let columns = columns.into_iter().map(|(_, name, ty)| StageColumn { name, ty: Some(ty) });
        Ok((layers::build_layers(self.graph, &outputs, &self.joins)?, columns.collect()))
    }
}
