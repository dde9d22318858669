//! The highest publication number of each deployment, which prevents a rollback of the metadata store from going unnoticed.

use rulebound_core::{Result, ensure, names::Label};
use rulebound_plan::{
    documents::{Id, Publication, build_foreign_publication_error},
    signing::Verified,
};
use rulebound_store::Store;

use super::{StateSchema, is_state_inaccessible};
use crate::{Session, TransactionMode};

impl StateSchema<'_> {
    /// The number and id of the latest publication recorded in this datasource.
    pub async fn find_last_publication(&self, session: &mut Session, deployment: &Label) -> Result<Option<(u32, Id)>> {
        let sql =
            format!("SELECT number, id FROM {} WHERE deployment = '{deployment}'", self.quote_table("publications"));
        let Some(row) = session.run_batch(&sql).await.map_err(self.add_error_context())?.pop() else { return Ok(None) };
        Ok(Some((row.parse_number(0)?, row.get_text(1).parse()?)))
    }

    /// Refuses a publication that is older than the recorded one or belongs to another metadata store, and records a
    /// newer one. Must not be called in a transaction.
    pub async fn record_publication(
        &self,
        session: &mut Session,
        store: &Store,
        publication: &Verified<Publication>,
    ) -> Result<()> {
        let (deployment, number, id) = (&publication.deployment, publication.number, publication.id);
        let last_publication = self.find_last_publication(session, deployment).await?;
        if let Some((last_number, last_id)) = last_publication {
            if last_id == id {
                return Ok(());
            }
            let is_in_store = store.has_document(last_id).await?;
            if !is_in_store && publication.after_number < Some(last_number) {
                return Err(build_foreign_publication_error(deployment, &self.0.name, last_number));
            }
        }
        if session.get_server_info().await?.is_read_only
            && last_publication.is_none_or(|(last_number, _)| last_number < number)
        {
            return Ok(());
        }
        let (table, begin) = (
            self.quote_table("publications"),
            session.build_begin_sql(&self.0.config, TransactionMode::ReadWrite).await?,
        );
        if last_publication.is_none_or(|(last_number, _)| last_number < number) {
            let upsert = format!(
                "{begin}; INSERT INTO {table} VALUES ('{deployment}', {number}, '{id}') {};
                 UPDATE {table} SET number = {number}, id = '{id}' WHERE deployment = '{deployment}' AND number < {number}; COMMIT",
                self.0.connector.build_ignore_conflict_clause("deployment")
            );
            session.run_batch(&upsert).await.map_err(self.add_error_context())?;
        }
        let (last_number, last_id) = self.find_last_publication(session, deployment).await?.unwrap_or((number, id));
        ensure!(
            last_id == id,
            StalePublication,
            "the store has publication {number} of `{deployment}`, and the datasource has recorded a different one numbered {last_number}. \
             If the store was restored on purpose, run `rulebound publish {deployment} --after {last_number}`"
        );
        Ok(())
    }

    /// For a datasource that is only read: a missing or inaccessible state schema is not an error.
    pub async fn record_publication_if_possible(
        &self,
        session: &mut Session,
        store: &Store,
        publication: &Verified<Publication>,
    ) -> Result<()> {
        match self.record_publication(session, store, publication).await {
            Err(error) if is_state_inaccessible(&error) => session.run_batch("ROLLBACK").await.map(drop),
            result => result,
        }
    }
}
