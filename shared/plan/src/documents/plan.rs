//! Plans: the logical plan and the SQL of one rule for one deployment, and what it was compiled against.

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{
    keywords,
    names::{Label, Name},
    types::DataType,
};
use serde::{Deserialize, Serialize};

use super::{Access, Binding, DatasourceProfile, Document, Id, Kind, Threshold, plan_format};
use crate::{InputIndex, Sql, StageIndex, StepIndex, logical::LogicalPlan};

/// Changes only with the plan format, the SQL subset or its meaning. A runner accepts [`RELEASED_PROFILES`].
pub const PROFILE: &str = "rulebound-sql/2";
pub const RELEASED_PROFILES: &[&str] = &[plan_format::FORMAT_1_PROFILE, PROFILE];

/// Its only SQL is queries. The runner builds the statements of fixed shape, so those can change between releases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "plan_format::StoredPlan")]
pub struct Plan {
    pub profile: String,
    pub deployment: Label,
    pub rule: Label,
    pub rule_version: Id,
    /// Where all statements run, except the queries of import stages.
    pub datasource: DatasourceProfile,
    /// In the order of [`super::Contract::list_required_bindings`].
    pub relations: Vec<BoundRelation>,
    pub backend: Backend,
    /// What the rule computes. None only in a plan of format 1.
    pub logical: Option<LogicalPlan>,
    #[serde(rename = "work")]
    pub body: PlanBody,
    /// For `pushdown`, one for each stage, or one for all checks. For `arrow`, one that scans each input.
    pub queries: Vec<Sql>,
}

keywords! {
    /// Where a plan is evaluated.
    pub enum Backend {
        Arrow = "arrow",
        Pushdown = "pushdown",
    }
}

impl Plan {
    pub fn is_format_1(&self) -> bool {
        self.profile == plan_format::FORMAT_1_PROFILE
    }

    pub fn get_target(&self) -> Option<&Binding> {
        let mut bindings = self.relations.iter().map(|relation| &relation.binding);
        bindings.find(|binding| matches!(binding.access, Access::Write(_)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoundRelation {
    pub binding: Binding,
    pub snapshot: Id,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum PlanBody {
    #[serde(rename = "write")]
    Write(Pipeline),
    /// One read-only query, whose first column counts the rows and whose others measure these checks.
    #[serde(rename = "check")]
    Check(Vec<Check>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pipeline {
    pub steps: Vec<Step>,
    /// In order. The last holds the result: for `pushdown`, in the columns `c0`, `c1` and so on.
    pub stages: Vec<Stage>,
}

impl Pipeline {
    /// Whether a stage has a lookup's rows, and not the source's.
    pub fn is_lookup_stage(&self, stage: StageIndex) -> bool {
        let is_for_lookup = |stage: &Stage| {
            stage
                .import
                .map(|relation| relation != InputIndex::SOURCE)
                .or(stage.accounting.as_ref().map(|accounting| accounting.lookup.is_some()))
        };
        self.stages.iter().skip(stage.as_usize()).find_map(is_for_lookup).unwrap_or(false)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub name: String,
    pub kind: String,
    /// The `lookup` step whose input it processes. None for the source's rows.
    pub lookup: Option<StepIndex>,
}

/// Rows that are counted together. For `pushdown` it is a temporary table, and for `arrow` it has only `accounting`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    pub columns: Vec<StageColumn>,
    /// None if the stage only stores partial results for the next one.
    #[serde(rename = "tally")]
    pub accounting: Option<StageAccounting>,
    /// The input whose rows are streamed into it from another session: one in
    /// another datasource, or the source of an incremental rule.
    pub import: Option<InputIndex>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StageColumn {
    pub name: Name,
    /// None where the engine infers it.
    #[serde(rename = "type")]
    pub ty: Option<DataType>,
}

/// How the rows of a stage are counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StageAccounting {
    /// The `lookup` step whose input these rows are. None for the source's rows.
    pub lookup: Option<StepIndex>,
    /// The step that grouped the previous stage's rows into these.
    pub grouped_by: Option<StepIndex>,
    /// Outcome code `n` is entry `n - 1`. Code 0 is an active row.
    pub outcomes: Vec<Outcome>,
    /// The steps that have a column of warnings.
    pub warnings: Vec<StepIndex>,
    /// Columns that must be unique among active rows. Empty if the steps already ensure that.
    pub unique: Vec<Name>,
    /// In a stage that is then grouped, the column with the value that the row's group will have in the window column.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window_value: Option<Name>,
    /// In a stage of groups, the dataset columns that each column of `source_row` is derived from.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub group_origins: BTreeMap<Name, BTreeSet<(Label, Name)>>,
}

/// Why a row stopped being active.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outcome {
    pub step: StepIndex,
    pub effect: Effect,
    pub column: Option<Name>,
    pub cause: Cause,
    /// The step's `name` if it has one, else the cause.
    pub reason: String,
    /// Whether it is a filter whose result depends on a run parameter.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub depends_on_parameter: bool,
}

keywords! {
    pub enum Effect {
        Filter = "filter",
        Deduplicate = "deduplicate",
        Reject = "reject",
        Quarantine = "quarantine",
        Fail = "fail",
    }
}

impl Effect {
    /// Whether the row leaves because it failed a step.
    pub fn is_failure(self) -> bool {
        match self {
            Self::Filter | Self::Deduplicate => false,
            Self::Reject | Self::Quarantine | Self::Fail => true,
        }
    }
}

keywords! {
    pub enum Cause {
        Filtered = "filtered",
        Duplicate = "duplicate",
        InvalidValue = "invalid_value",
        InvalidDate = "invalid_date",
        InvalidArgument = "invalid_argument",
        Overflow = "overflow",
        DivisionByZero = "division_by_zero",
        AssertionFailed = "assertion_failed",
        NoMatch = "no_match",
        NullValue = "null_value",
        TooLong = "too_long",
        DoesNotFit = "does_not_fit",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub name: String,
    pub kind: String,
    pub warn: Bounds,
    pub fail: Bounds,
}

/// A measurement strictly below or above these is out of bounds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bounds {
    pub below: Option<Threshold>,
    pub above: Option<Threshold>,
}

impl Document for Plan {
    const KIND: Kind = Kind::Plan;

    fn get_owner(&self) -> &Label {
        &self.deployment
    }

    fn list_datasources(&self) -> Vec<Label> {
        let names = self.relations.iter().map(|relation| relation.binding.datasource.clone());
        names.chain([self.datasource.name.clone()]).collect::<BTreeSet<_>>().into_iter().collect()
    }
}
