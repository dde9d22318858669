//! Records which deployments write a table, so that deployments of different metadata stores detect each other.

use std::collections::BTreeMap;

use rulebound_core::{
    Result,
    names::{Label, Relation},
};
use rulebound_plan::documents::Id;

use crate::{Datasource, Session, TransactionMode, records::RecordStore};

/// For each deployment that writes a table, whether its strategy can delete.
pub type TargetWriters = BTreeMap<Label, bool>;

pub struct TargetWriterStore<'a>(pub &'a Datasource);

impl<'a> TargetWriterStore<'a> {
    fn get_record_store(&self, table: &Relation) -> RecordStore<'a> {
        RecordStore::for_table(self.0, table, "writers")
    }

    /// Omits the tables that have no record.
    pub async fn load_writers<'t>(
        &self,
        session: &mut Session,
        tables: impl IntoIterator<Item = &'t Relation>,
    ) -> Result<BTreeMap<&'t Relation, TargetWriters>> {
        let stores: Vec<_> = tables.into_iter().map(|table| (table, self.get_record_store(table))).collect();
        Ok(RecordStore::load_all(stores, session).await?.into_iter().collect())
    }

    /// Requires the transaction of [`Self::begin_update`].
    pub async fn save_writers(&self, session: &mut Session, table: &Relation, writers: &TargetWriters) -> Result<()> {
        self.get_record_store(table).save(session, writers).await
    }

    /// Starts a transaction that excludes all other updates of these records.
    pub async fn begin_update(&self, session: &mut Session) -> Result<()> {
        let config = &self.0.config;
        session.begin(config, TransactionMode::ReadWrite).await?;
        let lock_key = Id::hash_bytes(format!("target writers {}", config.state_schema));
        session.acquire_advisory_locks(&[lock_key], config).await
    }

    pub async fn commit_update(&self, session: &mut Session) -> Result<()> {
        session.commit().await?;
        session.run_optional_batch(self.0.connector.build_reset_sql(&[])).await
    }
}
