//! Lowers all the measurements of a quality rule to one query, which scans the source once.
//!
//! A row on which a check cannot be evaluated counts as a violation, or makes the check's aggregate NULL.

use rulebound_core::{Result, types::DataType};
use rulebound_plan::{
    NodeIndex, Param, Sql,
    logical::{AggregateFunction, LogicalPlan, Measurement, Metric, Node, TypedExpression, build_invalid_plan_error},
};
use rulebound_sql::{Op, Source, stage};

use super::{
    casts::cast_to_text,
    expression::{Columns, get_column, lower_expression, lower_grouped_expression},
    fallible::FallibleTerm,
    graph::{ExpressionGraph, GraphNode, Term},
    grouping::Grouping,
    layers::{JoinInput, build_layers, name_value_columns, nest_layers, to_fenced_subquery},
    source,
};
use crate::bind::BoundRule;

struct MeasurementBuilder<'a, 'g> {
    graph: &'g ExpressionGraph,
    plan: &'a LogicalPlan,
    bound: &'a BoundRule,
    columns: Columns<'g>,
    joins: Vec<JoinInput>,
    grouping: Grouping<'g>,
}

/// The query's first column is the row count, and each other is one measurement, as text.
pub fn lower_measurements(plan: &LogicalPlan, bound: &BoundRule) -> Result<Sql> {
    let (scan, path) = plan.trace_path(plan.get_root_index()?)?;
    let [Node::Measure { measurements, .. }] = path.as_slice() else {
        return Err(build_invalid_plan_error("the root of a quality rule is not a measure of a scan"));
    };
    let (graph, table) = (&ExpressionGraph::new(&bound.datasource), bound.get_input(scan.relation)?);
    let (columns, grouping) = (source::read_columns(graph, table), Grouping::new(graph, Vec::new()));
    let mut builder = MeasurementBuilder { graph, plan, bound, columns, joins: Vec::new(), grouping };
    let mut results = vec![builder.grouping.add_aggregate(AggregateFunction::CountRows, None).convert(DataType::Text)];
    for measurement in measurements {
        results.push(builder.lower_measurement(measurement)?);
    }
    let inputs = name_value_columns(builder.grouping.list_inputs().into_iter().map(|(term, _)| term));
    let rows = nest_layers(build_layers(graph, &inputs, &builder.joins)?, Source::Relation(table.relation.clone()));
    let totals = builder.grouping.build_select(Source::Query(Box::new(rows)));
    let query = nest_layers(build_layers(graph, &name_value_columns(results), &[])?, to_fenced_subquery(totals));
    Ok(query.to_sql(graph.dialect))
}

impl<'g> MeasurementBuilder<'_, 'g> {
    fn lower_value(&self, expression: &TypedExpression) -> Result<FallibleTerm<'g>> {
        lower_expression(self.graph, expression, &self.columns)
    }

    fn count_if(&mut self, condition: Term<'g>) -> Term<'g> {
        self.grouping.add_aggregate(AggregateFunction::CountIf, Some((condition, DataType::Boolean)))
    }

    fn lower_measurement(&mut self, Measurement { when, metric }: &Measurement<NodeIndex>) -> Result<Term<'g>> {
        let graph = self.graph;
        let always = Ok(graph.boolean(true).into());
        let when = when.as_ref().map_or(always, |condition| self.lower_value(condition))?;
        let is_selected = when.null_on_failure().is_true();
        let count_violations = |builder: &mut Self, is_violation: Term<'g>| {
            let conditions = when.build_failure_condition().into_iter().chain([is_selected.and(is_violation)]);
            builder.count_if(graph.disjunction(conditions)).convert(DataType::Text)
        };
        let has_failure =
            |key: &[FallibleTerm<'g>]| graph.disjunction(key.iter().filter_map(FallibleTerm::build_failure_condition));
        let has_no_null =
            |key: &[FallibleTerm<'g>]| graph.conjunction(key.iter().map(|value| value.term.is_not_null()));
        // The conditions under which a row has no operand for an aggregate.
        let mut operand_failures = Vec::new();
        let (result, ty) = match metric {
            Metric::Violations(condition) => {
                let is_violation = self.lower_value(condition)?.null_on_failure().is_not_true();
                return Ok(count_violations(self, is_violation));
            }
            Metric::Duplicates(names) => {
                let key: Vec<_> =
                    names.iter().map(|name| get_column(&self.columns, name).cloned()).collect::<Result<_>>()?;
                let partition = key.iter().map(FallibleTerm::null_on_failure).chain([is_selected]);
                let key_count = graph.apply(Op::CountOverPartition, partition.map(Term::materialize));
                return Ok(count_violations(self, has_failure(&key).or(has_no_null(&key).and(key_count.gt(1)))));
            }
            Metric::Orphans { input, key_pairs } => {
                let key: Vec<_> = key_pairs.iter().map(|(left, _)| self.lower_value(left)).collect::<Result<_>>()?;
                let matched_key = self.join_distinct_keys(*input, key_pairs, &key)?;
                return Ok(count_violations(self, has_failure(&key).or(has_no_null(&key).and(matched_key.is_null()))));
            }
            Metric::RowCount => (self.count_if(is_selected), DataType::Bigint),
            Metric::Freshness(column) => {
                let value = self.lower_value(column)?;
                operand_failures.extend(value.build_failure_condition());
                let now = graph.param(Param::Now).cast(DataType::Timestamp);
                // One row far in the future would hide a stale feed. One day allows for local times.
                let tomorrow = graph.lowering.add_days(now, graph.number(1), DataType::Timestamp);
                let candidate = value.term.null_unless(is_selected.and(value.term.lt_eq(tomorrow)));
                let latest = self.grouping.add_aggregate(AggregateFunction::Max, Some((candidate, column.ty)));
                (graph.lowering.to_epoch_seconds(now).minus(graph.lowering.to_epoch_seconds(latest)), DataType::Bigint)
            }
            Metric::Value(expression) => {
                let value = lower_grouped_expression(graph, expression, &Columns::new(), &mut |function, operand| {
                    let Some(operand) = operand else { return Ok(self.count_if(is_selected)) };
                    let value = self.lower_value(operand)?;
                    operand_failures.extend(value.build_failure_condition());
                    Ok(self.grouping.add_aggregate(function, Some((value.term.null_unless(is_selected), operand.ty))))
                })?;
                (value.null_on_failure(), expression.ty)
            }
        };
        let text = cast_to_text(result, ty);
        let mut failures: Vec<Term> = operand_failures.into_iter().map(|failed| failed.and(when.term)).collect();
        failures.extend(when.build_failure_condition());
        Ok(if failures.is_empty() { text } else { text.null_unless(self.count_if(graph.disjunction(failures)).eq(0)) })
    }

    /// Left-joins the distinct keys of the scan `input`, and returns the first column of the matched key.
    fn join_distinct_keys(
        &mut self,
        input: NodeIndex,
        key_pairs: &[(TypedExpression, TypedExpression)],
        left_key: &[FallibleTerm<'g>],
    ) -> Result<Term<'g>> {
        let (graph, table) = (self.graph, self.bound.get_input(self.plan.trace_path(input)?.0.relation)?);
        let columns = source::read_columns(graph, table);
        let right_key = key_pairs
            .iter()
            .map(|(_, right)| Ok((lower_expression(graph, right, &columns)?.null_on_failure(), right.ty)));
        let right_key: Vec<_> = right_key.collect::<Result<_>>()?;
        let outputs = name_value_columns(right_key.iter().map(|(term, _)| *term));
        let rows = nest_layers(build_layers(graph, &outputs, &[])?, Source::Relation(table.relation.clone()));
        let source = to_fenced_subquery(Grouping::new(graph, right_key).build_select(Source::Query(Box::new(rows))));
        let (join, keys): (_, Vec<_>) = (self.joins.len(), left_key.iter().map(|value| value.term.id).collect());
        self.joins.push(JoinInput { source, keys: keys.clone() });
        Ok(graph.intern(GraphNode::Joined { join, column: stage::get_value_column(0), keys }))
    }
}
