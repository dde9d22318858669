//! Creates a deployment's missing targets, quarantines and state tables.

use std::collections::BTreeMap;

use rulebound_connectors::{
    Datasource, Session, TransactionMode, add_privilege_context,
    state::{StateSchema, TableDefinition, build_internal_dataset},
};
use rulebound_core::{
    Result,
    names::{Name, Relation},
};
use rulebound_plan::documents::{Access, Id};
use rulebound_service::auth::Caller;
use rulebound_sql::program::{QUARANTINE_COLUMNS, QUARANTINE_KEY};

use super::ddl::build_create_table;
use crate::runner::Runner;

impl Runner {
    /// Returns the tables that were missing.
    pub async fn create_tables(&self, caller: &Caller, revision_id: Id) -> Result<Vec<Relation>> {
        let revision = self.load_authorized_revision(caller, revision_id).await?;
        // A datasource that is only read gets no entry, and so no state schema.
        let mut tables_by_datasource: BTreeMap<_, Vec<TableDefinition>> = BTreeMap::new();
        for (_, contract) in self.load_contracts(&revision).await? {
            for binding in revision.resolve_bindings(&contract)? {
                let dataset = match (binding.access, &contract.output) {
                    (Access::Write(_), Some(output)) => output.dataset.clone(),
                    (Access::Quarantine, _) => build_internal_dataset(&QUARANTINE_COLUMNS, &QUARANTINE_KEY)?,
                    (Access::Read, _) | (Access::Write(_), None) => continue,
                };
                let table = TableDefinition { relation: binding.relation.clone(), dataset, unique_column: None };
                tables_by_datasource.entry(binding.datasource.clone()).or_default().push(table);
            }
        }
        let mut created = Vec::new();
        for (name, tables) in tables_by_datasource {
            let datasource = self.datasources.get(&name)?;
            let _permit = datasource.acquire_permit()?;
            created.extend(create_missing_tables(&datasource, tables).await?);
        }
        Ok(created)
    }
}

async fn create_missing_tables(datasource: &Datasource, tables: Vec<TableDefinition>) -> Result<Vec<Relation>> {
    let (connector, state) = (datasource.connector, StateSchema(datasource));
    let tables: Vec<_> = state.list_table_definitions()?.into_iter().chain(tables).collect();
    let create = async |session: &mut Session| {
        session.acquire_advisory_locks(&[Id::hash_bytes("create tables")], &datasource.config).await?;
        // Every statement is built before the first one runs, because MySQL cannot roll DDL back.
        let mut missing_tables: Vec<(Relation, String)> = Vec::new();
        for table in &tables {
            let privilege = format!("access to `{}`", table.relation.schema);
            let schema = connector
                .read_table_schema(session, &table.relation)
                .await
                .map_err(add_privilege_context(privilege))?;
            if schema.is_none() && missing_tables.iter().all(|(relation, _)| *relation != table.relation) {
                missing_tables.push((table.relation.clone(), build_create_table(connector, table)?));
            }
        }
        for (Relation { schema, .. }, create_table) in &missing_tables {
            create_schema_if_missing(session, schema).await?;
            session.run_batch(create_table).await.map_err(add_privilege_context(format!("CREATE in `{schema}`")))?;
        }
        state.assign_uid(session).await?;
        session.commit().await.map(|()| missing_tables.into_iter().map(|(relation, _)| relation).collect())
    };
    datasource.run_in_transaction(TransactionMode::ReadWrite, create).await
}

/// `CREATE SCHEMA IF NOT EXISTS` needs the privilege even if the schema exists.
async fn create_schema_if_missing(session: &mut Session, schema: &Name) -> Result<()> {
    let query =
        format!("SELECT 1 FROM information_schema.schemata WHERE schema_name = '{}'", schema.replace('\'', "''"));
    if session.run_batch(&query).await?.is_empty() {
        let create_schema = format!("CREATE SCHEMA {}", session.connector.get_dialect().quote_identifier(schema));
        let privilege = format!("the right to create the schema `{schema}`");
        session.run_batch(&create_schema).await.map_err(add_privilege_context(privilege))?;
    }
    Ok(())
}
