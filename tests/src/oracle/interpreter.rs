//! Executes a rule's steps on rows in memory.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, HashMap},
};

use rulebound_api::proto::{Counts, StepCounts};
use rulebound_compiler_core::language::*;
use rulebound_core::{names::Name, types::DataType};
use rulebound_plan::{
    documents::{Cause, Dataset, Field},
    logical::{AggregateFunction, Direction, ExpressionKind, OnFailure, Operation, TypedExpression},
};

use super::{
    expression::{Row, evaluate_expression},
    value::{Value, ValueResult},
};

#[derive(Debug, Default, PartialEq)]
pub struct RunReport {
    /// Sorted.
    pub rows: Vec<String>,
    pub counts: Counts,
    pub steps: Vec<StepCounts>,
    /// Sorted, as `step|cause|id`.
    pub quarantine: Vec<String>,
}

/// A condition that fails a run.
#[derive(Debug, PartialEq)]
pub enum Failure {
    /// Rows failed a step with `on_failure: fail`.
    RowsFailed { step: String, row_count_by_cause: BTreeMap<String, u64> },
    /// The dataset of a lookup step has several rows for one key.
    DuplicateKey { step: String },
}

#[derive(Clone)]
struct RowState {
    row: Row,
    /// The `id` that the row has in the quarantine if it fails.
    id: Value,
    is_warned: bool,
}

struct Interpreter<'a> {
    rule: &'a CheckedRule,
    tables: &'a HashMap<String, Vec<Row>>,
    parameters: &'a Row,
    report: RunReport,
    failures: Vec<Failure>,
}

/// The counters and the failure policy of the step that is executing.
struct StepContext<'a> {
    policy: OnFailure,
    step: StepCounts,
    totals: &'a mut Counts,
    quarantine: &'a mut Vec<String>,
    /// The rows that failed under `OnFailure::Fail`.
    row_count_by_cause: BTreeMap<String, u64>,
}

/// Evaluation continues after a failure, so the error lists every failure that an engine may report first.
pub fn interpret_rule(
    rule: &CheckedRule,
    tables: &HashMap<String, Vec<Row>>,
    parameters: &Row,
) -> Result<RunReport, Vec<Failure>> {
    let (RuleBody::Write(steps), Some(output)) = (&rule.body, &rule.contract.output) else {
        panic!("the oracle implements only rules that write")
    };
    let (mut interpreter, mut totals) = (
        Interpreter { rule, tables, parameters, report: RunReport::default(), failures: Vec::new() },
        Counts::default(),
    );
    let rows = interpreter.execute_steps(steps, &rule.contract.source, &mut totals);
    let fields = &output.dataset.columns;
    let rows = interpreter.retain_rows("target", "target", rule.on_misfit, rows, &mut totals, |context, state| {
        let mut is_warned = false;
        // Checks `not_null` columns first, so that a rejected row is not also counted as warned.
        let is_checked_first = |field: &&Field| rule.on_misfit == OnFailure::Warn && field.not_null;
        for field in
            fields.iter().filter(is_checked_first).chain(fields.iter().filter(|field| !is_checked_first(field)))
        {
            let value = state.row[&field.name].clone();
            let checked_value = match (&value, field.ty) {
                (Value::Null, _) if field.not_null => Err(Cause::NullValue),
                (Value::Text(text), DataType::Varchar(limit)) if text.chars().count() > limit as usize => {
                    Err(Cause::TooLong)
                }
                _ => Ok(value),
            };
            context.policy =
                if field.not_null && rule.on_misfit == OnFailure::Warn { OnFailure::Reject } else { rule.on_misfit };
            let Some(value) = context.apply_failure_policy(checked_value, state, &mut is_warned) else { return false };
            state.row.insert(field.name.clone(), value);
        }
        true
    });
    if !interpreter.failures.is_empty() {
        return Err(interpreter.failures);
    }
    let mut report = interpreter.report;
    report.rows = rows
        .iter()
        .map(|state| fields.iter().map(|field| state.row[&field.name].format(field.ty)).collect::<Vec<_>>().join("|"))
        .collect();
    report.rows.sort();
    report.quarantine.sort();
    report.counts = Counts { rows_out: rows.len() as u64, rows_inserted: rows.len() as u64, ..totals };
    Ok(report)
}

impl StepContext<'_> {
    /// Returns `None` if the row is rejected. `is_warned` records that this step has counted a warning for the row.
    fn apply_failure_policy(
        &mut self,
        outcome: ValueResult,
        state: &mut RowState,
        is_warned: &mut bool,
    ) -> Option<Value> {
        let Err(cause) = outcome else { return outcome.ok() };
        if self.policy == OnFailure::Warn {
            self.step.rows_warned += u64::from(!std::mem::replace(is_warned, true));
            self.totals.rows_warned += u64::from(!std::mem::replace(&mut state.is_warned, true));
            return Some(Value::Null);
        }
        if self.policy == OnFailure::Fail {
            *self.row_count_by_cause.entry(cause.to_string()).or_default() += 1;
        }
        self.step.rows_failed += 1;
        self.totals.rows_rejected += 1;
        if self.policy == OnFailure::Quarantine {
            self.totals.rows_quarantined += 1;
            self.quarantine.push(format!("{}|{cause}|{}", self.step.name, state.id.format(DataType::Integer)));
        }
        None
    }
}

fn evaluate_on_row(expression: &TypedExpression, row: &Row) -> ValueResult {
    evaluate_expression(expression, row, &|_| panic!("an aggregate outside a measure"))
}

fn find_aggregates(expression: &TypedExpression) -> Vec<&TypedExpression> {
    match &expression.kind {
        ExpressionKind::Call(Operation::Aggregate(_), _) => vec![expression],
        ExpressionKind::Call(_, operands) => operands.iter().flat_map(find_aggregates).collect(),
        _ => Vec::new(),
    }
}

fn get_operand_name(aggregate: &TypedExpression) -> Name {
    Name::from_internal(format!("operand_{aggregate:p}"))
}

fn evaluate_aggregate(expression: &TypedExpression, members: &[RowState]) -> Value {
    let ExpressionKind::Call(Operation::Aggregate(kind), _) = &expression.kind else { panic!("not an aggregate") };
    let mut values: Vec<&Value> = members
        .iter()
        .filter_map(|member| member.row.get(&get_operand_name(expression)))
        .filter(|value| !value.is_null())
        .collect();
    values.sort_by(|a, b| a.compare(b));
    match kind {
        AggregateFunction::CountRows => Value::from_integer(members.len()),
        AggregateFunction::Count => Value::from_integer(values.len()),
        AggregateFunction::CountIf => Value::from_integer(values.iter().filter(|value| value.is_true()).count()),
        AggregateFunction::CountDistinct => Value::from_integer(values.chunk_by(|a, b| a == b).count()),
        _ if values.is_empty() => Value::Null,
        AggregateFunction::Sum => Value::Exact(values.iter().map(|value| value.as_decimal()).sum()),
        AggregateFunction::Min => values[0].clone(),
        AggregateFunction::Max => values[values.len() - 1].clone(),
    }
}

fn group_rows<'a>(rows: Vec<RowState>, by: impl Iterator<Item = &'a Name> + Clone) -> Vec<Vec<RowState>> {
    let mut groups: Vec<Vec<RowState>> = Vec::new();
    // Sorted by key. `Value` is not `Ord`, though values of one column are always comparable.
    let mut group_indexes: Vec<usize> = Vec::new();
    for state in rows {
        let compare_keys = |index: &usize| {
            let group_key = by.clone().map(|name| &groups[*index][0].row[name]);
            group_key.partial_cmp(by.clone().map(|name| &state.row[name])).unwrap()
        };
        match group_indexes.binary_search_by(compare_keys) {
            Ok(position) => groups[group_indexes[position]].push(state),
            Err(position) => {
                group_indexes.insert(position, groups.len());
                groups.push(vec![state]);
            }
        }
    }
    groups
}

impl Interpreter<'_> {
    /// Executes one step. A row for which `keep` returns false without a failure counts as filtered.
    fn retain_rows(
        &mut self,
        name: &str,
        kind: &str,
        policy: OnFailure,
        mut rows: Vec<RowState>,
        totals: &mut Counts,
        mut keep: impl FnMut(&mut StepContext, &mut RowState) -> bool,
    ) -> Vec<RowState> {
        let step =
            StepCounts { name: name.into(), kind: kind.into(), rows_in: rows.len() as u64, ..StepCounts::default() };
        let mut context = StepContext {
            policy,
            step,
            totals,
            quarantine: &mut self.report.quarantine,
            row_count_by_cause: BTreeMap::new(),
        };
        rows.retain_mut(|state| keep(&mut context, state));
        let step = StepCounts { rows_out: rows.len() as u64, ..context.step };
        context.totals.rows_filtered += step.rows_in - step.rows_out - step.rows_failed;
        if step.rows_out < step.rows_in || step.rows_warned > 0 || !matches!(kind, "match" | "target") {
            self.report.steps.push(step);
        }
        if !context.row_count_by_cause.is_empty() {
            self.failures
                .push(Failure::RowsFailed { step: name.into(), row_count_by_cause: context.row_count_by_cause });
        }
        rows
    }

    fn execute_steps(&mut self, steps: &[Step], dataset: &Dataset, totals: &mut Counts) -> Vec<RowState> {
        let build_state = |row: &Row| RowState {
            row: row.clone().into_iter().chain(self.parameters.clone()).collect(),
            id: row[&Name::from_internal("id")].clone(),
            is_warned: false,
        };
        let mut rows: Vec<RowState> = self.tables[&*dataset.name].iter().map(build_state).collect();
        totals.rows_in = rows.len() as u64;
        for step in steps {
            rows = self.execute_step(step, rows, totals);
        }
        rows
    }

    fn execute_step(&mut self, step: &Step, rows: Vec<RowState>, totals: &mut Counts) -> Vec<RowState> {
        let (name, kind, policy) = (&*step.name, step.kind, step.on_failure);
        let assign = |context: &mut StepContext, state: &mut RowState, assignments: &[(Name, &TypedExpression)]| {
            let mut is_warned = false;
            assignments.iter().all(|(name, expression)| {
                context
                    .apply_failure_policy(evaluate_on_row(expression, &state.row), state, &mut is_warned)
                    .map(|value| state.row.insert(name.clone(), value))
                    .is_some()
            })
        };
        match &step.action {
            Action::Filter(condition) => self.retain_rows(name, kind, policy, rows, totals, |context, state| {
                let outcome = evaluate_on_row(condition, &state.row);
                context
                    .apply_failure_policy(outcome.clone(), state, &mut false)
                    .is_some_and(|value| value.is_true() || outcome.is_err())
            }),
            Action::Assert(condition) => self.retain_rows(name, kind, policy, rows, totals, |context, state| {
                let outcome = evaluate_on_row(condition, &state.row)
                    .and_then(|value| if value.is_true() { Ok(value) } else { Err(Cause::AssertionFailed) });
                context.apply_failure_policy(outcome, state, &mut false).is_some()
            }),
            Action::Assign(assignments) => {
                let assignments: Vec<_> =
                    assignments.iter().map(|(name, expression)| (name.clone(), expression)).collect();
                self.retain_rows(name, kind, policy, rows, totals, |context, state| {
                    assign(context, state, &assignments)
                })
            }
            Action::Deduplicate { by, order } => {
                let keys: Vec<_> =
                    order.iter().map(|(expression, _)| (get_operand_name(expression), expression)).collect();
                let rows =
                    self.retain_rows(name, kind, policy, rows, totals, |context, state| assign(context, state, &keys));
                let compare = |a: &RowState, b: &RowState, (expression, direction): &(TypedExpression, Direction)| {
                    let (a, b) = (&a.row[&get_operand_name(expression)], &b.row[&get_operand_name(expression)]);
                    let is_reversed =
                        if a.is_null() || b.is_null() { direction.nulls_first } else { direction.descending };
                    if is_reversed { b.compare(a) } else { a.compare(b) }
                };
                let select_first = |group: Vec<RowState>| {
                    group
                        .into_iter()
                        .min_by(|a, b| order.iter().map(|key| compare(a, b, key)).fold(Ordering::Equal, Ordering::then))
                };
                let retained_rows: Vec<RowState> =
                    group_rows(rows, by.iter().map(|(name, _)| name)).into_iter().filter_map(select_first).collect();
                totals.rows_deduplicated += self.reduce_rows_out(retained_rows.len());
                retained_rows
            }
            Action::Lookup(lookup) => self.execute_lookup(step, lookup, rows, totals),
            Action::Aggregate { by, measures, .. } => {
                let operands = measures.iter().flat_map(|(_, expression)| find_aggregates(expression));
                let operands: Vec<_> = operands
                    .filter_map(|expression| {
                        if let ExpressionKind::Call(_, operands) = &expression.kind {
                            Some((get_operand_name(expression), operands.first()?))
                        } else {
                            None
                        }
                    })
                    .collect();
                let rows = self
                    .retain_rows(name, kind, policy, rows, totals, |context, state| assign(context, state, &operands));
                let groups = group_rows(rows, by.iter().map(|(name, _)| name));
                totals.rows_merged += self.reduce_rows_out(groups.len());
                let get_group_id = |members: &[RowState]| {
                    by.iter()
                        .find(|(name, _)| &**name == "id")
                        .map_or(Value::Null, |(name, _)| members[0].row[name].clone())
                };
                let rows = groups
                    .iter()
                    .map(|members| RowState {
                        row: members[0].row.clone(),
                        id: get_group_id(members),
                        is_warned: false,
                    })
                    .collect();
                let mut groups = groups.iter();
                let rows = self.retain_rows(name, kind, policy, rows, totals, |context, state| {
                    let (members, keys, mut is_warned) = (groups.next().unwrap(), state.row.clone(), false);
                    measures.iter().all(|(name, expression)| {
                        let outcome = evaluate_expression(expression, &keys, &|expression| {
                            evaluate_aggregate(expression, members)
                        });
                        context
                            .apply_failure_policy(outcome, state, &mut is_warned)
                            .map(|value| state.row.insert(name.clone(), value))
                            .is_some()
                    })
                });
                let (after, before) = (self.report.steps.pop().unwrap(), self.report.steps.last_mut().unwrap());
                (before.rows_out, before.rows_failed, before.rows_warned) =
                    (after.rows_out, before.rows_failed + after.rows_failed, before.rows_warned + after.rows_warned);
                rows
            }
        }
    }

    /// Sets `rows_out` of the last step to `row_count`, and returns the decrease.
    fn reduce_rows_out(&mut self, row_count: usize) -> u64 {
        std::mem::replace(&mut self.report.steps.last_mut().unwrap().rows_out, row_count as u64) - row_count as u64
    }

    fn execute_lookup(
        &mut self,
        step: &Step,
        lookup: &Lookup,
        rows: Vec<RowState>,
        totals: &mut Counts,
    ) -> Vec<RowState> {
        let (first_step_index, mut lookup_totals) = (self.report.steps.len(), Counts::default());
        let get_right_key = |state: &RowState| {
            lookup.key_pairs.iter().map(|(_, right)| evaluate_on_row(right, &state.row).unwrap()).collect::<Vec<_>>()
        };
        let lookup_rows =
            self.execute_steps(&lookup.steps, &self.rule.contract.lookups[lookup.input], &mut lookup_totals);
        let lookup_rows = self.retain_rows(
            &format!("{}.match", step.name),
            "match",
            step.on_failure,
            lookup_rows,
            &mut lookup_totals,
            |_, state| !get_right_key(state).iter().any(Value::is_null),
        );
        if lookup_rows.iter().any(|a| lookup_rows.iter().filter(|b| get_right_key(a) == get_right_key(b)).count() > 1) {
            self.failures.push(Failure::DuplicateKey { step: step.name.to_string() });
        }
        let rows = self.retain_rows(&step.name, step.kind, step.on_failure, rows, totals, |context, state| {
            let left_key: Vec<Value> =
                lookup.key_pairs.iter().map(|(left, _)| evaluate_on_row(left, &state.row).unwrap()).collect();
            let matched = lookup_rows.iter().find(|other| get_right_key(other) == left_key);
            state.row.extend(lookup.take.iter().map(|(name, right)| {
                (name.clone(), matched.map_or(Value::Null, |matched| evaluate_on_row(right, &matched.row).unwrap()))
            }));
            matched.is_some()
                || lookup.optional
                || context.apply_failure_policy(Err(Cause::NoMatch), state, &mut false).is_some()
        });
        self.report.steps[first_step_index..].rotate_right(1);
        rows
    }
}
