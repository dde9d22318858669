//! The PostgreSQL connector. Settings and locks are transaction-scoped, so a pooler in transaction mode works.

mod binary_format;
pub mod bulk_load;
mod catalog;
pub mod decode;
mod dependencies;
pub mod encode;
pub mod errors;
pub mod time_zone;

use rulebound_core::{
    Dialect, Reason, Result, ensure,
    names::{Name, Relation},
    types::DataType,
};
use rulebound_plan::documents::{Capability, Id, TableSchema};
use rulebound_sql::SqlType;

use crate::{
    Connector, DatasourceSettings, ForeignKeyDirection, IncomingForeignKey, ServerInfo, Session, TransactionMode,
    join_numbers,
};

const IDLE_TIMEOUT_SETTING: &str = "idle_in_transaction_session_timeout = '60s'";
const PARALLEL_COST_SETTING: &str = "parallel_tuple_cost = 0.002";

pub struct Postgres;

/// The two 31-bit keys of an advisory lock.
fn split_lock_key(Id([a, b, c, d, e, f, g, h, ..]): Id) -> (u32, u32) {
    (u32::from_be_bytes([a, b, c, d]) >> 1, u32::from_be_bytes([e, f, g, h]) >> 1)
}

#[async_trait::async_trait]
impl Connector for Postgres {
    fn get_dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn is_system_schema(&self, schema: &str) -> bool {
        schema.starts_with("pg_") || schema == "information_schema"
    }

    async fn read_server_info(&self, session: &mut Session) -> Result<ServerInfo> {
        let rows = session.run_batch("SHOW server_version_num; SHOW server_encoding; SHOW in_hot_standby").await?;
        let get_setting = |index: usize| rows.get(index).map_or("", |row| row.get_text(0));
        let major_version = get_setting(0).parse().unwrap_or(0) / 10_000;
        ensure!(
            (15..=18).contains(&major_version),
            UnsupportedDatasource,
            "PostgreSQL {major_version} is not supported; use 15 to 18"
        );
        ensure!(
            get_setting(1) == "UTF8",
            UnsupportedDatasource,
            "the database's encoding is {}; use UTF8",
            get_setting(1)
        );
        let common_capabilities =
            [Capability::Utc, Capability::CodePointOrder, Capability::HalfAwayFromZero, Capability::PostgresRegex];
        Ok(ServerInfo {
            capabilities: common_capabilities
                .into_iter()
                .chain((major_version >= 17).then_some(Capability::BuiltinCaseMapping))
                .collect(),
            major_version,
            is_read_only: get_setting(2) == "on",
            has_utc_time_zone: false,
            max_statement_bytes: usize::MAX,
        })
    }

    /// A standby has the identity of its primary.
    async fn read_server_identity(&self, session: &mut Session) -> Result<String> {
        let sql = "SELECT s.system_identifier, d.oid FROM pg_catalog.pg_control_system() AS s, pg_catalog.pg_database AS d \
            WHERE d.datname OPERATOR(pg_catalog.=) pg_catalog.current_database()";
        let row = session.run_batch(sql).await?.pop().unwrap_or_default();
        Ok(format!("{}/{}", row.get_text(0), row.get_text(1)))
    }

    fn build_begin_sql(&self, server: &ServerInfo, config: &DatasourceSettings, mode: TransactionMode) -> String {
        let settings = [
            "search_path = pg_catalog",
            "TimeZone = 'UTC'",
            "DateStyle = 'ISO, YMD'",
            "extra_float_digits = 1",
            "bytea_output = hex",
            "transform_null_equals = off",
            "quote_all_identifiers = off",
            "row_security = off",
            "client_min_messages = error",
            "jit = off",
            PARALLEL_COST_SETTING,
            "statement_timeout = 0",
            // Keeps a firewall or NAT from dropping the connection during a long statement.
            "tcp_keepalives_idle = 60",
            "tcp_keepalives_interval = 10",
            // These two abort a transaction whose runner is lost.
            "client_connection_check_interval = 500",
            IDLE_TIMEOUT_SETTING,
            &format!("work_mem = '{}MB'", config.work_memory_mb),
            &format!("lock_timeout = {}", config.lock_timeout.0.as_millis().max(1)),
        ];
        let isolation_and_access = match mode {
            TransactionMode::ReadOnly => "READ COMMITTED READ ONLY",
            TransactionMode::Snapshot => "REPEATABLE READ READ ONLY",
            TransactionMode::ReadWrite => "READ COMMITTED READ WRITE",
        };
        let disable_timeout = if server.major_version >= 17 { "; SET LOCAL transaction_timeout = 0" } else { "" };
        format!(
            "BEGIN ISOLATION LEVEL {isolation_and_access}{disable_timeout}; SET LOCAL {}",
            settings.join("; SET LOCAL ")
        )
    }

    fn get_temporary_schema(&self, _: &DatasourceSettings) -> Name {
        Name::from_internal("pg_temp")
    }

    fn build_use_temporary_schema_sql(&self, _: &DatasourceSettings) -> Option<String> {
        None
    }

    /// A temporary table cannot be scanned in parallel, and an unlogged one can. It is dropped before the commit, so no
    /// other session sees it.
    async fn prepare_bulk_load(
        &self,
        session: &mut Session,
        stage: String,
        config: &DatasourceSettings,
    ) -> Result<String> {
        let schema = &config.state_schema;
        let privilege_query =
            format!("SELECT 1 WHERE has_schema_privilege('{}', 'CREATE')", schema.replace('\'', "''"));
        if session.run_batch(&privilege_query).await?.is_empty() {
            return Ok(stage);
        }
        let table = format!("{}.rb_{}", Dialect::Postgres.quote_identifier(schema), uuid::Uuid::new_v4().simple());
        let replace_stage = format!(
            "CREATE UNLOGGED TABLE {table} (LIKE {stage}); DROP TABLE {stage}; CREATE TEMPORARY VIEW {stage} AS TABLE {table}"
        );
        session.run_batch(&replace_stage).await?;
        session.scratch_tables.push(table.clone());
        Ok(table)
    }

    fn build_reset_sql(&self, _: &[String]) -> Option<String> {
        None
    }

    fn build_advisory_lock_sql(&self, key: Id, _: &DatasourceSettings) -> String {
        let (high, low) = split_lock_key(key);
        format!("SELECT 1 FROM pg_advisory_xact_lock({high}, {low})")
    }

    async fn terminate_lock_holder(&self, session: &mut Session, key: Id) -> Result<()> {
        let (high, low) = split_lock_key(key);
        let holder_filter =
            format!("locktype = 'advisory' AND granted AND classid = {high} AND objid = {low} AND objsubid = 2");
        session
            .run_batch(&format!(
                "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_locks WHERE {holder_filter}"
            ))
            .await
            .map(drop)
    }

    fn build_schema_lock_sql(&self, relation: &Relation, mode: TransactionMode) -> String {
        let relation = Dialect::Postgres.quote_relation(relation);
        match mode {
            // `LOCK` rejects a materialized view, and is not allowed by column-level privileges.
            TransactionMode::ReadOnly => format!("SELECT FROM {relation} LIMIT 0"),
            // A query would take the snapshot before it waits for the lock.
            TransactionMode::Snapshot => format!("LOCK TABLE {relation} IN ACCESS SHARE MODE"),
            TransactionMode::ReadWrite => format!("LOCK TABLE {relation} IN ROW EXCLUSIVE MODE"),
        }
    }

    fn get_ordered_join_settings(&self) -> Option<[&'static str; 2]> {
        Some(["SET LOCAL enable_hashjoin = off", "SET LOCAL enable_hashjoin TO DEFAULT"])
    }

    fn get_change_join_settings(&self) -> Option<[&'static str; 2]> {
        Some(["SET LOCAL random_page_cost = 1", "SET LOCAL random_page_cost TO DEFAULT"])
    }

    fn get_lookup_join_settings(&self) -> Option<[&'static str; 2]> {
        Some(["SET LOCAL enable_mergejoin = off", "SET LOCAL enable_mergejoin TO DEFAULT"])
    }

    fn get_scan_settings(&self) -> Option<[String; 2]> {
        let [apply, restore] = self.get_idle_wait_settings()?;
        Some([
            format!("{apply}; SET LOCAL parallel_tuple_cost = 0.1"),
            format!("{restore}; SET LOCAL {PARALLEL_COST_SETTING}"),
        ])
    }

    fn get_idle_wait_settings(&self) -> Option<[String; 2]> {
        Some(
            ["idle_in_transaction_session_timeout = 0", IDLE_TIMEOUT_SETTING]
                .map(|setting| format!("SET LOCAL {setting}")),
        )
    }

    async fn build_use_server_time_zone_sql(&self, session: &mut Session) -> Result<Option<String>> {
        let cache = session.time_zone_cache.as_ref();
        let cache = cache.ok_or_else(|| Reason::Internal.with_message("the session has no time zone cache"))?;
        let time_zone = cache.get_time_zone().await?;
        let escaped_name = time_zone.replace('\\', "\\\\").replace('\'', "''");
        Ok((!matches!(&*time_zone, "UTC" | "Etc/UTC")).then(|| format!("SET LOCAL TimeZone = E'{escaped_name}'")))
    }

    fn get_use_utc_sql(&self) -> &'static str {
        "SET LOCAL TimeZone = 'UTC'"
    }

    async fn pin_utc_offset(&self, _: &mut Session) -> Result<Option<i64>> {
        Ok(None)
    }

    fn get_pre_write_sql(&self) -> Option<&'static str> {
        Some("SET LOCAL search_path TO DEFAULT")
    }

    fn get_view_read_settings(&self) -> Option<[&'static str; 2]> {
        Some([dependencies::USE_DEFAULT_SEARCH_PATH_IF_SAFE, "SET LOCAL search_path = pg_catalog"])
    }

    /// PostgreSQL checks foreign keys at the end of each statement.
    fn get_unchecked_foreign_key_settings(&self) -> Option<[&'static str; 2]> {
        None
    }

    async fn require_no_triggers(&self, _: &mut Session, _: &Relation, _: ForeignKeyDirection) -> Result<()> {
        Ok(())
    }

    async fn list_overlapping_tables(&self, session: &mut Session, table: &Relation) -> Result<Vec<Relation>> {
        dependencies::list_overlapping_tables(session, table).await
    }

    async fn verify_foreign_keys(&self, _: &mut Session, _: &Relation, _: ForeignKeyDirection) -> Result<()> {
        Ok(())
    }

    async fn list_incoming_foreign_keys(
        &self,
        session: &mut Session,
        table: &Relation,
    ) -> Result<Vec<IncomingForeignKey>> {
        dependencies::list_incoming_foreign_keys(session, table).await
    }

    async fn require_visible_foreign_keys(&self, _: &mut Session, _: &Relation) -> Result<()> {
        Ok(())
    }

    async fn read_storage_identity(&self, session: &mut Session, relation: &Relation) -> Result<Id> {
        dependencies::read_storage_identity(session, relation).await
    }

    fn get_post_write_sql(&self) -> Option<&'static str> {
        Some("SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL search_path = pg_catalog")
    }

    async fn check_warnings(&self, _: &mut Session) -> Result<()> {
        Ok(())
    }

    async fn read_table_schema(&self, session: &mut Session, relation: &Relation) -> Result<Option<TableSchema>> {
        catalog::read_table_schema(session, relation).await
    }

    async fn read_schema_fingerprint(&self, _: &mut Session, _: &Relation) -> Option<String> {
        None
    }

    async fn may_alter_rows(&self, session: &mut Session, relation: &Relation, _: u64) -> Result<bool> {
        catalog::may_alter_rows(session, relation).await
    }

    async fn estimate_row_count(&self, session: &mut Session, table: &Relation) -> Result<u64> {
        let sql = format!("EXPLAIN (FORMAT JSON) SELECT FROM {}", Dialect::Postgres.quote_relation(table));
        let row = session.run_batch(&sql).await?.pop().unwrap_or_default();
        let plan: serde_json::Value = serde_json::from_str(row.get_text(0)).unwrap_or_default();
        Ok(plan.pointer("/0/Plan/Plan Rows").and_then(serde_json::Value::as_f64).map_or(0, |rows| rows as u64))
    }

    fn format_column_type(&self, ty: DataType, _: bool) -> Result<String, String> {
        Ok(if let DataType::Varchar(length) = ty {
            format!("VARCHAR({length})")
        } else {
            SqlType::Of(ty).get_name(Dialect::Postgres)
        })
    }

    fn get_table_options(&self) -> &'static str {
        ""
    }

    fn build_ignore_conflict_clause(&self, key: &str) -> String {
        format!("ON CONFLICT ({key}) DO NOTHING")
    }

    fn build_in_list_predicate(&self, expression: &str, numbers: &[i64]) -> String {
        format!("{expression} = ANY ('{{{}}}')", join_numbers(numbers))
    }

    fn build_json_field_expression(&self, object: &str, name: &str) -> String {
        format!("({object} ->> {name})")
    }
}
