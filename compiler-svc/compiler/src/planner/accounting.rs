//! Lists the outcomes by which the `arrow` backend counts rows. Each lookup table has its own stage, and an aggregate
//! ends one, as in `pushdown`.

use rulebound_core::{Result, names::Name};
use rulebound_plan::{
    NodeIndex, StepIndex,
    documents::{Cause, Effect, Outcome, Pipeline, Stage, StageAccounting},
    logical::{Aggregate, Constraint, LogicalPlan, Node, OnFailure, TypedExpression},
};

pub fn build_accounting(plan: &LogicalPlan) -> Result<Pipeline> {
    let mut stages = Vec::new();
    add_branch_stages(plan, plan.get_root_index()?, &mut stages)?;
    let to_stage = |accounting| Stage { columns: Vec::new(), accounting: Some(accounting), import: None };
    Ok(Pipeline { steps: plan.list_reported_steps(), stages: stages.into_iter().map(to_stage).collect() })
}

struct StageBuilder<'a> {
    plan: &'a LogicalPlan,
    accounting: StageAccounting,
    uses_parameter: bool,
}

fn add_branch_stages(plan: &LogicalPlan, last_index: NodeIndex, stages: &mut Vec<StageAccounting>) -> Result<()> {
    let mut stage = StageBuilder { plan, accounting: StageAccounting::default(), uses_parameter: false };
    for node in plan.trace_path(last_index)?.1 {
        stage.uses_parameter |= plan.uses_parameter(node)?;
        match node {
            Node::Validate { step, columns, .. } => {
                stage.accounting.lookup = plan.get_step(*step)?.lookup;
                for column in columns {
                    let causes = column.constraints.iter().map(Constraint::get_cause);
                    stage.add_failures(*step, Some(&column.name), [Cause::DoesNotFit].into_iter().chain(causes))?;
                }
            }
            Node::Filter { step, condition, .. } => {
                stage.add_failures(*step, None, condition.list_causes())?;
                stage.add_outcome(*step, Effect::Filter, None, Cause::Filtered)?;
            }
            Node::Assert { step, condition, .. } => {
                let causes = condition.list_causes().into_iter().chain([Cause::AssertionFailed]);
                stage.add_failures(*step, condition.get_only_column(), causes)?;
            }
            Node::Project { step, assignments, .. } => stage.add_assignments(*step, assignments)?,
            Node::Deduplicate { step, order, .. } => {
                stage.add_failures(*step, None, order.iter().flat_map(|(value, _)| value.list_causes()))?;
                stage.add_outcome(*step, Effect::Deduplicate, None, Cause::Duplicate)?;
            }
            Node::Aggregate(aggregate) => stages.push(stage.add_aggregate(aggregate)?),
            Node::LookupTable(table) => stage.add_outcome(table.step, Effect::Filter, None, Cause::NullValue)?,
            Node::Lookup(lookup) => {
                add_branch_stages(plan, lookup.table, stages)?;
                let cause = (!lookup.is_optional).then_some(Cause::NoMatch);
                stage.add_failures(lookup.step, lookup.get_failed_column(), cause)?;
            }
            Node::WindowFilter { step, column, .. } => {
                stage.add_outcome(*step, Effect::Filter, Some(column), Cause::Filtered)?;
            }
            Node::Write { step, columns, .. } => {
                for column in columns {
                    for cause in column.constraints.iter().map(Constraint::get_cause) {
                        stage.add_failure(*step, column.on_failure, Some(&column.name), cause)?;
                    }
                }
            }
            Node::Scan(_) | Node::Measure { .. } => {}
        }
    }
    stages.push(stage.accounting);
    Ok(())
}

impl StageBuilder<'_> {
    fn add_outcome(&mut self, step: StepIndex, effect: Effect, column: Option<&Name>, cause: Cause) -> Result<()> {
        let logical_step = self.plan.get_step(step)?;
        let outcome = Outcome {
            step,
            effect,
            column: column.cloned(),
            cause,
            reason: if logical_step.has_explicit_name { logical_step.name.clone() } else { cause.to_string() },
            depends_on_parameter: self.uses_parameter && cause == Cause::Filtered,
        };
        let outcomes = &mut self.accounting.outcomes;
        if !outcomes.iter().rev().take_while(|earlier| earlier.step == step).any(|earlier| *earlier == outcome) {
            outcomes.push(outcome);
        }
        Ok(())
    }

    fn add_failure(&mut self, step: StepIndex, policy: OnFailure, column: Option<&Name>, cause: Cause) -> Result<()> {
        match policy.get_effect() {
            Some(effect) => self.add_outcome(step, effect, column, cause)?,
            None if self.accounting.warnings.last() == Some(&step) => {}
            None => self.accounting.warnings.push(step),
        }
        Ok(())
    }

    fn add_failures(
        &mut self,
        step: StepIndex,
        column: Option<&Name>,
        causes: impl IntoIterator<Item = Cause>,
    ) -> Result<()> {
        let policy = self.plan.get_step(step)?.on_failure;
        causes.into_iter().try_for_each(|cause| self.add_failure(step, policy, column, cause))
    }

    fn add_assignments(&mut self, step: StepIndex, assignments: &[(Name, TypedExpression)]) -> Result<()> {
        assignments.iter().try_for_each(|(name, value)| self.add_failures(step, Some(name), value.list_causes()))
    }

    /// Returns the stage that it ends, and starts that of the groups.
    fn add_aggregate(&mut self, Aggregate { step, by, measures, origins, .. }: &Aggregate) -> Result<StageAccounting> {
        for (name, measure) in measures {
            let operands = measure.list_aggregates().into_iter().flat_map(TypedExpression::get_operands);
            self.add_failures(*step, Some(name), operands.flat_map(TypedExpression::list_causes))?;
        }
        let names = by.iter().map(|(name, _)| name).chain(measures.iter().map(|(name, _)| name));
        let groups = StageAccounting {
            lookup: self.accounting.lookup,
            grouped_by: Some(*step),
            group_origins: names.cloned().zip(origins.iter().cloned()).collect(),
            ..StageAccounting::default()
        };
        let rows = std::mem::replace(&mut self.accounting, groups);
        self.add_assignments(*step, measures).map(|()| rows)
    }
}
