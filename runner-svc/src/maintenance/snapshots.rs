//! Captures and signs the live schema of each relation that a deployment binds.

use std::collections::BTreeSet;

use rulebound_connectors::{Datasource, Session, TransactionMode, add_privilege_context, state::StateSchema};
use rulebound_core::{Reason, Result};
use rulebound_plan::documents::{Deployment, Document, Id, Snapshot};
use rulebound_service::{Context, auth::Caller};

use crate::runner::Runner;

impl Runner {
    /// Returns the ids of the stored snapshots.
    pub async fn capture_schemas(&self, caller: &Caller, revision_id: Id) -> Result<Vec<Id>> {
        let revision = self.load_authorized_revision(caller, revision_id).await?;
        let Context { store, key, trust } = &*self.context;
        let mut snapshot_ids = Vec::new();
        for name in revision.list_datasources() {
            let datasource = self.datasources.get(&name)?;
            let _permit = datasource.acquire_permit()?;
            let read = async |session: &mut Session| read_snapshots(&datasource, session, &revision).await;
            for snapshot in datasource.run_in_transaction(TransactionMode::ReadOnly, read).await? {
                snapshot_ids.push(store.save_document(&snapshot, key, trust, caller.name()).await?);
            }
        }
        Ok(snapshot_ids)
    }
}

async fn read_snapshots(
    datasource: &Datasource,
    session: &mut Session,
    revision: &Deployment,
) -> Result<Vec<Snapshot>> {
    let name = &datasource.name;
    let profile = match revision.writes_to(name) {
        true => StateSchema(datasource).read_profile(session).await?,
        false => StateSchema(datasource).read_source_profile(session).await?,
    };
    let relations: BTreeSet<_> = revision
        .bindings
        .iter()
        .filter(|binding| binding.datasource == *name)
        .map(|binding| binding.relation.clone())
        .collect();
    let mut snapshots = Vec::new();
    for relation in relations {
        let schema = datasource.connector.read_table_schema(session, &relation).await;
        let schema = schema.map_err(add_privilege_context(format!("access to `{relation}`")))?.ok_or_else(|| {
            Reason::MissingRelation.with_message(format!(
                "`{relation}` does not exist in `{name}`, or the datasource's account has no privilege on it; \
                 `--create-tables` creates a missing target"
            ))
        })?;
        snapshots.push(Snapshot { datasource: profile.clone(), schema, relation });
    }
    Ok(snapshots)
}
