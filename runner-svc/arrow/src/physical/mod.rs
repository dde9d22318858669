//! The physical plan of a rule that writes: for each input, the stages that its rows pass through.
//!
//! Each version of a column is a [`Slot`]. A stage alternates segments, which work on one batch at a time, with
//! operators that combine rows.

mod branch;
pub mod expressions;
mod stage;

use std::collections::{BTreeMap, BTreeSet};

use arrow::{compute::SortOptions, datatypes::DataType as ArrowType};
use expressions::BoundExpression;
use rulebound_core::{Dialect, Result, names::Name, types::DataType};
use rulebound_kernels::{Arguments, ConstraintChecker};
use rulebound_plan::{
    InputIndex, NodeIndex, StageIndex,
    documents::{Cause, Contract, Effect, Pipeline},
    logical::{LogicalPlan, Node},
};

use crate::operators::aggregate::Reduction;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(usize);

pub struct PlanOptions<'a> {
    pub logical: &'a LogicalPlan,
    pub pipeline: &'a Pipeline,
    pub contract: &'a Contract,
    pub arguments: &'a Arguments,
    /// Of the database that receives `source_row`.
    pub dialect: Dialect,
    /// One for each input.
    pub inputs: Vec<InputOptions>,
    /// A row whose outcome has one of these effects is returned with its `source_row`.
    pub retained_effects: &'a [Effect],
    /// Further such outcomes, by stage and code.
    pub retained_outcomes: Vec<(StageIndex, u32)>,
    /// Whether the source has a further column, with each row's group number.
    pub has_groups: bool,
}

/// Fingerprints depend on how `source_row` shows a stored value, so both backends show it alike.
#[derive(Default)]
pub struct InputOptions {
    /// Whether `pushdown` would import it, and so show a misfit number as a string.
    pub is_imported: bool,
    /// The integer columns that can be stored with decimal places.
    pub scaled_integer_columns: BTreeSet<Name>,
}

pub struct RulePlan {
    /// In order. A lookup's table may use those before it.
    pub(crate) lookups: Vec<(NodeIndex, Branch)>,
    pub(crate) source: Branch,
}

impl RulePlan {
    pub fn build(options: &PlanOptions) -> Result<Self> {
        let nodes = (0..).map(NodeIndex).zip(&options.logical.nodes);
        let tables = nodes.filter(|(_, node)| matches!(node, Node::LookupTable(_)));
        Ok(Self {
            lookups: tables
                .map(|(index, _)| Ok((index, branch::plan_branch(options, index)?)))
                .collect::<Result<_>>()?,
            source: branch::plan_branch(options, options.logical.get_root_index()?)?,
        })
    }

    /// The input of each lookup, in the order in which they must be evaluated.
    pub fn list_lookup_inputs(&self) -> Vec<InputIndex> {
        self.lookups.iter().map(|(_, branch)| branch.input).collect()
    }

    /// Whether the source's rows are merged into groups.
    pub fn has_aggregate(&self) -> bool {
        self.source.stages.len() > 1
    }
}

pub(crate) struct Branch {
    pub input: InputIndex,
    /// For each scanned column, the slots of its values and of its stored text.
    pub scanned_slots: Vec<[Slot; 2]>,
    pub stages: Vec<StagePlan>,
    /// The target's columns, or the keys and values of a lookup's table.
    pub outputs: Vec<Slot>,
    pub output_types: Vec<ArrowType>,
    /// Indexes into `outputs`.
    pub key_columns: Vec<usize>,
}

pub(crate) struct StagePlan {
    pub index: StageIndex,
    pub outcome_count: usize,
    /// The steps that can warn.
    pub warning_count: usize,
    pub source_row: SourceRowLayout,
    /// Whether a row has had a warning in this stage.
    pub warned_slot: Slot,
    /// The outcome code of a row that has left, while it is kept for [`RowOperation::CountOutsideWindow`].
    pub outcome_slot: Slot,
    pub segments: Vec<Segment>,
}

pub(crate) struct SourceRowLayout {
    pub dialect: Dialect,
    pub is_imported: bool,
    pub entries: Vec<SourceRowEntry>,
    pub group: Option<Slot>,
}

pub(crate) struct SourceRowEntry {
    pub name: Name,
    pub ty: DataType,
    pub value: Slot,
    pub stored_text: Option<Slot>,
}

pub(crate) struct Segment {
    /// The columns of its input batches. Empty for scanned ones.
    pub inputs: Vec<Slot>,
    pub operations: Vec<RowOperation>,
    pub outputs: Vec<(Slot, ArrowType)>,
    /// Whether the rows that have left stay in the batches that it receives, and in those that it returns.
    pub carries_left_rows: [bool; 2],
    /// None at the end of the branch.
    pub next_operator: Option<Operator>,
}

pub(crate) enum Operator {
    /// Sorts by `partition` and `order`, and adds a column that is true in the first row of each partition.
    MarkFirstRows { partition: Vec<Slot>, order: Vec<(Slot, SortOptions)> },
    /// Adds the table's values, and a column that is true in the rows with a match.
    Lookup { table: NodeIndex, keys: Vec<Slot> },
    /// Ends the stage. Its rows have the keys, and then the reductions.
    Aggregate { keys: Vec<Slot>, reductions: Vec<(Reduction, Slot)> },
}

#[derive(Clone, Copy)]
pub(crate) struct Exit {
    pub code: u32,
    pub retains_source_row: bool,
}

pub(crate) enum FailureHandling {
    /// The value only helps to count rows, and is NULL where it fails.
    Ignore,
    Warn,
    Exit(Vec<(Cause, Exit)>),
}

pub(crate) enum RowOperation {
    Compute {
        expression: BoundExpression,
        on_failure: FailureHandling,
        output: Slot,
    },
    /// Fails a misfit, and a value that violates a constraint. Under `warn`, `output` has NULL for it.
    CheckValue {
        value: Slot,
        stored_text: Option<Slot>,
        checker: ConstraintChecker,
        index_columns: BTreeMap<Name, Slot>,
        on_failure: FailureHandling,
        output: Slot,
    },
    /// A row on which `condition` fails with a warning stays.
    Filter {
        condition: BoundExpression,
        on_failure: FailureHandling,
        exit: Exit,
    },
    Assert {
        condition: BoundExpression,
        cause: Cause,
        on_failure: FailureHandling,
    },
    /// Counts the warnings since the last count, in the rows that are still active, for the step at `warning_index`.
    CountWarnings {
        warning_index: usize,
    },
    /// Counts the rows outside the window of `partition_replace` by outcome, and discards those that have left.
    CountOutsideWindow {
        is_outside: Slot,
    },
    /// Frees the columns that no later operation reads.
    Release(Vec<Slot>),
}
