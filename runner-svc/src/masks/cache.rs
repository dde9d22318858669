//! Loads and caches the mask analysis of each revision of a deployment.

use std::{collections::HashMap, sync::Arc};

use rulebound_core::{Result, names::Label};
use rulebound_plan::documents::{Deployment, Id, RuleVersion};
use rulebound_service::Context;
use tokio::sync::Mutex;

use super::DeploymentMasks;
use crate::verify::treat_missing_as_untrusted;

const MAX_CACHED_REVISIONS: usize = 1_000;

/// A revision's id is the hash of its content, so an entry is never stale.
#[derive(Default)]
pub struct MaskCache(Mutex<HashMap<Id, Arc<DeploymentMasks>>>);

impl MaskCache {
    pub async fn get_masks(
        &self,
        Context { store, trust, .. }: &Context,
        revision_id: Id,
    ) -> Result<Arc<DeploymentMasks>> {
        if let Some(masks) = self.0.lock().await.get(&revision_id) {
            return Ok(masks.clone());
        }
        let revision =
            store.load_document::<Deployment>(revision_id, trust).await.map_err(treat_missing_as_untrusted)?.document;
        let documents =
            store.load_documents(revision.rules.iter().map(|rule| rule.version).collect::<Vec<_>>()).await?;
        let versions =
            revision.rules.iter().map(|rule| Ok(documents.verify::<RuleVersion>(rule.version, trust)?.document));
        let versions = versions.collect::<Result<Vec<_>>>().map_err(treat_missing_as_untrusted)?;
        let masks = Arc::new(DeploymentMasks::new(revision, versions)?);
        let mut cache = self.0.lock().await;
        if cache.len() >= MAX_CACHED_REVISIONS {
            cache.clear();
        }
        cache.insert(revision_id, masks.clone());
        Ok(masks)
    }

    /// Lists the masks of the last applied revision, then those of the published one.
    pub async fn list_current_masks(&self, context: &Context, deployment: &Label) -> Result<Vec<Arc<DeploymentMasks>>> {
        let Context { store, trust, .. } = context;
        let applied = store.find_latest_revision(deployment, trust).await?.map(|revision| revision.id);
        let published = store.find_latest_publication(deployment, trust).await?.map(|publication| publication.revision);
        let mut masks = Vec::new();
        for revision_id in applied.into_iter().chain(published.filter(|id| Some(*id) != applied)) {
            masks.push(self.get_masks(context, revision_id).await?);
        }
        Ok(masks)
    }
}
