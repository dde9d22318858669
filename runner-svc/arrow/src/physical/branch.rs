//! Plans the path of one input's rows, from its scan to the target or to a lookup's table.

use std::collections::BTreeSet;

use arrow::compute::SortOptions;
use rulebound_core::{Result, names::Name, types::DataType};
use rulebound_kernels::Representation;
use rulebound_plan::{
    InputIndex, NodeIndex, StageIndex, StepIndex,
    documents::{Cause, StageAccounting},
    logical::{
        Aggregate, Direction, ExpressionKind, LogicFunction, Lookup, LookupTable, Node, OnFailure, Scan, TargetColumn,
        TypedExpression, ValidatedColumn, build_invalid_plan_error,
    },
};

use super::{
    Branch, FailureHandling, Operator, PlanOptions, RowOperation, Slot, SourceRowEntry, StagePlan,
    expressions::{AggregateMethod, build_condition, build_is_outside_window, build_value_if, replace_leaves},
    stage::StageBuilder,
};
use crate::operators::aggregate::Reduction;

struct BranchBuilder<'a> {
    options: &'a PlanOptions<'a>,
    /// The branch's stages after the current one.
    later_stages: std::vec::IntoIter<(StageIndex, &'a StageAccounting)>,
    has_window: bool,
    stage: StageBuilder<'a>,
    stage_inputs: Vec<Slot>,
    finished_stages: Vec<StagePlan>,
}

/// The slots and types of a branch's output, and the indexes of its key.
type BranchOutputs = (Vec<(Slot, DataType)>, Vec<usize>);

pub fn plan_branch<'a>(options: &'a PlanOptions<'a>, last_index: NodeIndex) -> Result<Branch> {
    let (scan, path) = options.logical.trace_path(last_index)?;
    let [Node::Validate { step, columns, .. }, nodes @ .., last_node] = path.as_slice() else {
        return Err(build_invalid_plan_error(format!("the rows of input {} are not validated", scan.relation)));
    };
    let lookup = options.logical.get_step(*step)?.lookup;
    let stages = (0..).map(StageIndex).zip(&options.pipeline.stages);
    let stages = stages.filter_map(|(index, stage)| {
        Some((index, stage.accounting.as_ref().filter(|accounting| accounting.lookup == lookup)?))
    });
    let mut later_stages = stages.collect::<Vec<_>>().into_iter();
    let has_window = matches!(nodes.last(), Some(Node::WindowFilter { .. }));
    let stage = start_stage(options, later_stages.next(), has_window)?;
    let mut builder = BranchBuilder {
        options,
        later_stages,
        has_window,
        stage,
        stage_inputs: Vec::new(),
        finished_stages: Vec::new(),
    };
    let scanned_slots = builder.plan_validated_scan(scan, *step, columns)?;
    let mut remaining_nodes = nodes;
    while let [node, later_nodes @ ..] = remaining_nodes {
        builder.plan_node(node, remaining_nodes)?;
        remaining_nodes = later_nodes;
    }
    let (outputs, key_columns) = match last_node {
        Node::Write { step, columns, .. } => builder.plan_write(*step, columns)?,
        Node::LookupTable(table) => builder.plan_lookup_table(table)?,
        _ => return Err(build_invalid_plan_error(format!("node {last_index} does not end a path"))),
    };
    let output_types = outputs.iter().map(|(_, ty)| Representation::from_type(*ty).get_arrow_type()).collect();
    let outputs: Vec<Slot> = outputs.into_iter().map(|(slot, _)| slot).collect();
    builder.stage.end_segment(None, outputs.clone(), &[]);
    let (mut stages, counts_window) = (builder.finished_stages, has_window && builder.stage.can_reject_rows());
    stages.push(builder.stage.finish_stage(builder.stage_inputs, counts_window));
    Ok(Branch { input: scan.relation, scanned_slots, stages, outputs, output_types, key_columns })
}

fn start_stage<'a>(
    options: &'a PlanOptions<'a>,
    accounting: Option<(StageIndex, &'a StageAccounting)>,
    has_window: bool,
) -> Result<StageBuilder<'a>> {
    let mut stage =
        StageBuilder::new(options, accounting.ok_or_else(|| build_invalid_plan_error("it has too few stages"))?);
    stage.carries_left_rows = has_window && stage.can_reject_rows();
    Ok(stage)
}

impl<'a> BranchBuilder<'a> {
    fn get_policy(&self, step: StepIndex) -> Result<(StepIndex, OnFailure)> {
        Ok((step, self.options.logical.get_step(step)?.on_failure))
    }

    /// Returns the slot with the values of `resolved`, whose failures belong to `step` and `column`.
    fn plan_value(
        &mut self,
        resolved: &TypedExpression,
        step: StepIndex,
        column: Option<&'a Name>,
        causes: Vec<Cause>,
    ) -> Result<Slot> {
        let on_failure = self.stage.plan_failures(self.get_policy(step)?, column, causes)?;
        self.stage.add_compute(resolved, on_failure)
    }

    fn plan_expression(
        &mut self,
        expression: &TypedExpression,
        step: StepIndex,
        column: Option<&'a Name>,
    ) -> Result<Slot> {
        self.plan_value(&self.stage.resolve_columns(expression)?, step, column, expression.list_causes())
    }

    /// For a key or value of a lookup, whose casts are lossless.
    fn plan_lossless_values<'e>(&mut self, values: impl IntoIterator<Item = &'e TypedExpression>) -> Result<Vec<Slot>> {
        let values = values.into_iter();
        values
            .map(|value| self.stage.add_compute(&self.stage.resolve_columns(value)?, FailureHandling::Exit(Vec::new())))
            .collect()
    }

    /// Makes the rows leave in which `resolved`, which cannot fail, is not true.
    fn plan_exit_unless(
        &mut self,
        resolved: &TypedExpression,
        step: StepIndex,
        column: Option<&'a Name>,
        cause: Cause,
    ) -> Result<()> {
        let (condition, exit) = (self.stage.bind_expression(resolved)?, self.stage.find_exit(step, column, cause)?);
        self.stage.add_operation(RowOperation::Filter {
            condition,
            on_failure: FailureHandling::Exit(Vec::new()),
            exit,
        });
        Ok(())
    }

    fn plan_assertion(
        &mut self,
        resolved: &TypedExpression,
        step: StepIndex,
        column: Option<&'a Name>,
        cause: Cause,
    ) -> Result<()> {
        let causes = resolved.list_causes().into_iter().chain([cause]);
        let (condition, on_failure) =
            (self.stage.bind_expression(resolved)?, self.stage.plan_failures(self.get_policy(step)?, column, causes)?);
        self.stage.add_operation(RowOperation::Assert { condition, cause, on_failure });
        Ok(())
    }

    fn plan_validated_scan(
        &mut self,
        scan: &'a Scan,
        step: StepIndex,
        columns: &'a [ValidatedColumn],
    ) -> Result<Vec<[Slot; 2]>> {
        let (contract, policy, input_index) = (self.options.contract, self.get_policy(step)?, scan.relation.as_usize());
        let input = contract.list_inputs().zip(&self.options.inputs).nth(input_index);
        let (dataset, input) =
            input.ok_or_else(|| build_invalid_plan_error(format!("input {input_index} is not bound")))?;
        let has_group = self.options.has_groups && scan.relation == InputIndex::SOURCE;
        let types = scan.columns.iter().map(|(_, ty)| *ty).chain(has_group.then_some(DataType::Bigint));
        let slots: Vec<[Slot; 2]> = types.map(|ty| [ty, DataType::Text].map(|ty| self.stage.create_slot(ty))).collect();
        self.stage.end_input();
        self.stage.source_row.is_imported = input.is_imported;
        self.stage.source_row.group = slots.get(scan.columns.len()).map(|[group, _]| *group);
        for ((name, ty), [value, stored_text]) in scan.columns.iter().zip(slots.iter().copied()) {
            self.stage.scope.insert(name.clone(), value);
            if !contract.masked.contains(&(dataset.name.clone(), name.clone())) {
                self.stage.source_row.entries.push(SourceRowEntry {
                    name: name.clone(),
                    ty: *ty,
                    value,
                    stored_text: Some(stored_text),
                });
            }
        }
        for (((name, ty), column), [_, stored_text]) in scan.columns.iter().zip(columns).zip(&slots) {
            self.stage.add_value_check((name, *ty), Some(*stored_text), &column.constraints, policy)?;
        }
        // A later row can only be a misfit that has been warned of.
        self.stage.end_stored_text(|name| policy.1 == OnFailure::Warn || input.scaled_integer_columns.contains(name));
        self.stage.add_warning_count(step);
        Ok(slots)
    }

    /// `remaining_nodes` starts with `node`.
    fn plan_node(&mut self, node: &'a Node, remaining_nodes: &[&'a Node]) -> Result<()> {
        let step = match node {
            Node::Filter { step, condition, .. } => {
                let on_failure = self.stage.plan_failures(self.get_policy(*step)?, None, condition.list_causes())?;
                let condition = self.stage.bind_expression(&self.stage.resolve_columns(condition)?)?;
                let exit = self.stage.find_exit(*step, None, Cause::Filtered)?;
                self.stage.add_operation(RowOperation::Filter { condition, on_failure, exit });
                step
            }
            Node::Assert { step, condition, .. } => {
                let resolved = self.stage.resolve_columns(condition)?;
                self.plan_assertion(&resolved, *step, condition.get_only_column(), Cause::AssertionFailed)?;
                step
            }
            Node::Project { step, assignments, .. } => {
                for (name, expression) in assignments {
                    let slot = self.plan_expression(expression, *step, Some(name))?;
                    self.stage.scope.insert(name.clone(), slot);
                }
                step
            }
            Node::Deduplicate { step, by, order, .. } => return self.plan_deduplicate(*step, by, order),
            Node::Lookup(lookup) => self.plan_lookup(lookup).map(|()| &lookup.step)?,
            Node::Aggregate(aggregate) => self.plan_aggregate(aggregate, remaining_nodes).map(|()| &aggregate.step)?,
            Node::WindowFilter { step, column, .. } => {
                let is_outside = self.plan_window_test(remaining_nodes)?;
                let is_inside = build_condition(LogicFunction::Not, [is_outside.to_expression(DataType::Boolean)]);
                self.plan_exit_unless(&is_inside, *step, Some(column), Cause::Filtered)?;
                self.stage.add_window_count(is_outside);
                return Ok(());
            }
            Node::Scan(_)
            | Node::Validate { .. }
            | Node::LookupTable(_)
            | Node::Write { .. }
            | Node::Measure { .. } => {
                return Err(build_invalid_plan_error("a node that starts or ends a path is in the middle of one"));
            }
        };
        self.stage.add_warning_count(*step);
        Ok(())
    }

    /// Returns a condition that is true in the first row of each key.
    fn plan_first_rows(&mut self, keys: Vec<Slot>, mut order: Vec<(Slot, SortOptions)>) -> Result<TypedExpression> {
        let partition = self.stage.list_partition_slots(keys);
        let mut sorted_slots = BTreeSet::from_iter(partition.iter().copied());
        order.retain(|(slot, _)| sorted_slots.insert(*slot));
        let operator = Operator::MarkFirstRows { partition, order };
        let is_first =
            self.stage.end_segment(Some(operator), sorted_slots.into_iter().collect(), &[DataType::Boolean]).pop();
        Ok(is_first.ok_or_else(|| build_invalid_plan_error("a sort has no output"))?.to_expression(DataType::Boolean))
    }

    fn plan_deduplicate(
        &mut self,
        step: StepIndex,
        by: &[(Name, DataType)],
        order: &[(TypedExpression, Direction)],
    ) -> Result<()> {
        let mut sort_keys = Vec::new();
        for (expression, Direction { descending, nulls_first }) in order {
            let options = SortOptions { descending: *descending, nulls_first: *nulls_first };
            sort_keys.push((self.plan_expression(expression, step, None)?, options));
        }
        self.stage.add_warning_count(step);
        let keys = by.iter().map(|(name, _)| self.stage.find_slot(name)).collect::<Result<_>>()?;
        let is_first = self.plan_first_rows(keys, sort_keys)?;
        self.plan_exit_unless(&is_first, step, None, Cause::Duplicate)
    }

    fn plan_lookup(&mut self, lookup: &'a Lookup) -> Result<()> {
        let Node::LookupTable(table) = self.options.logical.get_node(lookup.table)? else {
            return Err(build_invalid_plan_error(format!("node {} is not a lookup table", lookup.table)));
        };
        let keys = self.plan_lossless_values(&lookup.keys)?;
        let types: Vec<DataType> = table.values.iter().map(|(_, value)| value.ty).chain([DataType::Boolean]).collect();
        let mut added =
            self.stage.end_segment(Some(Operator::Lookup { table: lookup.table, keys: keys.clone() }), keys, &types);
        if let Some(is_matched) = added.pop().filter(|_| !lookup.is_optional) {
            let is_matched = is_matched.to_expression(DataType::Boolean);
            self.plan_assertion(&is_matched, lookup.step, lookup.get_failed_column(), Cause::NoMatch)?;
        }
        self.stage.scope.extend(table.values.iter().map(|(name, _)| name.clone()).zip(added));
        Ok(())
    }

    fn plan_lookup_table(&mut self, table: &LookupTable) -> Result<BranchOutputs> {
        let values = || table.keys.iter().chain(table.values.iter().map(|(_, value)| value));
        let outputs: Vec<_> =
            self.plan_lossless_values(values())?.into_iter().zip(values().map(|value| value.ty)).collect();
        let null_tests = outputs.iter().take(table.keys.len());
        let null_tests = null_tests.map(|(slot, ty)| build_condition(LogicFunction::IsNull, [slot.to_expression(*ty)]));
        let has_key = build_condition(LogicFunction::Not, [build_condition(LogicFunction::Or, null_tests)]);
        self.plan_exit_unless(&has_key, table.step, None, Cause::NullValue)?;
        Ok((outputs, (0..table.keys.len()).collect()))
    }

    /// Returns a slot that is true in the rows that the window filter at the end of `later_nodes` will remove, as far as
    /// the current columns determine that.
    fn plan_window_test(&mut self, later_nodes: &[&Node]) -> Result<Slot> {
        let [nodes @ .., Node::WindowFilter { column, from, to, .. }] = later_nodes else {
            return Err(build_invalid_plan_error("the window filter is not the last step"));
        };
        // The assignments that the window's column depends on, last first.
        let (mut needed_columns, mut assignments, mut is_determined) = (BTreeSet::from([column]), Vec::new(), true);
        for node in nodes.iter().rev() {
            match node {
                Node::Project { assignments: values, .. } => {
                    for (name, value) in values.iter().rev() {
                        if needed_columns.remove(name) {
                            needed_columns.extend(value.list_columns());
                            assignments.push((name, value));
                        }
                    }
                }
                Node::Lookup(lookup) => {
                    let table = self.options.logical.get_node(lookup.table)?;
                    let is_added = |(name, _): &(Name, _)| needed_columns.contains(name);
                    is_determined &= !matches!(table, Node::LookupTable(table) if table.values.iter().any(is_added));
                }
                Node::Aggregate(Aggregate { by, .. }) => {
                    is_determined &= needed_columns.iter().all(|needed| by.iter().any(|(key, _)| key == *needed));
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
        let mut fields = self.options.contract.output.iter().flat_map(|output| &output.dataset.columns);
        let field = fields.find(|field| field.name == *column);
        let ty = field
            .ok_or_else(|| build_invalid_plan_error(format!("the target has no column `{column}`")))?
            .ty
            .without_length();
        let mut value = TypedExpression::new_constant(None, ty);
        if is_determined {
            let scope = self.stage.scope.clone();
            for (name, value) in assignments.into_iter().rev() {
                let slot = self.stage.add_compute(&self.stage.resolve_columns(value)?, FailureHandling::Ignore)?;
                self.stage.scope.insert(name.clone(), slot);
            }
            value = self.stage.find_slot(column)?.to_expression(ty);
            self.stage.scope = scope;
        }
        self.stage.add_compute(&build_is_outside_window(value, [from, to]), FailureHandling::Ignore)
    }

    /// Ends the current stage with the grouping. Returns the type of each reduction, and those of `measures` first.
    fn plan_grouping(
        &mut self,
        Aggregate { step, by, measures, .. }: &'a Aggregate,
        later_nodes: &[&Node],
    ) -> Result<Vec<DataType>> {
        let keys: Vec<Slot> = by.iter().map(|(name, _)| self.stage.find_slot(name)).collect::<Result<_>>()?;
        let (mut operands, mut types) = (Vec::new(), Vec::new());
        for (name, measure) in measures {
            for call in measure.list_aggregates() {
                let (reduction, operand) = match AggregateMethod::from_call(call)? {
                    AggregateMethod::Reduce(reduction, operand) => (Some(reduction), operand),
                    AggregateMethod::CountDistinct(operand) => (None, operand),
                };
                let causes = call.get_operands().iter().flat_map(TypedExpression::list_causes).collect();
                let slot = self.plan_value(&self.stage.resolve_columns(&operand)?, *step, Some(name), causes)?;
                operands.push((reduction, slot, operand.ty));
                types.push(call.ty);
            }
        }
        self.stage.add_warning_count(*step);
        if self.stage.carries_left_rows {
            let is_outside = self.plan_window_test(later_nodes)?;
            self.stage.add_window_count(is_outside);
        }
        let mut reductions = Vec::new();
        for (reduction, slot, ty) in operands {
            reductions.push(match reduction {
                Some(reduction) => (reduction, slot),
                // A set of distinct values could not spill.
                None => {
                    let is_first = self.plan_first_rows([&keys[..], &[slot]].concat(), Vec::new())?;
                    let first_values = build_value_if(is_first, slot.to_expression(ty));
                    (Reduction::Count, self.stage.add_compute(&first_values, FailureHandling::Ignore)?)
                }
            });
        }
        reductions.extend(self.stage.source_row.group.map(|group| (Reduction::Min, group)));
        types.extend(self.stage.source_row.group.map(|_| DataType::Bigint));
        let read_slots = keys.iter().copied().chain(reductions.iter().map(|(_, slot)| *slot)).collect();
        self.stage.end_segment(Some(Operator::Aggregate { keys, reductions }), read_slots, &[]);
        Ok(types)
    }

    fn plan_aggregate(&mut self, aggregate: &'a Aggregate, later_nodes: &[&Node]) -> Result<()> {
        let Aggregate { step, by, measures, origins, .. } = aggregate;
        let (counts_window, has_group) = (self.stage.carries_left_rows, self.stage.source_row.group.is_some());
        let types = self.plan_grouping(aggregate, later_nodes)?;
        let rows =
            std::mem::replace(&mut self.stage, start_stage(self.options, self.later_stages.next(), self.has_window)?);
        let inputs: Vec<Slot> =
            by.iter().map(|(_, ty)| *ty).chain(types).map(|ty| self.stage.create_slot(ty)).collect();
        self.finished_stages
            .push(rows.finish_stage(std::mem::replace(&mut self.stage_inputs, inputs.clone()), counts_window));
        self.stage.end_input();
        self.stage.source_row.group = inputs.last().copied().filter(|_| has_group);

        let mut inputs = inputs.into_iter();
        let mut outputs: Vec<_> = by.iter().zip(inputs.by_ref()).map(|((name, ty), slot)| (name, *ty, slot)).collect();
        self.stage.scope.extend(outputs.iter().map(|(name, _, slot)| ((*name).clone(), *slot)));
        // A failed group shows all its measures, so they are computed before any is checked.
        let mut fallible_measures = Vec::new();
        for (name, measure) in measures {
            let resolved = replace_leaves(measure, &mut |leaf| match &leaf.kind {
                ExpressionKind::Column(key) => Ok(self.stage.find_slot(key)?.to_expression(leaf.ty)),
                _ => Ok(inputs
                    .next()
                    .ok_or_else(|| build_invalid_plan_error("an aggregate has no value"))?
                    .to_expression(leaf.ty)),
            })?;
            outputs.push((name, measure.ty, self.stage.add_compute(&resolved, FailureHandling::Ignore)?));
            fallible_measures
                .extend(Some((name, resolved, measure.list_causes())).filter(|(.., causes)| !causes.is_empty()));
        }
        for ((name, ty, value), origins) in outputs.into_iter().zip(origins) {
            self.stage.scope.insert(name.clone(), value);
            if origins.is_disjoint(&self.options.contract.masked) {
                self.stage.source_row.entries.push(SourceRowEntry { name: name.clone(), ty, value, stored_text: None });
            }
        }
        for (name, resolved, causes) in fallible_measures {
            self.plan_value(&resolved, *step, Some(name), causes)?;
        }
        Ok(())
    }

    fn plan_write(&mut self, step: StepIndex, columns: &'a [TargetColumn]) -> Result<BranchOutputs> {
        let mut outputs = Vec::new();
        for TargetColumn { name, ty, constraints, on_failure, .. } in columns {
            self.stage.add_value_check((name, *ty), None, constraints, (step, *on_failure))?;
            outputs.push((self.stage.find_slot(name)?, *ty));
        }
        self.stage.add_warning_count(step);
        let key = self.options.contract.output.iter().flat_map(|output| &output.dataset.key);
        Ok((outputs, key.filter_map(|name| columns.iter().position(|column| column.name == *name)).collect()))
    }
}
