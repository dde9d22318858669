//! Loading a deployment's revision, contracts and rule graph from the store.

use std::collections::BTreeMap;

use rulebound_core::{Result, names::Label};
use rulebound_plan::{
    documents::{Contract, Deployment, Document, Id, Publication, ReleasedRule, RuleVersion},
    signing::Verified,
};
use rulebound_service::{Context, auth::Caller};

use crate::{runner::Runner, verify::treat_missing_as_untrusted};

/// The published rules of a deployment.
pub struct RuleGraph {
    pub publication: u32,
    /// In dependency order.
    pub rules: Vec<GraphRule>,
}

pub struct GraphRule {
    pub rule: Label,
    /// `None` if the rule's version is retired.
    pub plan_hash: Option<Id>,
    /// The plan of the run that the request id would return or join.
    pub earlier_plan_hash: Option<String>,
    pub depends_on: Vec<Label>,
    /// The type of each parameter, by name.
    pub parameters: BTreeMap<String, String>,
    /// The input datasets, with the source first.
    pub reads: Vec<Label>,
    /// `None` for a quality rule.
    pub writes: Option<Label>,
}

impl Runner {
    /// The latest publication, if the caller may use its datasources.
    pub async fn load_authorized_publication(
        &self,
        caller: &Caller,
        deployment: &Label,
    ) -> Result<Verified<Publication>> {
        let publication = self.context.store.get_latest_publication(deployment, &self.context.trust).await?;
        caller.require_datasources(&publication.datasources)?;
        Ok(publication)
    }

    /// A revision that need not be published, if the caller and the configuration allow all of its bindings.
    pub async fn load_authorized_revision(&self, caller: &Caller, id: Id) -> Result<Deployment> {
        let revision = self.context.store.load_document::<Deployment>(id, &self.context.trust).await?.document;
        caller.require_datasources(&revision.list_datasources())?;
        revision.bindings.iter().try_for_each(|binding| self.datasources.check_binding(binding))?;
        Ok(revision)
    }

    pub async fn load_published_revision(&self, publication: &Publication) -> Result<Deployment> {
        let revision = self.context.store.load_document(publication.revision, &self.context.trust).await;
        revision.map(|revision| revision.document).map_err(treat_missing_as_untrusted)
    }

    pub async fn load_contracts<'a>(&self, revision: &'a Deployment) -> Result<Vec<(&'a ReleasedRule, Contract)>> {
        let Context { store, trust, .. } = &*self.context;
        let versions = store.load_documents(revision.rules.iter().map(|rule| rule.version).collect::<Vec<_>>()).await?;
        let verify_contract = |rule: &'a ReleasedRule| {
            versions.verify::<RuleVersion>(rule.version, trust).map(|version| (rule, version.document.contract))
        };
        revision.rules.iter().map(verify_contract).collect()
    }

    pub async fn load_graph(&self, caller: &Caller, deployment: &Label, request_id: Option<&str>) -> Result<RuleGraph> {
        let publication = self.load_authorized_publication(caller, deployment).await?;
        let revision = self.load_published_revision(&publication).await?;
        let mut rules = Vec::new();
        for (rule, contract) in self.load_contracts(&revision).await? {
            let earlier_record = match request_id {
                Some(request_id) => self.find_run_by_request_id(deployment, &rule.name, request_id).await?,
                None => None,
            };
            let earlier_record = earlier_record
                .filter(|record| caller.can_access_datasources(&record.datasources) && !record.run.allows_retry());
            let parameters = contract.parameters.iter();
            rules.push(GraphRule {
                rule: rule.name.clone(),
                plan_hash: publication.plans.iter().find(|entry| entry.rule == rule.name).map(|entry| entry.plan),
                earlier_plan_hash: earlier_record.map(|record| record.run.plan_hash),
                depends_on: rule.depends_on.clone(),
                parameters: parameters
                    .map(|parameter| (parameter.name.to_string(), parameter.ty.to_string()))
                    .collect(),
                reads: contract.list_inputs().map(|dataset| dataset.name.clone()).collect(),
                writes: contract.output.as_ref().map(|output| output.dataset.name.clone()),
            });
        }
        Ok(RuleGraph { publication: publication.number, rules })
    }
}
