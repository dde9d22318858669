//! Follows the columns along each path of a plan, from a scan to the root or to a lookup.

use std::collections::BTreeSet;

use rulebound_core::{Result, names::Name, types::DataType};

use super::{
    expressions::{Context, validate_expression},
    require,
    schema::{Schema, list_unmasked_inputs},
};
use crate::{
    InputIndex, NodeIndex, StepIndex,
    documents::{Contract, Dataset, Lineage, Output, Partition},
    logical::*,
};

struct Validator<'a> {
    plan: &'a LogicalPlan,
    contract: &'a Contract,
    scanned_inputs: BTreeSet<InputIndex>,
    used_steps: BTreeSet<StepIndex>,
    visited_node_count: usize,
    /// The dataset columns that reach a mask.
    masked_inputs: Origins,
}

pub fn validate_operators(plan: &LogicalPlan, contract: &Contract) -> Result<()> {
    let mut validator = Validator {
        plan,
        contract,
        scanned_inputs: BTreeSet::new(),
        used_steps: BTreeSet::new(),
        visited_node_count: 0,
        masked_inputs: Origins::new(),
    };
    let (scan, path) = plan.trace_path(plan.get_root_index()?)?;
    require!(scan.relation == InputIndex::SOURCE, "its root does not read the rule's source");
    match (path.as_slice(), &contract.output) {
        ([Node::Measure { measurements, .. }], None) => validator.validate_measure(scan, measurements)?,
        ([nodes @ .., Node::Write { step, columns, .. }], Some(output)) => {
            validator.validate_write(scan, nodes, *step, columns, output)?;
        }
        _ => return Err(build_invalid_plan_error("its root is not of the rule's kind")),
    }
    // Each input is scanned once, so no node was visited twice.
    require!(validator.visited_node_count + 1 == plan.nodes.len(), "a node does not reach the root");
    require!(validator.scanned_inputs.len() == contract.list_inputs().count(), "an input of the rule is not scanned");
    require!(validator.used_steps.len() == plan.steps.len(), "a step has no node");
    require!(validator.masked_inputs == contract.masked, "it does not mask the columns that the rule masks");
    validator.validate_group_key()
}

impl<'a> Validator<'a> {
    fn validate_scan(&mut self, Scan { relation, columns }: &Scan) -> Result<&'a Dataset> {
        let dataset = self.contract.list_inputs().nth(relation.as_usize());
        let dataset = dataset.ok_or_else(|| build_invalid_plan_error(format!("the rule has no input {relation}")))?;
        require!(self.scanned_inputs.insert(*relation), "input {relation} is scanned twice");
        let declared = dataset.columns.iter().map(|field| (&field.name, field.ty));
        require!(
            columns.iter().map(|(name, ty)| (name, *ty)).eq(declared),
            "the scan of `{}` does not read its declared columns",
            dataset.name
        );
        self.visited_node_count += 1;
        Ok(dataset)
    }

    /// `lookup` is the step that the path feeds, if it is not the source's.
    fn use_step(&mut self, index: StepIndex, lookup: Option<StepIndex>) -> Result<&'a LogicalStep> {
        let step = self.plan.get_step(index)?;
        require!(self.used_steps.insert(index), "step `{}` has two nodes", step.name);
        require!(step.lookup == lookup, "step `{}` is on the path of another input", step.name);
        let has_quarantine = self.contract.output.as_ref().is_some_and(|output| output.quarantines);
        require!(
            step.on_failure != OnFailure::Quarantine || has_quarantine,
            "step `{}` quarantines rows, and the rule does not",
            step.name
        );
        Ok(step)
    }

    fn validate_row_expression(&self, expression: &TypedExpression, schema: &Schema) -> Result<Lineage> {
        validate_expression(expression, schema, &self.contract.parameters, Context::Row)?;
        schema.trace_lineage(expression)
    }

    fn validate_condition(&self, condition: &TypedExpression, schema: &Schema) -> Result<()> {
        require!(condition.ty == DataType::Boolean, "a condition is {}, expected boolean", condition.ty);
        validate_expression(condition, schema, &self.contract.parameters, Context::Row)
    }

    /// Returns the columns after the last of `nodes`.
    fn validate_path(&mut self, scan: &Scan, nodes: &[&Node], lookup: Option<StepIndex>) -> Result<Schema> {
        let dataset = self.validate_scan(scan)?;
        let [Node::Validate { step, columns, .. }, later_nodes @ ..] = nodes else {
            return Err(build_invalid_plan_error(format!("the rows of `{}` are not validated", dataset.name)));
        };
        self.use_step(*step, lookup)?;
        validate_source_columns(columns, dataset)?;
        self.visited_node_count += nodes.len();
        let mut schema = Schema::from_dataset(dataset);
        for node in later_nodes {
            if let Some(step) = node.get_step() {
                self.use_step(step, lookup)?;
            }
            self.validate_node(node, &mut schema)?;
        }
        Ok(schema)
    }

    fn validate_node(&mut self, node: &Node, schema: &mut Schema) -> Result<()> {
        match node {
            Node::Filter { condition, .. } | Node::Assert { condition, .. } => {
                self.validate_condition(condition, schema)
            }
            Node::Project { assignments, .. } => assignments.iter().try_for_each(|(name, value)| {
                let mut lineage = self.validate_row_expression(value, schema)?;
                if value.is_mask() {
                    self.masked_inputs.extend(list_unmasked_inputs(&lineage));
                    lineage.masked = lineage.inputs.clone();
                }
                schema.set_column(name, value.ty, lineage)
            }),
            Node::Deduplicate { by, order, .. } => self.validate_deduplicate(by, order, schema),
            Node::Aggregate(aggregate) => self.validate_aggregate(aggregate, schema),
            Node::Lookup(lookup) => self.validate_lookup(lookup, schema),
            Node::Scan(_)
            | Node::Validate { .. }
            | Node::LookupTable(_)
            | Node::WindowFilter { .. }
            | Node::Write { .. }
            | Node::Measure { .. } => {
                Err(build_invalid_plan_error("a node that starts or ends a path is in the middle of one"))
            }
        }
    }

    fn validate_deduplicate(
        &self,
        by: &[(Name, DataType)],
        order: &[(TypedExpression, Direction)],
        schema: &Schema,
    ) -> Result<()> {
        validate_key(by, schema)?;
        let mut ordered_columns: BTreeSet<&Name> = by.iter().map(|(name, _)| name).collect();
        for (value, _) in order {
            validate_expression(value, schema, &self.contract.parameters, Context::Row)?;
            require!(value.ty.is_ordered(), "a sort key is {}, which has no order", value.ty);
            if let ExpressionKind::Column(name) = &value.kind {
                ordered_columns.insert(name);
            }
        }
        require!(ordered_columns.into_iter().eq(schema.list_names()), "the order of a deduplication is not total");
        Ok(())
    }

    fn validate_aggregate(
        &self,
        Aggregate { by, measures, origins, .. }: &Aggregate,
        schema: &mut Schema,
    ) -> Result<()> {
        validate_key(by, schema)?;
        let mut columns = Vec::new();
        for (name, ty) in by {
            columns.push((name, *ty, schema.require_column(name, *ty)?.clone()));
        }
        for (name, value) in measures {
            validate_expression(value, schema, &self.contract.parameters, Context::Group(by))?;
            columns.push((name, value.ty, schema.trace_lineage(value)?));
        }
        require!(
            columns.iter().map(|(.., lineage)| list_unmasked_inputs(lineage)).eq(origins.iter().cloned()),
            "the origins of an aggregate's columns are not those of its expressions"
        );
        *schema = Schema::default();
        columns.into_iter().try_for_each(|(name, ty, lineage)| schema.set_column(name, ty, lineage))?;
        require!(schema.list_names().count() == origins.len(), "an aggregate has two columns with one name");
        Ok(())
    }

    fn validate_lookup(&mut self, Lookup { step, table, keys, .. }: &Lookup, schema: &mut Schema) -> Result<()> {
        let (scan, path) = self.plan.trace_path(*table)?;
        let [nodes @ .., Node::LookupTable(table)] = path.as_slice() else {
            return Err(build_invalid_plan_error(format!("node {table} is not a lookup table")));
        };
        let table_schema = self.validate_path(scan, nodes, Some(*step))?;
        self.use_step(table.step, Some(*step))?;
        self.visited_node_count += 1;
        require!(keys.len() == table.keys.len(), "a lookup and its table have different numbers of keys");
        self.validate_key_pairs(keys.iter().zip(&table.keys).collect(), schema, &table_schema)?;
        table.values.iter().try_for_each(|(name, value)| {
            require!(matches!(value.kind, ExpressionKind::Column(_)), "the lookup value `{name}` is not a column");
            schema.set_column(name, value.ty, self.validate_row_expression(value, &table_schema)?)
        })
    }

    fn validate_key_pairs(
        &self,
        key_pairs: Vec<(&TypedExpression, &TypedExpression)>,
        left_schema: &Schema,
        right_schema: &Schema,
    ) -> Result<()> {
        require!(!key_pairs.is_empty(), "a join has no keys");
        for (left, right) in key_pairs {
            self.validate_row_expression(left, left_schema)?;
            self.validate_row_expression(right, right_schema)?;
            require!(left.ty == right.ty && left.ty.is_ordered(), "a join compares {} with {}", left.ty, right.ty);
        }
        Ok(())
    }

    fn validate_write(
        &mut self,
        scan: &Scan,
        nodes: &[&Node],
        step: StepIndex,
        columns: &[TargetColumn],
        output: &Output,
    ) -> Result<()> {
        let nodes = match (&output.partition, nodes) {
            (Some(expected @ Partition::Window { .. }), _) => {
                let [nodes @ .., Node::WindowFilter { step: filter_step, column, from, to, .. }] = nodes else {
                    return Err(build_invalid_plan_error("it does not filter the rule's window"));
                };
                let actual = Partition::Window { column: column.clone(), from: from.clone(), to: to.clone() };
                require!(actual == *expected && *filter_step == step, "its window is not that of the rule");
                self.visited_node_count += 1;
                nodes
            }
            (Some(Partition::InBatch(_)) | None, _) => nodes,
        };
        let schema = self.validate_path(scan, nodes, None)?;
        let policy = self.use_step(step, None)?.on_failure;
        let fields = &output.dataset.columns;
        require!(
            columns
                .iter()
                .map(|column| (&column.name, column.ty))
                .eq(fields.iter().map(|field| (&field.name, field.ty)))
                && output.lineage.len() == fields.len(),
            "it does not write the declared columns of `{}`",
            output.dataset.name
        );
        for (index, ((column, field), lineage)) in columns.iter().zip(fields).zip(&output.lineage).enumerate() {
            let TargetColumn { name, ty, is_key, constraints, on_failure } = column;
            require!(
                schema.require_column(name, ty.without_length())? == lineage,
                "the lineage or mask of `{name}` is not that of the rule"
            );
            require!(*is_key == output.dataset.key.contains(name), "its key is not that of the rule, at `{name}`");
            validate_constraints(name, *ty, constraints, columns.get(..=index).unwrap_or_default())?;
            let rejects_null = constraints.contains(&Constraint::NotNull);
            require!(
                rejects_null || !(field.not_null || *is_key || output.list_partition_columns().contains(name)),
                "`{name}` is not checked for NULL"
            );
            if let DataType::Varchar(length) = ty {
                let is_enforced =
                    constraints.iter().any(|it| matches!(it, Constraint::MaxChars(limit) if limit <= length));
                require!(is_enforced, "the length of `{name}` is not checked");
            }
            let expected = if rejects_null && policy == OnFailure::Warn { OnFailure::Reject } else { policy };
            require!(*on_failure == expected, "the policy of `{name}` is `{on_failure}`, expected `{expected}`");
        }
        Ok(())
    }

    fn validate_measure(&mut self, scan: &Scan, measurements: &[Measurement<NodeIndex>]) -> Result<()> {
        let schema = Schema::from_dataset(self.validate_scan(scan)?);
        for Measurement { when, metric } in measurements {
            when.iter().try_for_each(|condition| self.validate_condition(condition, &schema))?;
            match metric {
                Metric::RowCount => {}
                Metric::Violations(condition) => self.validate_condition(condition, &schema)?,
                Metric::Duplicates(names) => {
                    let key = names.iter().map(|name| Ok((name.clone(), schema.get_column(name)?.0)));
                    validate_key(&key.collect::<Result<Vec<_>>>()?, &schema)?;
                }
                Metric::Orphans { input, key_pairs } => {
                    let Node::Scan(scan) = self.plan.get_node(*input)? else {
                        return Err(build_invalid_plan_error(format!("node {input} is not a scan")));
                    };
                    let referenced = Schema::from_dataset(self.validate_scan(scan)?);
                    let key_pairs = key_pairs.iter().map(|(left, right)| (left, right)).collect();
                    self.validate_key_pairs(key_pairs, &schema, &referenced)?;
                }
                Metric::Freshness(value) => {
                    self.validate_row_expression(value, &schema)?;
                    require!(value.ty.has_date(), "freshness is measured on {}, which has no date", value.ty);
                }
                Metric::Value(value) => {
                    validate_expression(value, &schema, &self.contract.parameters, Context::Group(&[]))?;
                    require!(value.ty.is_number(), "a measure is {}, expected a number", value.ty);
                }
            }
        }
        Ok(())
    }

    fn validate_group_key(&self) -> Result<()> {
        let group_key = self.plan.group_key.as_ref();
        require!(
            group_key.is_some() == self.contract.get_incremental().is_some(),
            "it must have a group key exactly if the rule is incremental"
        );
        let Some(GroupKey { assignments, by }) = group_key else { return Ok(()) };
        let mut schema = Schema::from_dataset(&self.contract.source);
        for (name, value, _) in assignments {
            let lineage = self.validate_row_expression(value, &schema)?;
            schema.set_column(name, value.ty, lineage)?;
        }
        validate_key(by, &schema)
    }
}

fn validate_key(columns: &[(Name, DataType)], schema: &Schema) -> Result<()> {
    require!(!columns.is_empty(), "a key has no columns");
    for (name, ty) in columns {
        schema.require_column(name, *ty)?;
        require!(ty.is_ordered(), "the key column `{name}` is {ty}, which cannot be compared");
    }
    Ok(())
}

fn validate_source_columns(columns: &[ValidatedColumn], dataset: &Dataset) -> Result<()> {
    require!(
        columns.iter().map(|column| &column.name).eq(dataset.columns.iter().map(|field| &field.name)),
        "it does not validate the declared columns of `{}`",
        dataset.name
    );
    for (ValidatedColumn { name, constraints }, field) in columns.iter().zip(&dataset.columns) {
        validate_constraints(name, field.ty, constraints, &[])?;
        require!(
            constraints.contains(&Constraint::NotNull) == field.not_null,
            "the NULL check of `{name}` is not as `{}` declares",
            dataset.name
        );
    }
    Ok(())
}

/// `available_columns` are those that a constraint over several columns may read.
fn validate_constraints(
    name: &Name,
    ty: DataType,
    constraints: &[Constraint],
    available_columns: &[TargetColumn],
) -> Result<()> {
    for constraint in constraints {
        require!(constraint.applies_to(ty), "a constraint on `{name}` does not apply to {ty}");
        let Constraint::MaxIndexBytes { columns, .. } = constraint else { continue };
        let is_available = |part: &IndexColumn| {
            available_columns.iter().any(|column| column.name == part.name && constraint.applies_to(column.ty))
        };
        require!(columns.iter().all(is_available), "an index constraint on `{name}` reads an unavailable column");
    }
    Ok(())
}
