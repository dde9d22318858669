//! Trials: a rule compiled for a preview or for its tests. They are signed and never stored.

use std::collections::BTreeMap;

use rulebound_core::names::{Label, Name, Relation};
use serde::{Deserialize, Serialize};

use super::{Contract, Document, Kind, Plan, Snapshot};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    /// It has no signature of its own, so it cannot be published.
    pub plan: Plan,
    pub contract: Contract,
    /// One for each of the plan's relations.
    pub snapshots: Vec<Snapshot>,
    /// None in a preview.
    pub tests: Vec<Test>,
}

/// In canonical form.
pub type Values = Vec<Option<String>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Test {
    pub name: String,
    pub parameters: BTreeMap<String, String>,
    /// The rows of each of the contract's inputs.
    pub given: Vec<Vec<Values>>,
    /// The indexes of the target columns that are compared.
    pub compared: Vec<usize>,
    pub rows: Option<Vec<Values>>,
    /// How many rows leave for each reason, other than by a filter or as duplicates.
    pub reasons: Option<BTreeMap<String, u32>>,
    /// The checks that do not pass, with their verdicts.
    pub verdicts: BTreeMap<String, String>,
    /// The reason with which the run must fail.
    pub fails: Option<String>,
}

/// The temporary table that replaces one of a plan's relations in a test.
pub fn get_fixture_relation(workspace: &Name, index: usize) -> Relation {
    Relation { schema: workspace.clone(), name: Name::from_internal(format!("rb_given_{index}")) }
}

impl Document for Trial {
    const KIND: Kind = Kind::Trial;

    fn get_owner(&self) -> &Label {
        self.plan.get_owner()
    }

    fn list_datasources(&self) -> Vec<Label> {
        self.plan.list_datasources()
    }
}
