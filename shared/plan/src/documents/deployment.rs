//! Deployments: the relation that each dataset of a release is bound to.

use std::collections::BTreeSet;

use rulebound_core::{
    Reason, Result,
    names::{Label, Relation},
};
use serde::{Deserialize, Serialize};

use super::{Backend, Contract, Document, Id, Kind, ReleasedRule, Strategy};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    pub name: Label,
    pub release: Id,
    pub rules: Vec<ReleasedRule>,
    pub bindings: Vec<Binding>,
    /// None for `auto`, with which the compiler chooses for each rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<Backend>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    /// For a quarantine, the target that it serves.
    pub dataset: Label,
    pub datasource: Label,
    pub relation: Relation,
    pub access: Access,
    /// Whether writing a target may change other rows through foreign key actions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_cascade: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    #[serde(rename = "read")]
    Read,
    #[serde(rename = "write")]
    Write(Strategy),
    #[serde(rename = "quarantine")]
    Quarantine,
}

impl Contract {
    /// The bindings that a plan of this rule uses: source, lookups, target, quarantine.
    pub fn list_required_bindings(&self) -> Vec<(&Label, Access)> {
        let mut bindings: Vec<_> = self.list_inputs().map(|dataset| (&dataset.name, Access::Read)).collect();
        if let Some(output) = &self.output {
            bindings.push((&output.dataset.name, Access::Write(output.strategy)));
            bindings.extend(output.quarantines.then_some((&output.dataset.name, Access::Quarantine)));
        }
        bindings
    }
}

impl Deployment {
    pub fn writes_to(&self, datasource: &Label) -> bool {
        self.bindings.iter().any(|binding| binding.datasource == *datasource && binding.access != Access::Read)
    }

    /// The bindings for [`Contract::list_required_bindings`], in the same order.
    pub fn resolve_bindings(&self, contract: &Contract) -> Result<Vec<&Binding>> {
        let find_binding = |(dataset, access): (&Label, Access)| {
            self.bindings.iter().find(|binding| binding.dataset == *dataset && binding.access == access).ok_or_else(
                || {
                    Reason::AttestationMismatch
                        .with_message(format!("`{}` does not bind `{dataset}` as the rule needs", self.name))
                },
            )
        };
        contract.list_required_bindings().into_iter().map(find_binding).collect()
    }
}

impl Document for Deployment {
    const KIND: Kind = Kind::Deployment;

    fn get_owner(&self) -> &Label {
        &self.name
    }

    fn list_datasources(&self) -> Vec<Label> {
        self.bindings.iter().map(|binding| binding.datasource.clone()).collect::<BTreeSet<_>>().into_iter().collect()
    }
}
