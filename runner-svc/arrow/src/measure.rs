//! Measures the checks of a quality rule in one pass over its source.
//!
//! A row on which a check cannot be evaluated counts as a violation, or leaves the check without a value.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, Int64Array, RecordBatch},
    buffer::BooleanBuffer,
    datatypes::{DataType as ArrowType, Int64Type},
};
use futures_util::{StreamExt, TryStreamExt};
use rulebound_core::{Result, names::Name, types::DataType};
use rulebound_kernels::{
    Arguments, Expression, FallibleArray, Representation, ScannedBatch, ValueFormatter, calendar::MICROSECONDS_PER_DAY,
};
use rulebound_plan::{
    InputIndex, NodeIndex,
    documents::Cause,
    logical::{LogicalPlan, Measurement, Metric, Node, Scan, TypedExpression, build_invalid_plan_error},
};

use crate::{
    batches::{BatchStream, ScanStream, build_batch, filter_batch, find_true_rows, find_valid_rows, get_column},
    errors::build_internal_error,
    operators::{
        aggregate::{Reduction, TotalAccumulator},
        keys::KeyBoundaries,
        lookup::JoinTable,
        sort::{SortKey, sort_rows},
    },
    physical::expressions::{AggregateMethod, build_column, build_true, replace_leaves},
    resources::{RunContext, Spool},
};

pub struct MeasurePlan {
    source: Scan,
    checks: Vec<CheckPlan>,
}

struct CheckPlan {
    when: Expression,
    metric: MetricPlan,
}

enum MetricPlan {
    RowCount,
    Violations(Expression),
    Duplicates(Vec<Expression>),
    Orphans {
        key: Vec<Expression>,
        reference: Arc<Reference>,
    },
    Freshness(Expression, DataType),
    /// `total` reads the value of each aggregate as a column named by its index.
    Value {
        aggregates: Vec<(Option<Reduction>, Expression, ArrowType)>,
        total: Expression,
        ty: DataType,
    },
}

struct Reference {
    scan: Scan,
    key: Vec<Expression>,
    key_types: Vec<ArrowType>,
}

/// The state of each check.
pub struct Measurements {
    context: RunContext,
    plan: Arc<MeasurePlan>,
    /// When the run began, in microseconds.
    now: i64,
    pub row_count: u64,
    states: Vec<CheckState>,
}

struct CheckState {
    /// The rows that a check counts, or on which it could not be evaluated.
    row_count: u64,
    selected_row_count: u64,
    latest: Option<i64>,
    /// One for each aggregate, or for the key.
    operands: Vec<OperandState>,
}

enum OperandState {
    Total(TotalAccumulator),
    /// The rows that have no NULL.
    Keys(Spool),
}

impl MeasurePlan {
    pub fn build(logical: &LogicalPlan, arguments: &Arguments) -> Result<Self> {
        let (source, path) = logical.trace_path(logical.get_root_index()?)?;
        let [Node::Measure { measurements, .. }] = path.as_slice() else {
            return Err(build_invalid_plan_error("the root of a quality rule is not a measure of a scan"));
        };
        let plan_check = |Measurement { when, metric }: &Measurement<NodeIndex>| {
            let when = Expression::compile(&when.clone().unwrap_or_else(build_true), arguments)?;
            Ok(CheckPlan { when, metric: plan_metric(metric, (logical, source), arguments)? })
        };
        Ok(Self { source: source.clone(), checks: measurements.iter().map(plan_check).collect::<Result<_>>()? })
    }

    /// Each `references` check by its index, with the input that it reads.
    pub fn list_references(&self) -> Vec<(usize, InputIndex)> {
        let references = self.checks.iter().enumerate().filter_map(|(index, check)| match &check.metric {
            MetricPlan::Orphans { reference, .. } => Some((index, reference.scan.relation)),
            _ => None,
        });
        references.collect()
    }
}

fn get_arrow_type(expression: &TypedExpression) -> ArrowType {
    Representation::from_type(expression.ty).get_arrow_type()
}

fn plan_metric(
    metric: &Metric<NodeIndex>,
    (logical, source): (&LogicalPlan, &Scan),
    arguments: &Arguments,
) -> Result<MetricPlan> {
    let compile = |expression: &TypedExpression| Expression::compile(expression, arguments);
    Ok(match metric {
        Metric::RowCount => MetricPlan::RowCount,
        Metric::Violations(condition) => MetricPlan::Violations(compile(condition)?),
        Metric::Duplicates(names) => {
            let columns = source.columns.iter().filter(|(name, _)| names.contains(name));
            MetricPlan::Duplicates(
                columns.map(|(name, ty)| compile(&build_column(name.clone(), *ty))).collect::<Result<_>>()?,
            )
        }
        Metric::Orphans { input, key_pairs } => MetricPlan::Orphans {
            key: key_pairs.iter().map(|(own, _)| compile(own)).collect::<Result<_>>()?,
            reference: Arc::new(Reference {
                scan: logical.trace_path(*input)?.0.clone(),
                key: key_pairs.iter().map(|(_, referenced)| compile(referenced)).collect::<Result<_>>()?,
                key_types: key_pairs.iter().map(|(_, referenced)| get_arrow_type(referenced)).collect(),
            }),
        },
        Metric::Freshness(value) => MetricPlan::Freshness(compile(value)?, value.ty),
        Metric::Value(expression) => {
            let mut aggregates = Vec::new();
            let total = replace_leaves(expression, &mut |call| {
                let (reduction, operand) = match AggregateMethod::from_call(call)? {
                    AggregateMethod::Reduce(reduction, operand) => (Some(reduction), operand),
                    AggregateMethod::CountDistinct(operand) => (None, operand),
                };
                aggregates.push((reduction, compile(&operand)?, get_arrow_type(&operand)));
                Ok(build_column(Name::from_internal((aggregates.len() - 1).to_string()), call.ty))
            })?;
            MetricPlan::Value { aggregates, total: compile(&total)?, ty: expression.ty }
        }
    })
}

/// The columns of a batch by name. A misfit fails where it is used.
struct NamedColumns<'a> {
    scan: &'a Scan,
    columns: Vec<FallibleArray>,
    row_count: usize,
}

impl<'a> NamedColumns<'a> {
    fn new(scan: &'a Scan, ScannedBatch { row_count, columns }: ScannedBatch) -> Self {
        let columns = columns.into_iter().map(|column| {
            let list_failures =
                |_| (0..row_count).map(|row| column.is_misfit(row).then_some(Cause::DoesNotFit)).collect();
            FallibleArray { failures: column.stored_text.as_ref().map(list_failures), values: column.values }
        });
        Self { scan, columns: columns.collect(), row_count }
    }

    /// Also returns the rows on which it fails.
    fn evaluate_expression(&self, expression: &Expression) -> Result<(ArrayRef, BooleanBuffer)> {
        let value = expression.evaluate(self.row_count, &|name| {
            let column = self.scan.columns.iter().zip(&self.columns).find(|((own_name, _), _)| own_name == name);
            Ok(column.ok_or_else(|| build_invalid_plan_error(format!("column `{name}` is not in scope")))?.1.clone())
        })?;
        let has_failed = value.failures.map(|failures| failures.iter().map(Option::is_some).collect());
        Ok((value.values, has_failed.unwrap_or_else(|| BooleanBuffer::new_unset(self.row_count))))
    }

    /// Returns the keys of the `selected` rows that have no NULL, and the rows on which the key fails.
    fn evaluate_key(&self, key: &[Expression], selected: &BooleanBuffer) -> Result<(RecordBatch, BooleanBuffer)> {
        let (mut columns, mut has_key, mut has_failed) =
            (Vec::new(), selected.clone(), BooleanBuffer::new_unset(self.row_count));
        for expression in key {
            let (values, failed_rows) = self.evaluate_expression(expression)?;
            (has_key, has_failed) = (&has_key & &find_valid_rows(&values), &has_failed | &failed_rows);
            columns.push(values);
        }
        Ok((filter_batch(&build_batch(columns, self.row_count)?, has_key)?, has_failed))
    }
}

impl Measurements {
    /// `now` is when the run began, in microseconds.
    pub async fn scan_source(
        context: RunContext,
        plan: Arc<MeasurePlan>,
        now: i64,
        mut input: ScanStream,
    ) -> Result<Self> {
        let create_state = |check: &CheckPlan| {
            let operands = match &check.metric {
                MetricPlan::RowCount | MetricPlan::Violations(_) | MetricPlan::Freshness(..) => Vec::new(),
                MetricPlan::Duplicates(_) | MetricPlan::Orphans { .. } => {
                    vec![OperandState::Keys(Spool::new(&context))]
                }
                MetricPlan::Value { aggregates, .. } => {
                    let states = aggregates.iter().map(|(reduction, _, ty)| match reduction {
                        Some(reduction) => TotalAccumulator::new(*reduction, ty).map(OperandState::Total),
                        None => Ok(OperandState::Keys(Spool::new(&context))),
                    });
                    states.collect::<Result<_>>()?
                }
            };
            Ok(CheckState { row_count: 0, selected_row_count: 0, latest: None, operands })
        };
        let (mut states, mut row_count) = (plan.checks.iter().map(create_state).collect::<Result<Vec<_>>>()?, 0);
        while let Some(batch) = input.try_next().await? {
            row_count += batch.row_count as u64;
            let columns = NamedColumns::new(&plan.source, batch);
            plan.checks.iter().zip(&mut states).try_for_each(|(check, state)| state.add_rows(check, &columns, now))?;
        }
        Ok(Self { context, plan, now, row_count, states })
    }

    /// Completes the `references` check at `index`.
    pub async fn scan_reference(mut self, index: usize, input: ScanStream) -> Result<Self> {
        let (Some(CheckPlan { metric: MetricPlan::Orphans { reference, .. }, .. }), Some(state)) =
            (self.plan.checks.get(index), self.states.get_mut(index))
        else {
            return Err(build_internal_error(format!("check {index} has no reference")));
        };
        let (shared, key_count) = (reference.clone(), reference.key.len());
        let referenced_keys = input.map(move |batch| {
            let columns = NamedColumns::new(&shared.scan, batch?);
            Ok(columns.evaluate_key(&shared.key, &BooleanBuffer::new_set(columns.row_count))?.0)
        });
        let table = JoinTable::build(&self.context, referenced_keys.boxed(), &reference.key_types, key_count).await?;
        let keys = state.take_keys()?;
        let mut joined = table.join_rows(&self.context, keys, &Vec::from_iter(0..key_count)).await?;
        while let Some(batch) = joined.try_next().await? {
            state.row_count +=
                (batch.num_rows() - find_true_rows(get_column(&batch, key_count)?)?.count_set_bits()) as u64;
        }
        Ok(self)
    }

    /// Returns the value of each check as text.
    pub async fn compute_values(self) -> Result<Vec<Option<String>>> {
        let mut values = Vec::new();
        for (check, mut state) in self.plan.checks.iter().zip(self.states) {
            values.push(match &check.metric {
                MetricPlan::Violations(_) | MetricPlan::Orphans { .. } => Some(state.row_count.to_string()),
                MetricPlan::Duplicates(key) => {
                    let (row_count, keys) = count_keys(&self.context, state.take_keys()?, key.len()).await?;
                    Some((state.row_count + row_count - (keys.key_count - keys.repeated_key_count)).to_string())
                }
                MetricPlan::RowCount | MetricPlan::Freshness(..) | MetricPlan::Value { .. } if state.row_count > 0 => {
                    None
                }
                MetricPlan::RowCount => Some(state.selected_row_count.to_string()),
                MetricPlan::Freshness(..) => state
                    .latest
                    .map(|latest| (self.now.div_euclid(1_000_000) - latest.div_euclid(1_000_000)).to_string()),
                MetricPlan::Value { total, ty, .. } => compute_total(&self.context, state.operands, total, *ty).await?,
            });
        }
        Ok(values)
    }
}

impl CheckState {
    fn take_keys(&mut self) -> Result<BatchStream> {
        match self.operands.pop() {
            Some(OperandState::Keys(keys)) => Ok(keys.read_batches()),
            Some(OperandState::Total(_)) | None => Err(build_internal_error("a check has no keys")),
        }
    }

    fn add_rows(&mut self, CheckPlan { when, metric }: &CheckPlan, columns: &NamedColumns, now: i64) -> Result<()> {
        let (when, when_failures) = columns.evaluate_expression(when)?;
        let selected = find_true_rows(&when)?;
        let mut counted_rows = BooleanBuffer::new_unset(columns.row_count);
        match metric {
            MetricPlan::RowCount => self.selected_row_count += selected.count_set_bits() as u64,
            MetricPlan::Violations(condition) => {
                counted_rows = !&find_true_rows(&columns.evaluate_expression(condition)?.0)?
            }
            MetricPlan::Duplicates(key) | MetricPlan::Orphans { key, .. } => {
                for operand in &mut self.operands {
                    counted_rows = operand.add_rows(key, columns, &selected)?;
                }
            }
            MetricPlan::Freshness(value, ty) => {
                let values;
                (values, counted_rows) = columns.evaluate_expression(value)?;
                let values = values
                    .as_primitive_opt::<Int64Type>()
                    .ok_or_else(|| build_internal_error("a time is not an integer"))?;
                let unit = if *ty == DataType::Date { MICROSECONDS_PER_DAY } else { 1 };
                let times = values
                    .iter()
                    .zip(&selected)
                    .filter_map(|(value, is_selected)| Some(value.filter(|_| is_selected)? * unit));
                // One row far in the future would hide a stale feed. One day allows for local times.
                self.latest = self.latest.max(times.filter(|time| *time <= now + MICROSECONDS_PER_DAY).max());
            }
            MetricPlan::Value { aggregates, .. } => {
                for ((_, expression, _), operand) in aggregates.iter().zip(&mut self.operands) {
                    counted_rows =
                        &counted_rows | &operand.add_rows(std::slice::from_ref(expression), columns, &selected)?;
                }
            }
        }
        self.row_count += (&(&counted_rows & &selected) | &when_failures).count_set_bits() as u64;
        Ok(())
    }
}

impl OperandState {
    /// Returns the rows on which an expression fails.
    fn add_rows(
        &mut self,
        expressions: &[Expression],
        columns: &NamedColumns,
        selected: &BooleanBuffer,
    ) -> Result<BooleanBuffer> {
        let (values, failed_rows) = columns.evaluate_key(expressions, selected)?;
        match self {
            Self::Total(accumulator) => accumulator.add_values(get_column(&values, 0)?.clone())?,
            Self::Keys(keys) => keys.append_batch(values)?,
        }
        Ok(failed_rows)
    }
}

/// Also returns the number of rows.
async fn count_keys(context: &RunContext, keys: BatchStream, column_count: usize) -> Result<(u64, KeyBoundaries)> {
    let columns = Vec::from_iter(0..column_count);
    let mut sorted = sort_rows(context, keys, &SortKey::from_columns(&columns)).await?;
    let (mut boundaries, mut row_count) = (KeyBoundaries::new(&columns), 0);
    while let Some(batch) = sorted.try_next().await? {
        row_count += boundaries.find_first_rows(&batch)?.len() as u64;
    }
    Ok((row_count, boundaries))
}

async fn compute_total(
    context: &RunContext,
    operands: Vec<OperandState>,
    total: &Expression,
    ty: DataType,
) -> Result<Option<String>> {
    let mut aggregates: Vec<ArrayRef> = Vec::new();
    for operand in operands {
        aggregates.push(match operand {
            OperandState::Total(mut accumulator) => accumulator.compute_total()?,
            OperandState::Keys(keys) => {
                let (_, boundaries) = count_keys(context, keys.read_batches(), 1).await?;
                Arc::new(Int64Array::from_value(boundaries.key_count.cast_signed(), 1))
            }
        });
    }
    let value = total.evaluate(1, &|name| {
        let aggregate = name.parse().ok().and_then(|index: usize| aggregates.get(index));
        Ok(aggregate.ok_or_else(|| build_internal_error("an aggregate has no value"))?.clone().into())
    })?;
    let mut text = String::new();
    Ok(ValueFormatter::new(&value.values, ty)?.append_value(0, &mut text).then_some(text))
}
