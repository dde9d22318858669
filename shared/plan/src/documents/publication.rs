//! Evidence that a plan passed its preflight, and publications, which say what may run.

use rulebound_core::{Error, Reason, names::Label};
use serde::{Deserialize, Serialize};

use super::{Document, Id, Kind};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Evidence {
    pub deployment: Label,
    pub plan: Id,
    pub datasources: Vec<Label>,
    /// The deployment's last publication at the time. Evidence from before a revocation is void.
    pub after_publication: u32,
    /// The number of the last publication that the datasource has run, if this metadata store did not issue it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub foreign_publication: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Publication {
    pub deployment: Label,
    pub number: u32,
    pub revision: Id,
    /// When the newest revision ever published was applied. Only a rollback goes back before it.
    pub newest_revision_at: String,
    pub datasources: Vec<Label>,
    /// None in a revocation.
    pub plans: Vec<PublishedPlan>,
    /// The publication that a rollback returns to.
    pub supersedes: Option<Id>,
    /// The number of the last revocation.
    pub last_revocation: u32,
    /// The highest `--after` given so far. Publications of another metadata store up to this number are replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after_number: Option<u32>,
    /// In a rollback, the number of the publication that it replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_from: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PublishedPlan {
    pub rule: Label,
    pub rule_version: Id,
    pub plan: Id,
    pub evidence: Id,
}

pub fn build_foreign_publication_error(deployment: &Label, datasource: &Label, number: u32) -> Error {
    Reason::StalePublication.with_message(format!(
        "another metadata store owns the deployment `{deployment}`: datasource `{datasource}` has run its publication \
         {number}, which this store does not have. Use that store or its services, or another deployment name. Only if \
         that store is lost, or this one was restored from a backup, take over with \
         `rulebound publish {deployment} --after {number}`; any other store is then refused"
    ))
}

impl Document for Evidence {
    const KIND: Kind = Kind::Evidence;

    fn get_owner(&self) -> &Label {
        &self.deployment
    }

    fn list_datasources(&self) -> Vec<Label> {
        self.datasources.clone()
    }
}

impl Document for Publication {
    const KIND: Kind = Kind::Publication;

    fn get_owner(&self) -> &Label {
        &self.deployment
    }

    fn list_datasources(&self) -> Vec<Label> {
        self.datasources.clone()
    }
}
