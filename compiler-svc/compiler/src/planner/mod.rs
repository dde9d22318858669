//! Builds the logical plan of a checked and bound rule, and makes its implicit steps explicit.

mod accounting;
mod backend;
mod btree;
mod constraints;

pub use accounting::build_accounting;
pub use backend::choose_backend;
use rulebound_core::{Reason, Result};
use rulebound_plan::{
    InputIndex, NodeIndex, StepIndex,
    documents::{Check, Output, Partition},
    logical::{
        Aggregate, Constraint, LogicalPlan, LogicalStep, Lookup, LookupTable, Measurement, Metric, Node, OnFailure,
        Scan, TargetColumn, ValidatedColumn,
    },
};

use crate::{
    bind::{BoundRule, BoundTable},
    check::{
        SOURCE_STEP, TARGET_STEP,
        typed::{self, Action, CheckedRule, LookupIndex, RuleBody, Step},
    },
};

const MATCH_STEP: &str = "match";

struct Planner<'a> {
    rule: &'a CheckedRule,
    bound: &'a BoundRule,
    plan: LogicalPlan,
}

pub fn build_logical_plan(rule: &CheckedRule, bound: &BoundRule) -> Result<LogicalPlan> {
    let plan = LogicalPlan { group_key: rule.group_key.clone(), ..LogicalPlan::default() };
    let mut planner = Planner { rule, bound, plan };
    match (&rule.body, &rule.contract.output, &bound.tables.target) {
        (RuleBody::Write(steps), Some(output), Some(target)) => {
            let validated = planner.plan_input(InputIndex::SOURCE, SOURCE_STEP.into(), None)?;
            let result = planner.plan_steps(validated, steps, None)?;
            planner.plan_write(result, output, target);
        }
        (RuleBody::Write(_), ..) => return Err(Reason::Internal.with_message("a rule with steps has no target")),
        (RuleBody::Check(checks), ..) => planner.plan_checks(checks)?,
    }
    Ok(planner.plan)
}

impl Planner<'_> {
    fn add_node(&mut self, node: Node) -> NodeIndex {
        let index = NodeIndex::from_usize(self.plan.nodes.len());
        self.plan.nodes.push(node);
        index
    }

    fn add_step(&mut self, step: LogicalStep) -> StepIndex {
        let index = StepIndex::from_usize(self.plan.steps.len());
        self.plan.steps.push(step);
        index
    }

    fn add_implicit_step(&mut self, name: String, kind: &str, lookup: Option<StepIndex>) -> StepIndex {
        let on_failure = self.rule.on_misfit;
        self.add_step(LogicalStep { name, has_explicit_name: false, kind: kind.into(), lookup, on_failure })
    }

    fn plan_scan(&mut self, relation: InputIndex) -> Result<NodeIndex> {
        let columns = self.bound.get_input(relation)?.columns.iter().map(|(field, _)| (field.name.clone(), field.ty));
        Ok(self.add_node(Node::Scan(Scan { relation, columns: columns.collect() })))
    }

    /// A scan, and the validation of its rows.
    fn plan_input(&mut self, relation: InputIndex, step_name: String, lookup: Option<StepIndex>) -> Result<NodeIndex> {
        let (input, step) = (self.plan_scan(relation)?, self.add_implicit_step(step_name, SOURCE_STEP, lookup));
        let columns = self.bound.get_input(relation)?.columns.iter().map(|(field, column)| ValidatedColumn {
            name: field.name.clone(),
            constraints: constraints::list_source_constraints(field, column),
        });
        Ok(self.add_node(Node::Validate { input, step, columns: columns.collect() }))
    }

    /// `lookup` is the step that these steps feed, if they do not process the source's rows.
    fn plan_steps(&mut self, mut input: NodeIndex, steps: &[Step], lookup: Option<StepIndex>) -> Result<NodeIndex> {
        for &Step { ref name, has_explicit_name, kind, on_failure, ref action } in steps {
            let step = self.add_step(LogicalStep {
                name: name.clone(),
                has_explicit_name,
                kind: kind.into(),
                lookup,
                on_failure,
            });
            let node = match action {
                Action::Filter(condition) => Node::Filter { input, step, condition: condition.clone() },
                Action::Assert(condition) => Node::Assert { input, step, condition: condition.clone() },
                Action::Assign(assignments) => Node::Project { input, step, assignments: assignments.clone() },
                Action::Deduplicate { by, order } => {
                    Node::Deduplicate { input, step, by: by.clone(), order: order.clone() }
                }
                Action::Aggregate { by, measures, origins } => Node::Aggregate(Aggregate {
                    input,
                    step,
                    by: by.iter().map(|(name, key)| (name.clone(), key.ty)).collect(),
                    measures: measures.clone(),
                    origins: origins.clone(),
                }),
                Action::Lookup(lookup) => Node::Lookup(self.plan_lookup(input, step, name, lookup)?),
            };
            input = self.add_node(node);
        }
        Ok(input)
    }

    fn plan_lookup(&mut self, input: NodeIndex, step: StepIndex, name: &str, lookup: &typed::Lookup) -> Result<Lookup> {
        let relation = InputIndex::from_lookup_index(lookup.input);
        let validated = self.plan_input(relation, format!("{name}.{SOURCE_STEP}"), Some(step))?;
        let (keys, table_keys) = lookup.key_pairs.iter().cloned().unzip();
        let table = LookupTable {
            input: self.plan_steps(validated, &lookup.steps, Some(step))?,
            step: self.add_implicit_step(format!("{name}.{MATCH_STEP}"), MATCH_STEP, Some(step)),
            keys: table_keys,
            values: lookup.take.clone(),
        };
        Ok(Lookup { input, step, table: self.add_node(Node::LookupTable(table)), keys, is_optional: lookup.optional })
    }

    fn plan_write(&mut self, result: NodeIndex, output: &Output, target: &BoundTable) {
        let step = self.add_implicit_step(TARGET_STEP.into(), TARGET_STEP, None);
        let input = match output.partition.clone() {
            Some(Partition::Window { column, from, to }) => {
                self.add_node(Node::WindowFilter { input: result, step, column, from, to })
            }
            Some(Partition::InBatch(_)) | None => result,
        };
        let columns = target.columns.iter().enumerate().map(|(index, (field, column))| {
            let is_key = output.dataset.key.contains(&field.name);
            let rejects_null =
                field.not_null || !column.nullable || is_key || output.list_partition_columns().contains(&field.name);
            let mut constraints = Vec::from_iter(rejects_null.then_some(Constraint::NotNull));
            constraints.extend(constraints::list_storage_constraints(field.ty, column, target.datasource.dialect));
            constraints.extend(btree::list_index_constraints(target, index));
            // `warn` continues with NULL, which such a column cannot store.
            let on_failure = match self.rule.on_misfit {
                OnFailure::Warn if rejects_null => OnFailure::Reject,
                policy @ (OnFailure::Fail | OnFailure::Reject | OnFailure::Quarantine | OnFailure::Warn) => policy,
            };
            TargetColumn { name: field.name.clone(), ty: field.ty, is_key, constraints, on_failure }
        });
        let columns = columns.collect();
        self.add_node(Node::Write { input, step, columns });
    }

    fn plan_checks(&mut self, checks: &[(Check, Measurement<LookupIndex>)]) -> Result<()> {
        let input = self.plan_scan(InputIndex::SOURCE)?;
        let mut measurements = Vec::new();
        for (_, measurement) in checks {
            let metric = match measurement.metric.clone() {
                Metric::RowCount => Metric::RowCount,
                Metric::Violations(condition) => Metric::Violations(condition),
                Metric::Duplicates(key) => Metric::Duplicates(key),
                Metric::Orphans { input, key_pairs } => {
                    Metric::Orphans { input: self.plan_scan(InputIndex::from_lookup_index(input))?, key_pairs }
                }
                Metric::Freshness(value) => Metric::Freshness(value),
                Metric::Value(value) => Metric::Value(value),
            };
            measurements.push(Measurement { when: measurement.when.clone(), metric });
        }
        self.add_node(Node::Measure { input, measurements });
        Ok(())
    }
}
