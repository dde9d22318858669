//! `CompilePlan` is given every snapshot of a deployment, and a rule uses a few. This selects them without loading the
//! rest on each call.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use rulebound_core::{
    Result,
    names::{Label, Relation},
};
use rulebound_plan::{
    documents::{Binding, Id, Snapshot},
    signing::Verified,
};
use rulebound_service::Context;

/// Above the number of ids that the store accepts in one request.
const MAX_ENTRIES: usize = 32_000;

/// The datasource and relation of each verified snapshot. An id is the hash of both, so an entry is never stale.
#[derive(Default)]
pub struct SnapshotIndex(Mutex<HashMap<String, (Label, Relation)>>);

impl SnapshotIndex {
    /// Loads and verifies each of `snapshot_ids` that describes one of `bindings`, or that is not indexed yet.
    pub async fn load_snapshots(
        &self,
        context: &Context,
        snapshot_ids: &[String],
        bindings: &[&Binding],
    ) -> Result<Vec<Verified<Snapshot>>> {
        let ids = self.select_ids(snapshot_ids, bindings)?;
        let documents = context.store.load_documents(ids.iter().map(|(_, id)| *id).collect::<Vec<_>>()).await?;
        let snapshots = ids.iter().map(|(_, id)| documents.verify::<Snapshot>(*id, &context.trust));
        let snapshots = snapshots.collect::<Result<Vec<_>>>()?;
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if entries.len() + ids.len() > MAX_ENTRIES {
            entries.clear();
        }
        for ((id_text, _), snapshot) in ids.iter().zip(&snapshots) {
            entries.insert((*id_text).clone(), (snapshot.datasource.name.clone(), snapshot.relation.clone()));
        }
        Ok(snapshots)
    }

    /// Looks ids up as text, as parsing all of them on each call would cost more than the lookup.
    fn select_ids<'a>(&self, snapshot_ids: &'a [String], bindings: &[&Binding]) -> Result<Vec<(&'a String, Id)>> {
        let entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_bound = |(datasource, relation): &(Label, Relation)| {
            bindings.iter().any(|binding| binding.relation == *relation && binding.datasource == *datasource)
        };
        let selected = snapshot_ids.iter().filter(|id| entries.get(*id).is_none_or(is_bound));
        selected.map(|id| Ok((id, id.parse()?))).collect()
    }
}
