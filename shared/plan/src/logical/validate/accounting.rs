//! Checks that the steps and outcomes by which a run counts rows are those of the logical plan.

use rulebound_core::Result;

use super::require;
use crate::{
    documents::{Effect, Outcome, PlanBody},
    logical::{LogicalPlan, Node, build_invalid_plan_error},
};

pub fn validate_accounting(logical: &LogicalPlan, body: &PlanBody) -> Result<()> {
    let root = logical.get_node(logical.get_root_index()?)?;
    let pipeline = match (body, root) {
        (PlanBody::Write(pipeline), Node::Write { .. }) => pipeline,
        (PlanBody::Check(checks), Node::Measure { measurements, .. }) => {
            let (actual, expected) = (measurements.len(), checks.len());
            require!(actual == expected, "it has {actual} measurements for {expected} checks");
            return Ok(());
        }
        (PlanBody::Write(_) | PlanBody::Check(_), _) => {
            return Err(build_invalid_plan_error("its root is not of the plan's kind"));
        }
    };
    require!(pipeline.steps == logical.list_reported_steps(), "its steps are not those that the plan reports");
    let mut nodes_by_step = vec![Vec::new(); logical.steps.len()];
    for node in &logical.nodes {
        if let Some(nodes) = node.get_step().and_then(|step| nodes_by_step.get_mut(step.as_usize())) {
            nodes.push(node);
        }
    }
    for accounting in pipeline.stages.iter().filter_map(|stage| stage.accounting.as_ref()) {
        for outcome in &accounting.outcomes {
            let step = logical.get_step(outcome.step)?;
            let mut nodes = nodes_by_step.get(outcome.step.as_usize()).into_iter().flatten();
            require!(
                step.lookup == accounting.lookup
                    && nodes.any(|node| can_produce_outcome(node, step.on_failure.get_effect(), outcome)),
                "step `{}` cannot have the outcome `{}`",
                step.name,
                outcome.effect
            );
        }
    }
    Ok(())
}

fn can_produce_outcome(node: &Node, failure_effect: Option<Effect>, outcome: &Outcome) -> bool {
    match outcome.effect {
        Effect::Filter => matches!(node, Node::Filter { .. } | Node::WindowFilter { .. } | Node::LookupTable(_)),
        Effect::Deduplicate => matches!(node, Node::Deduplicate { .. }),
        Effect::Reject | Effect::Quarantine | Effect::Fail => match node {
            Node::Write { columns, .. } => columns.iter().any(|column| {
                Some(&column.name) == outcome.column.as_ref() && column.on_failure.get_effect() == Some(outcome.effect)
            }),
            _ => failure_effect == Some(outcome.effect),
        },
    }
}
