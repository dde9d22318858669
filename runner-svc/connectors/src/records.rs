//! JSON records about a table, stored in the `positions` table under a 63-bit hash of their key.
//!
//! Checkpoints, mask records and writer records share that table, so that an existing state schema needs no new one.

use rulebound_core::{Dialect, Result, names::Relation};
use rulebound_plan::documents::{Id, to_canonical_json};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Datasource, Session, state::StateSchema};

/// The storage of one record.
pub struct RecordStore<'a> {
    pub state: StateSchema<'a>,
    /// The value of the `target` column.
    pub key_hash: i64,
}

impl<'a> RecordStore<'a> {
    pub fn with_key(datasource: &'a Datasource, key: &str) -> Self {
        let Id([a, b, c, d, e, f, g, h, ..]) = Id::hash_bytes(key);
        Self { state: StateSchema(datasource), key_hash: i64::from_be_bytes([a >> 1, b, c, d, e, f, g, h]) }
    }

    /// MySQL's table names may be case-insensitive.
    pub fn for_table(datasource: &'a Datasource, Relation { schema, name }: &Relation, record_kind: &str) -> Self {
        let key = format!("{schema}\n{name}\n{record_kind}");
        let key = match datasource.connector.get_dialect() {
            Dialect::Postgres => key,
            Dialect::Mysql => key.to_lowercase(),
        };
        Self::with_key(datasource, &key)
    }

    pub fn build_from_clause(&self, table: &str) -> String {
        format!("FROM {} WHERE target = {}", self.state.quote_table(table), self.key_hash)
    }

    pub async fn execute(&self, session: &mut Session, sql: &str) -> Result<u64> {
        session.execute(sql, &[]).await.map_err(self.state.add_error_context())
    }

    /// A record that does not parse is treated as missing.
    pub async fn load<T: DeserializeOwned>(&self, session: &mut Session) -> Result<Option<T>> {
        let sql = format!("SELECT reached {}", self.build_from_clause("positions"));
        let rows = session.run_batch(&sql).await.map_err(self.state.add_error_context())?;
        Ok(rows.first().and_then(|row| serde_json::from_str(row.get_text(0)).ok()))
    }

    /// Loads the records of several stores of one datasource with one query. Omits those that have none.
    pub async fn load_all<Key, T: DeserializeOwned>(
        stores: Vec<(Key, Self)>,
        session: &mut Session,
    ) -> Result<Vec<(Key, T)>> {
        let Some((_, Self { state, .. })) = stores.first() else { return Ok(Vec::new()) };
        let targets: Vec<i64> = stores.iter().map(|(_, store)| store.key_hash).collect();
        let predicate = state.0.connector.build_in_list_predicate("target", &targets);
        let sql = format!("SELECT target, reached FROM {} WHERE {predicate}", state.quote_table("positions"));
        let rows = session.run_batch(&sql).await.map_err(state.add_error_context())?;
        let find_record = |(key, store): (Key, Self)| {
            let row = rows.iter().find(|row| row.parse_number(0).is_ok_and(|target: i64| target == store.key_hash))?;
            Some((key, serde_json::from_str(row.get_text(1)).ok()?))
        };
        Ok(stores.into_iter().filter_map(find_record).collect())
    }

    pub async fn save(&self, session: &mut Session, record: &impl Serialize) -> Result<()> {
        self.delete(session).await?;
        let placeholder = self.state.0.connector.get_dialect().format_placeholder(1);
        let insert =
            format!("INSERT INTO {} VALUES ({}, {placeholder})", self.state.quote_table("positions"), self.key_hash);
        session
            .execute(&insert, &[Some(to_canonical_json(record)?)])
            .await
            .map(drop)
            .map_err(self.state.add_error_context())
    }

    /// Returns whether the record existed.
    pub async fn delete(&self, session: &mut Session) -> Result<bool> {
        Ok(self.execute(session, &format!("DELETE {}", self.build_from_clause("positions"))).await? > 0)
    }
}
