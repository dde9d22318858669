//! Lowers the logical plan of a rule that writes to stages. Each lookup table has its own, and an aggregate ends one.

use rulebound_core::{
    Dialect, Result,
    names::{Label, Name},
    types::DataType,
};
use rulebound_plan::{
    InputIndex, NodeIndex, Param, Sql, StepIndex,
    documents::{Cause, Contract, Effect, Pipeline, Stage},
    logical::{
        Aggregate, AggregateFunction, Constraint, LogicalPlan, Lookup, LookupTable, Node, OnFailure, Scan,
        TargetColumn, TypedExpression, ValidatedColumn, build_invalid_plan_error,
    },
};
use rulebound_sql::{Select, Source, mysql_row::RowColumn, stage};

use super::{
    casts,
    constraints::lower_constraints,
    dialect::infer_partial_stage_columns,
    expression::{Columns, lower_expression, lower_grouped_expression},
    fallible::FallibleTerm,
    graph::{ExpressionGraph, GraphNode, Term},
    grouping::Grouping,
    layers::{self, JoinInput},
    source,
    stage_builder::{FailurePolicy, StageBuilder},
    text::may_backtrack,
    transfer::{Transfer, lower_transfer},
};
use crate::bind::BoundRule;

/// A deeper query is split, and its inner layers fill a stage of partial results.
const MAX_LAYERS_PER_STAGE: usize = 12;

type TypedTerm<'g> = (Term<'g>, DataType);

struct PipelineBuilder<'a, 'g> {
    graph: &'g ExpressionGraph,
    plan: &'a LogicalPlan,
    contract: &'a Contract,
    bound: &'a BoundRule,
    retained_effects: &'g [Effect],
    stages: Vec<Stage>,
    queries: Vec<Sql>,
}

/// Returns one query for each stage.
pub fn lower_pipeline(
    plan: &LogicalPlan,
    contract: &Contract,
    bound: &BoundRule,
    retained_effects: &[Effect],
) -> Result<(Pipeline, Vec<Sql>)> {
    let graph = &ExpressionGraph::new(&bound.datasource);
    let mut builder =
        PipelineBuilder { graph, plan, contract, bound, retained_effects, stages: Vec::new(), queries: Vec::new() };
    let (mut rows, Node::Write { step, columns, .. }) = builder.lower_input_path(plan.get_root_index()?)? else {
        return Err(build_invalid_plan_error("the root of a rule with steps is not a write"));
    };
    let values = builder.lower_write(&mut rows, *step, columns)?;
    builder.finish_stage(&mut rows, values)?;
    Ok((Pipeline { steps: plan.list_reported_steps(), stages: builder.stages }, builder.queries))
}

impl<'a, 'g> PipelineBuilder<'a, 'g> {
    fn get_policy(&self, index: StepIndex) -> Result<FailurePolicy<'a>> {
        let step = self.plan.get_step(index)?;
        Ok(FailurePolicy {
            step: index,
            on_failure: step.on_failure,
            name: step.has_explicit_name.then_some(&step.name),
        })
    }

    /// Lowers the nodes that feed the node `last_index`, and returns that node with their rows.
    fn lower_input_path(&mut self, last_index: NodeIndex) -> Result<(StageBuilder<'g>, &'a Node)> {
        let (scan, path) = self.plan.trace_path(last_index)?;
        let [Node::Validate { step, columns, .. }, nodes @ .., last_node] = path.as_slice() else {
            return Err(build_invalid_plan_error(format!("the rows of input {} are not validated", scan.relation)));
        };
        let mut rows = self.lower_validated_scan(scan, *step, columns)?;
        let mut remaining_nodes = nodes;
        while let [node, later_nodes @ ..] = remaining_nodes {
            rows.uses_parameter |= self.plan.uses_parameter(node)?;
            self.lower_node(node, remaining_nodes, &mut rows)?;
            remaining_nodes = later_nodes;
        }
        Ok((rows, *last_node))
    }

    fn lower_validated_scan(
        &mut self,
        scan: &Scan,
        step: StepIndex,
        validated_columns: &[ValidatedColumn],
    ) -> Result<StageBuilder<'g>> {
        let (graph, table, policy) = (self.graph, self.bound.get_input(scan.relation)?, self.get_policy(step)?);
        let group_key = self.plan.group_key.as_ref().filter(|_| scan.relation == InputIndex::SOURCE);
        let (from, values) = if table.datasource == self.bound.datasource && group_key.is_none() {
            let values = table.columns.iter().map(|(field, column)| {
                let value = source::read_column(graph, column, field.ty);
                let source_row_value = source::to_source_row_value_or_stored(&value, column, field.ty);
                (value, source_row_value)
            });
            (Source::Relation(table.relation.clone()), values.collect())
        } else {
            let Transfer { query, columns, values } =
                lower_transfer(graph, table, (validated_columns, policy.on_failure), group_key, self.contract)?;
            let stage = Stage { columns, accounting: None, import: Some(scan.relation) };
            (self.add_stage(stage, &query, table.datasource.dialect), values)
        };
        let mut rows = StageBuilder::new(graph, from, self.plan.get_step(step)?.lookup, self.retained_effects);
        rows.retains_filtered_rows = self.contract.output.as_ref().is_some_and(|output| output.quarantines);
        rows.group = group_key.map(|_| graph.input(&stage::get_source_group_column()));
        for (((_, column), validated), (mut value, source_row_value)) in
            table.columns.iter().zip(validated_columns).zip(values)
        {
            let ValidatedColumn { name, constraints } = validated;
            if !self.contract.masked.contains(&(table.dataset.clone(), name.clone())) {
                rows.source_row_entries.push([graph.text(name), source_row_value]);
            }
            value.failures.extend(lower_constraints(constraints, value.term, column, &rows.columns)?);
            rows.assign_column(name, &value, policy);
        }
        Ok(rows)
    }

    /// Adds the stage that stores `values`, and returns it as a source.
    fn finish_stage(&mut self, rows: &mut StageBuilder<'g>, values: Vec<TypedTerm<'g>>) -> Result<Source> {
        let (mut layers, columns) = rows.finish(values)?;
        let mut from = rows.from.clone();
        while layers.len() > MAX_LAYERS_PER_STAGE {
            let query = layers::nest_layers(layers.drain(..MAX_LAYERS_PER_STAGE), from);
            let columns = infer_partial_stage_columns(&query, self.bound, &self.stages);
            from = self.add_stage(Stage { columns, accounting: None, import: None }, &query, self.graph.dialect);
        }
        let stage = Stage { columns, accounting: Some(rows.accounting.clone()), import: None };
        Ok(self.add_stage(stage, &layers::nest_layers(layers, from), self.graph.dialect))
    }

    fn add_stage(&mut self, stage: Stage, query: &Select, dialect: Dialect) -> Source {
        let index = rulebound_plan::StageIndex::from_usize(self.stages.len());
        self.stages.push(stage);
        self.queries.push(query.to_sql(dialect));
        Source::Stage(index)
    }

    fn lower_value(&self, expression: &TypedExpression, rows: &StageBuilder<'g>) -> Result<FallibleTerm<'g>> {
        if !(self.graph.lowering.has_regex_time_limit() && may_backtrack(expression)) {
            return lower_expression(self.graph, expression, &rows.columns);
        }
        // SQL evaluates the expression on every row, and a row that has already left must not fail the run.
        let mut columns = rows.columns.clone();
        for (name, _) in expression.list_typed_columns().into_iter().filter(|(_, ty)| ty.is_text()) {
            columns.insert(name.clone(), rows.null_if_inactive(rows.get_column(name)?).into());
        }
        lower_expression(self.graph, expression, &columns)
    }

    /// `remaining_nodes` starts with `node`.
    fn lower_node(&mut self, node: &Node, remaining_nodes: &[&Node], rows: &mut StageBuilder<'g>) -> Result<()> {
        match node {
            Node::Filter { step, condition, .. } => {
                let (policy, value) = (self.get_policy(*step)?, self.lower_value(condition, rows)?);
                let is_dropped = rows.apply_failure_policy(&value, policy, None).is_not_true();
                let is_warned = value.build_failure_condition().filter(|_| policy.on_failure == OnFailure::Warn);
                let is_dropped = is_warned.map_or(is_dropped, |is_warned| is_dropped.and(is_warned.is_not_true()));
                rows.add_outcome(is_dropped, Effect::Filter, Cause::Filtered, policy, None);
            }
            Node::Assert { step, condition, .. } => {
                let value = self
                    .lower_value(condition, rows)?
                    .and_then(|term| FallibleTerm::from(term).with_failure(term.is_not_true(), Cause::AssertionFailed));
                rows.apply_failure_policy(&value, self.get_policy(*step)?, condition.get_only_column());
            }
            Node::Project { step, assignments, .. } => {
                for (name, expression) in assignments {
                    rows.assign_column(name, &self.lower_value(expression, rows)?, self.get_policy(*step)?);
                }
            }
            Node::Deduplicate { step, by, order, .. } => {
                let (policy, mut sort_keys) = (self.get_policy(*step)?, Vec::new());
                for (expression, direction) in order {
                    let value = self.lower_value(expression, rows)?;
                    sort_keys.push((rows.apply_failure_policy(&value, policy, None), *direction));
                }
                rows.deduplicate(by, &sort_keys, policy)?;
            }
            Node::Lookup(lookup) => self.lower_lookup(lookup, rows)?,
            Node::Aggregate(aggregate) => {
                let window_value = self.lower_window_value(remaining_nodes, rows)?;
                self.lower_aggregate(aggregate, window_value, rows)?;
            }
            Node::WindowFilter { step, column, from, to, .. } => {
                let ty = self.get_target_type(column)?;
                let lower_bound =
                    |name: &Label| casts::cast_parameter(self.graph.param(Param::Named(name.clone())), ty);
                let (from, to, value) = (lower_bound(from), lower_bound(to), rows.get_column(column)?);
                let is_outside = value.lt(from).or(value.gt_eq(to));
                rows.add_outcome(is_outside, Effect::Filter, Cause::Filtered, self.get_policy(*step)?, Some(column));
            }
            Node::Scan(_)
            | Node::Validate { .. }
            | Node::LookupTable(_)
            | Node::Write { .. }
            | Node::Measure { .. } => {
                return Err(build_invalid_plan_error("a node that starts or ends a path is in the middle of one"));
            }
        }
        Ok(())
    }

    fn get_target_type(&self, name: &Name) -> Result<DataType> {
        let mut fields = self.contract.output.iter().flat_map(|output| &output.dataset.columns);
        let field = fields.find(|field| field.name == *name);
        Ok(field
            .ok_or_else(|| build_invalid_plan_error(format!("the target has no column `{name}`")))?
            .ty
            .without_length())
    }

    /// Returns the stage whose columns are the table's keys and then its values.
    fn lower_lookup_table(&mut self, index: NodeIndex) -> Result<(Source, &'a LookupTable)> {
        let (mut rows, Node::LookupTable(table)) = self.lower_input_path(index)? else {
            return Err(build_invalid_plan_error(format!("node {index} is not a lookup table")));
        };
        // The casts that give a key pair one type are lossless, and cannot fail.
        let mut values = Vec::new();
        for key in &table.keys {
            values.push((self.lower_value(key, &rows)?.term, key.ty));
        }
        let has_null_key = self.graph.disjunction(values.iter().map(|(key, _)| key.is_null()));
        rows.add_outcome(has_null_key, Effect::Filter, Cause::NullValue, self.get_policy(table.step)?, None);
        rows.require_unique(&values.iter().map(|(key, _)| *key).enumerate().collect::<Vec<_>>());
        for (_, value) in &table.values {
            values.push((self.lower_value(value, &rows)?.term, value.ty));
        }
        Ok((self.finish_stage(&mut rows, values)?, table))
    }

    fn lower_lookup(&mut self, lookup: &Lookup, rows: &mut StageBuilder<'g>) -> Result<()> {
        let (source, table) = self.lower_lookup_table(lookup.table)?;
        // Materialized, because a join condition cannot contain a window function, and is evaluated for each row pair.
        let keys = lookup.keys.iter().map(|key| Ok(self.lower_value(key, rows)?.term.materialize().id));
        let (join, keys): (_, Vec<_>) = (rows.joins.len(), keys.collect::<Result<_>>()?);
        let get_joined_column = |index| {
            self.graph.intern(GraphNode::Joined { join, column: stage::get_value_column(index), keys: keys.clone() })
        };
        if !lookup.is_optional {
            let matched_key = get_joined_column(0);
            let value = FallibleTerm::from(matched_key).with_failure(matched_key.is_null(), Cause::NoMatch);
            rows.apply_failure_policy(&value, self.get_policy(lookup.step)?, lookup.get_failed_column());
        }
        for (index, (name, _)) in (table.keys.len()..).zip(&table.values) {
            rows.columns.insert(name.clone(), get_joined_column(index).into());
        }
        rows.joins.push(JoinInput { source, keys });
        Ok(())
    }

    /// The value that a window filter among `later_nodes` will test, if the current columns determine it.
    fn lower_window_value(&self, later_nodes: &[&Node], rows: &StageBuilder<'g>) -> Result<Option<TypedTerm<'g>>> {
        let [nodes @ .., Node::WindowFilter { column, .. }] = later_nodes else { return Ok(None) };
        let mut determined = rows.columns.clone();
        for node in nodes {
            match node {
                Node::Project { assignments, .. } => {
                    for (name, expression) in assignments {
                        if expression.list_columns().iter().all(|input| determined.contains_key(*input)) {
                            let value = lower_expression(self.graph, expression, &determined)?;
                            determined.insert(name.clone(), value.null_on_failure().into());
                        } else {
                            determined.remove(name);
                        }
                    }
                }
                Node::Lookup(lookup) => {
                    if let Node::LookupTable(table) = self.plan.get_node(lookup.table)? {
                        determined.retain(|name, _| table.values.iter().all(|(added, _)| added != name));
                    }
                }
                Node::Aggregate(Aggregate { by, .. }) => {
                    determined.retain(|name, _| by.iter().any(|(key, _)| key == name))
                }
                Node::Filter { .. }
                | Node::Assert { .. }
                | Node::Deduplicate { .. }
                | Node::Scan(_)
                | Node::Validate { .. }
                | Node::LookupTable(_)
                | Node::WindowFilter { .. }
                | Node::Write { .. }
                | Node::Measure { .. } => {}
            }
        }
        determined.get(column).map(|value| Ok((value.term, self.get_target_type(column)?))).transpose()
    }

    fn lower_aggregate(
        &mut self,
        Aggregate { step, by, measures, origins, .. }: &Aggregate,
        window_value: Option<TypedTerm<'g>>,
        rows: &mut StageBuilder<'g>,
    ) -> Result<()> {
        let policy = self.get_policy(*step)?;
        let keys = by.iter().map(|(name, ty)| Ok((rows.get_column(name)?, *ty))).collect::<Result<_>>()?;
        let mut grouping = Grouping::new(self.graph, keys);
        let keys: Vec<Term> = (0..by.len()).map(|index| grouping.get_key(index)).collect();
        let key_columns: Columns = by.iter().zip(&keys).map(|((name, _), key)| (name.clone(), (*key).into())).collect();
        let mut measure_values = Vec::new();
        for (name, expression) in measures {
            measure_values.push(lower_grouped_expression(
                self.graph,
                expression,
                &key_columns,
                &mut |function, operand| {
                    let operand = operand.map(|operand| {
                        let value = self.lower_value(operand, rows)?;
                        Result::Ok((rows.apply_failure_policy(&value, policy, Some(name)), operand.ty))
                    });
                    Ok(grouping.add_aggregate(function, operand.transpose()?))
                },
            )?);
        }
        let group =
            rows.group.map(|group| grouping.add_aggregate(AggregateFunction::Min, Some((group, DataType::Bigint))));
        let mut inputs = grouping.list_inputs();
        rows.accounting.window_value = window_value.map(|_| stage::get_value_column(inputs.len()));
        inputs.extend(window_value);
        let groups = Select { active_rows_only: true, ..grouping.build_select(self.finish_stage(rows, inputs)?) };

        let StageBuilder { uses_parameter, retains_filtered_rows, .. } = *rows;
        *rows = StageBuilder::new(
            self.graph,
            layers::to_fenced_subquery(groups),
            rows.accounting.lookup,
            self.retained_effects,
        );
        (rows.uses_parameter, rows.retains_filtered_rows) = (uses_parameter, retains_filtered_rows);
        (rows.accounting.grouped_by, rows.group, rows.columns) = (Some(*step), group, key_columns);
        rows.mark_unique(keys.clone());
        let key_outputs = by.iter().map(|(name, ty)| (name, *ty));
        let outputs = key_outputs.chain(measures.iter().map(|(name, expression)| (name, expression.ty)));
        let values = keys.into_iter().chain(measure_values.iter().map(FallibleTerm::null_on_failure));
        for ((value, (name, ty)), origins) in values.zip(outputs).zip(origins) {
            rows.accounting.group_origins.insert(name.clone(), origins.clone());
            if origins.is_disjoint(&self.contract.masked) {
                rows.source_row_entries.push([self.graph.text(name), source::to_source_row_value(value, ty)]);
            }
        }
        for ((name, _), value) in measures.iter().zip(&measure_values) {
            rows.assign_column(name, value, policy);
        }
        Ok(())
    }

    /// Returns the values of the last stage.
    fn lower_write(
        &self,
        rows: &mut StageBuilder<'g>,
        step: StepIndex,
        columns: &[TargetColumn],
    ) -> Result<Vec<TypedTerm<'g>>> {
        let table = self.bound.tables.target.as_ref().ok_or_else(|| build_invalid_plan_error("no target is bound"))?;
        let (mut values, mut key) = (Vec::new(), Vec::new());
        for (index, (target, (_, column))) in columns.iter().zip(&table.columns).enumerate() {
            let term = rows.get_column(&target.name)?;
            let value =
                FallibleTerm { term, failures: lower_constraints(&target.constraints, term, column, &rows.columns)? };
            let policy = FailurePolicy { on_failure: target.on_failure, ..self.get_policy(step)? };
            let term = rows.assign_column(&target.name, &value, policy);
            key.extend(target.is_key.then_some((index, term)));
            let bounded_type = target.constraints.iter().find_map(|constraint| match constraint {
                Constraint::MaxChars(length @ 1..) => Some(DataType::Varchar(*length)),
                _ => None,
            });
            values.push((term, RowColumn { ty: bounded_type.unwrap_or(target.ty), is_key: target.is_key }));
        }
        rows.require_unique(&key);
        Ok(self.graph.lowering.convert_for_stage(values))
    }
}
