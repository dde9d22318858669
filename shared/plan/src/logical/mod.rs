//! The logical plan: what a rule computes, independent of any backend.
//!
//! Nodes are in topological order, and the last is the root. A row leaves at the first check that stops it: nodes
//! apply in order along a path, then a node's columns in order, then a column's constraints in order.

mod causes;
mod constraint;
mod date_format;
mod display;
mod expression;
mod node;
mod pattern;
mod postfix;
mod validate;

pub use causes::MAX_TEXT_INDEX;
pub use constraint::*;
pub use date_format::*;
pub use expression::*;
pub use node::*;
pub use pattern::*;
use rulebound_core::{Error, Reason, Result, keywords, names::Name, types::DataType};
use serde::{Deserialize, Serialize};
pub use validate::validate_plan;

use crate::{
    NodeIndex, StepIndex,
    documents::{Effect, Step},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogicalPlan {
    /// Empty in a quality rule.
    pub steps: Vec<LogicalStep>,
    pub nodes: Vec<Node>,
    /// Present exactly if the rule is incremental.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_key: Option<GroupKey>,
}

/// The unit by which rows are counted, with the policy for the rows that fail in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogicalStep {
    pub name: String,
    /// An explicit name replaces the cause as a failed row's `reason`.
    pub has_explicit_name: bool,
    pub kind: String,
    /// The `lookup` step whose input it processes. None for the source's rows.
    pub lookup: Option<StepIndex>,
    pub on_failure: OnFailure,
}

keywords! {
    pub enum OnFailure {
        Fail = "fail",
        Reject = "reject",
        Quarantine = "quarantine",
        Warn = "warn",
    }
}

impl OnFailure {
    /// None if the row continues, with NULL for the failed value.
    pub fn get_effect(self) -> Option<Effect> {
        match self {
            Self::Fail => Some(Effect::Fail),
            Self::Reject => Some(Effect::Reject),
            Self::Quarantine => Some(Effect::Quarantine),
            Self::Warn => None,
        }
    }
}

/// Partition key for incremental runs. Source rows with different keys never affect the same target row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupKey {
    /// Applied to the source's columns in order, each with the policy for a row on which it fails.
    pub assignments: Vec<(Name, TypedExpression, OnFailure)>,
    /// The key's columns, after the assignments.
    pub by: Vec<(Name, DataType)>,
}

impl GroupKey {
    pub fn uses_masking_key(&self) -> bool {
        self.assignments.iter().any(|(_, value, _)| value.uses_masking_key())
    }

    /// The source columns that determine the key.
    pub fn list_source_columns(&self) -> std::collections::BTreeSet<&Name> {
        let mut columns: std::collections::BTreeSet<&Name> = self.by.iter().map(|(name, _)| name).collect();
        for (name, value, _) in self.assignments.iter().rev() {
            if columns.remove(name) {
                columns.extend(value.list_columns());
            }
        }
        columns
    }
}

pub fn build_invalid_plan_error(detail: impl std::fmt::Display) -> Error {
    Reason::SqlRefused.with_message(format!("the logical plan is invalid: {detail}"))
}

impl LogicalPlan {
    pub fn get_node(&self, index: NodeIndex) -> Result<&Node> {
        self.nodes.get(index.as_usize()).ok_or_else(|| build_invalid_plan_error(format!("node {index} does not exist")))
    }

    pub fn get_step(&self, index: StepIndex) -> Result<&LogicalStep> {
        self.steps.get(index.as_usize()).ok_or_else(|| build_invalid_plan_error(format!("step {index} does not exist")))
    }

    pub fn get_root_index(&self) -> Result<NodeIndex> {
        let index = self.nodes.len().checked_sub(1).ok_or_else(|| build_invalid_plan_error("it has no nodes"))?;
        Ok(NodeIndex::from_usize(index))
    }

    /// The scan whose rows reach the node `last_index`, and the nodes that they pass through, in order.
    pub fn trace_path(&self, last_index: NodeIndex) -> Result<(&Scan, Vec<&Node>)> {
        let (mut index, mut path) = (last_index, Vec::new());
        loop {
            let node = self.get_node(index)?;
            if let Node::Scan(scan) = node {
                path.reverse();
                return Ok((scan, path));
            }
            path.push(node);
            index = node
                .get_input()
                .filter(|input| *input < index)
                .ok_or_else(|| build_invalid_plan_error(format!("node {index} precedes its input")))?;
        }
    }

    /// Whether a run parameter can affect the rows that leave `node`.
    pub fn uses_parameter(&self, node: &Node) -> Result<bool> {
        let Node::Lookup(lookup) = node else {
            return Ok(matches!(node, Node::WindowFilter { .. })
                || node.list_step_expressions().into_iter().any(TypedExpression::uses_parameter));
        };
        let (_, path) = self.trace_path(lookup.table)?;
        path.into_iter().try_fold(false, |is_used, node| Ok(is_used || self.uses_parameter(node)?))
    }

    pub fn uses_masking_key(&self) -> bool {
        self.nodes.iter().flat_map(Node::list_step_expressions).any(TypedExpression::uses_masking_key)
    }

    /// The steps as a run reports them.
    pub fn list_reported_steps(&self) -> Vec<Step> {
        let to_reported =
            |step: &LogicalStep| Step { name: step.name.clone(), kind: step.kind.clone(), lookup: step.lookup };
        self.steps.iter().map(to_reported).collect()
    }
}
