//! The operators of a logical plan.

use std::collections::BTreeSet;

use rulebound_core::{
    names::{Label, Name},
    types::DataType,
};
use serde::{Deserialize, Serialize};

use super::{Constraint, OnFailure, TypedExpression};
use crate::{InputIndex, NodeIndex, StepIndex};

/// Columns of datasets.
pub type Origins = BTreeSet<(Label, Name)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Node {
    #[serde(rename = "scan")]
    Scan(Scan),
    /// Fails the rows of a scan that are not values of the declared columns.
    #[serde(rename = "validate")]
    Validate { input: NodeIndex, step: StepIndex, columns: Vec<ValidatedColumn> },
    /// Drops the rows for which `condition` is not true.
    #[serde(rename = "filter")]
    Filter { input: NodeIndex, step: StepIndex, condition: TypedExpression },
    /// Fails the rows for which `condition` is not true.
    #[serde(rename = "assert")]
    Assert { input: NodeIndex, step: StepIndex, condition: TypedExpression },
    /// Adds or replaces columns in order. Each expression sees the earlier ones.
    #[serde(rename = "project")]
    Project { input: NodeIndex, step: StepIndex, assignments: Vec<(Name, TypedExpression)> },
    /// Keeps the first row of each key. `order` is total: it ends with every other column.
    #[serde(rename = "deduplicate")]
    Deduplicate {
        input: NodeIndex,
        step: StepIndex,
        by: Vec<(Name, DataType)>,
        order: Vec<(TypedExpression, Direction)>,
    },
    #[serde(rename = "aggregate")]
    Aggregate(Aggregate),
    #[serde(rename = "lookup_table")]
    LookupTable(LookupTable),
    #[serde(rename = "lookup")]
    Lookup(Lookup),
    /// Drops the rows whose `column` is before the parameter `from`, or at or after the parameter `to`.
    #[serde(rename = "window_filter")]
    WindowFilter { input: NodeIndex, step: StepIndex, column: Name, from: Label, to: Label },
    /// The root of a rule that writes. Fails the rows that the target cannot store unchanged.
    #[serde(rename = "write")]
    Write { input: NodeIndex, step: StepIndex, columns: Vec<TargetColumn> },
    /// The root of a quality rule, with one measurement for each check.
    #[serde(rename = "measure")]
    Measure { input: NodeIndex, measurements: Vec<Measurement<NodeIndex>> },
}

impl Node {
    /// The node whose rows it processes.
    pub fn get_input(&self) -> Option<NodeIndex> {
        match self {
            Self::Scan(_) => None,
            Self::Validate { input, .. }
            | Self::Filter { input, .. }
            | Self::Assert { input, .. }
            | Self::Project { input, .. }
            | Self::Deduplicate { input, .. }
            | Self::Aggregate(Aggregate { input, .. })
            | Self::LookupTable(LookupTable { input, .. })
            | Self::Lookup(Lookup { input, .. })
            | Self::WindowFilter { input, .. }
            | Self::Write { input, .. }
            | Self::Measure { input, .. } => Some(*input),
        }
    }

    /// The expressions that the rule states in its step. The keys and values of a lookup are only columns and casts.
    pub fn list_step_expressions(&self) -> Vec<&TypedExpression> {
        match self {
            Self::Filter { condition, .. } | Self::Assert { condition, .. } => vec![condition],
            Self::Project { assignments: values, .. } | Self::Aggregate(Aggregate { measures: values, .. }) => {
                values.iter().map(|(_, value)| value).collect()
            }
            Self::Deduplicate { order, .. } => order.iter().map(|(value, _)| value).collect(),
            Self::Scan(_)
            | Self::Validate { .. }
            | Self::LookupTable(_)
            | Self::Lookup(_)
            | Self::WindowFilter { .. }
            | Self::Write { .. }
            | Self::Measure { .. } => Vec::new(),
        }
    }

    pub fn get_step(&self) -> Option<StepIndex> {
        match self {
            Self::Scan(_) | Self::Measure { .. } => None,
            Self::Validate { step, .. }
            | Self::Filter { step, .. }
            | Self::Assert { step, .. }
            | Self::Project { step, .. }
            | Self::Deduplicate { step, .. }
            | Self::Aggregate(Aggregate { step, .. })
            | Self::LookupTable(LookupTable { step, .. })
            | Self::Lookup(Lookup { step, .. })
            | Self::WindowFilter { step, .. }
            | Self::Write { step, .. } => Some(*step),
        }
    }
}

/// Reads the declared columns of an input. A stored value that is not of its column's type, such as NaN or a zero
/// date, fails with the cause `does_not_fit` where it is used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scan {
    pub relation: InputIndex,
    pub columns: Vec<(Name, DataType)>,
}

/// The value must be of the column's type, and then satisfy `constraints`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ValidatedColumn {
    pub name: Name,
    pub constraints: Vec<Constraint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TargetColumn {
    pub name: Name,
    #[serde(rename = "type")]
    pub ty: DataType,
    /// Two remaining rows with the same key fail the run.
    pub is_key: bool,
    pub constraints: Vec<Constraint>,
    /// The step's policy, except that `warn` becomes `reject` in a column that cannot store NULL.
    pub on_failure: OnFailure,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Direction {
    pub descending: bool,
    pub nulls_first: bool,
}

/// One row for each value of `by`, with only those columns and the measures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Aggregate {
    pub input: NodeIndex,
    pub step: StepIndex,
    pub by: Vec<(Name, DataType)>,
    pub measures: Vec<(Name, TypedExpression)>,
    /// For each output column, the dataset columns that reach it unmasked.
    pub origins: Vec<Origins>,
}

/// The build side of a [`Lookup`]. Drops the rows with a NULL key. Two rows with the same key fail the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LookupTable {
    pub input: NodeIndex,
    pub step: StepIndex,
    pub keys: Vec<TypedExpression>,
    /// Each with the name that it has after the lookup.
    pub values: Vec<(Name, TypedExpression)>,
}

/// Adds the values of the row of `table` whose keys equal `keys`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lookup {
    pub input: NodeIndex,
    pub step: StepIndex,
    /// A [`Node::LookupTable`].
    pub table: NodeIndex,
    pub keys: Vec<TypedExpression>,
    /// Whether a row with no match continues with NULLs. Otherwise it fails.
    pub is_optional: bool,
}

impl Lookup {
    /// The column that a row with no match is reported under.
    pub fn get_failed_column(&self) -> Option<&Name> {
        if let [key] = self.keys.as_slice() { key.list_columns().pop() } else { None }
    }
}

/// `Reference` identifies the dataset of a `references` check: in a plan, by its [`Node::Scan`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measurement<Reference> {
    pub when: Option<TypedExpression>,
    pub metric: Metric<Reference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Metric<Reference> {
    #[serde(rename = "row_count")]
    RowCount,
    /// Counts the rows for which the condition is not true.
    #[serde(rename = "violations")]
    Violations(TypedExpression),
    /// Counts the rows that share a key with no NULL in it.
    #[serde(rename = "duplicates")]
    Duplicates(Vec<Name>),
    /// Counts the rows whose key has no NULL and no match. Each pair is of this dataset, then of the referenced one.
    #[serde(rename = "orphans")]
    Orphans { input: Reference, key_pairs: Vec<(TypedExpression, TypedExpression)> },
    /// Seconds since the latest value that is at most a day in the future.
    #[serde(rename = "freshness")]
    Freshness(TypedExpression),
    /// An expression over aggregates.
    #[serde(rename = "value")]
    Value(TypedExpression),
}
