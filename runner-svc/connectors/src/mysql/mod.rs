//! The MySQL connector. Temporary tables and named locks outlive a transaction, so each session is reset explicitly.

pub mod bulk_load;
mod catalog;
pub mod decode;
mod dependencies;
pub mod encode;
pub mod errors;

use rulebound_core::{
    Dialect, Reason, Result, bail, ensure,
    names::{Name, Relation},
    types::DataType,
};
use rulebound_plan::documents::{Capability, Id, TableSchema};
use rulebound_sql::program::get_mysql_column_type;

use self::errors::VALUE_EXCEEDS_PACKET;
use crate::{
    Connector, DatasourceSettings, ForeignKeyDirection, IncomingForeignKey, ServerInfo, Session, TransactionMode,
    join_numbers,
};

pub struct Mysql;

fn get_lock_timeout_seconds(config: &DatasourceSettings) -> u128 {
    config.lock_timeout.0.as_millis().div_ceil(1_000).clamp(1, 31_536_000)
}

#[async_trait::async_trait]
impl Connector for Mysql {
    fn get_dialect(&self) -> Dialect {
        Dialect::Mysql
    }

    fn is_system_schema(&self, schema: &str) -> bool {
        ["mysql", "sys", "information_schema", "performance_schema"]
            .iter()
            .any(|system_schema| system_schema.eq_ignore_ascii_case(schema))
    }

    async fn read_server_info(&self, session: &mut Session) -> Result<ServerInfo> {
        let sql = "SELECT version(), @@log_bin AND @@binlog_format = 'STATEMENT', @@read_only, @@max_allowed_packet, \
            @@GLOBAL.time_zone, @@system_time_zone";
        let row = session.run_batch(sql).await?.pop().unwrap_or_default();
        let (version, has_statement_binlog) = (row.get_text(0), row.get_text(1) == "1");
        let version_parts: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
        let is_supported =
            matches!(version_parts.as_slice(), [8, 0, (33..), ..] | [8, 4, ..] | [9, ..]) && !version.contains("TiDB");
        ensure!(
            is_supported,
            UnsupportedDatasource,
            "the server is version {version}; use MySQL 8.0.33 or later, 8.4 or 9"
        );
        ensure!(!has_statement_binlog, UnsupportedDatasource, "`binlog_format` is STATEMENT; set it to ROW or MIXED");
        Ok(ServerInfo {
            capabilities: [
                Capability::Utc,
                Capability::CodePointOrder,
                Capability::HalfAwayFromZero,
                Capability::IcuRegex,
            ]
            .into(),
            major_version: version_parts.first().copied().unwrap_or_default(),
            is_read_only: row.get_text(2) == "1",
            has_utc_time_zone: matches!((row.get_text(4), row.get_text(5)), ("+00:00" | "UTC", _) | ("SYSTEM", "UTC")),
            max_statement_bytes: row.parse_number(3)?,
        })
    }

    async fn read_server_identity(&self, session: &mut Session) -> Result<String> {
        Ok(session.run_batch("SELECT @@server_uuid").await?.pop().unwrap_or_default().get_text(0).into())
    }

    fn build_begin_sql(&self, _: &ServerInfo, config: &DatasourceSettings, mode: TransactionMode) -> String {
        // A session may be idle, or its result unread, for as long as the run's other session is busy.
        let idle_seconds =
            config.time_limit.0.as_secs().saturating_add(config.lock_timeout.0.as_secs()).clamp(3_600, 2_000_000);
        let (lock_seconds, work_memory_bytes) =
            (get_lock_timeout_seconds(config), u64::from(config.work_memory_mb.get()) << 20);
        let access = if mode == TransactionMode::ReadWrite { "READ WRITE" } else { "READ ONLY" };
        let isolation = if mode == TransactionMode::Snapshot { "REPEATABLE-READ" } else { "READ-COMMITTED" };
        format!(
            "SET NAMES utf8mb4 COLLATE utf8mb4_0900_bin, time_zone = '+00:00', transaction_isolation = '{isolation}', \
             sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION,ERROR_FOR_DIVISION_BY_ZERO,ONLY_FULL_GROUP_BY', \
             autocommit = 1, completion_type = 'NO_CHAIN', unique_checks = 1, foreign_key_checks = 1, sql_notes = 0, \
             sql_auto_is_null = 0, sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615, \
             div_precision_increment = 4, max_execution_time = 0, wait_timeout = {idle_seconds}, \
             net_read_timeout = {idle_seconds}, net_write_timeout = {idle_seconds}, lock_wait_timeout = {lock_seconds}, \
             innodb_lock_wait_timeout = {lock_seconds}, sort_buffer_size = {work_memory_bytes}, join_buffer_size = {work_memory_bytes}, \
             tmp_table_size = {work_memory_bytes}, range_optimizer_max_mem_size = {work_memory_bytes}; START TRANSACTION {access}"
        )
    }

    fn get_temporary_schema(&self, config: &DatasourceSettings) -> Name {
        config.state_schema.clone()
    }

    fn build_use_temporary_schema_sql(&self, config: &DatasourceSettings) -> Option<String> {
        Some(format!("USE {}", Dialect::Mysql.quote_identifier(&config.state_schema)))
    }

    async fn prepare_bulk_load(&self, _: &mut Session, stage: String, _: &DatasourceSettings) -> Result<String> {
        Ok(stage)
    }

    fn build_reset_sql(&self, temporary_tables: &[String]) -> Option<String> {
        let drop_tables = (!temporary_tables.is_empty())
            .then(|| format!("; DROP TEMPORARY TABLE IF EXISTS {}", temporary_tables.join(", ")));
        Some(format!("DO release_all_locks(); {}{}", self.get_use_utc_sql(), drop_tables.unwrap_or_default()))
    }

    fn build_advisory_lock_sql(&self, key: Id, config: &DatasourceSettings) -> String {
        format!("SELECT get_lock('{key}', {})", get_lock_timeout_seconds(config))
    }

    async fn terminate_lock_holder(&self, session: &mut Session, key: Id) -> Result<()> {
        for connection_id in session
            .run_batch(&format!("SELECT is_used_lock('{key}')"))
            .await?
            .iter()
            .filter_map(|row| row.parse_count(0).ok())
        {
            match session.run_batch(&format!("KILL {connection_id}")).await {
                Err(error) if error.reason != Reason::NotFound => return Err(error),
                Ok(_) | Err(_) => {}
            }
        }
        Ok(())
    }

    /// `LOCK TABLES` would commit. A query takes a metadata lock for the transaction, and upgrading that lock later
    /// would deadlock with waiting DDL.
    fn build_schema_lock_sql(&self, relation: &Relation, mode: TransactionMode) -> String {
        let intent = if mode == TransactionMode::ReadWrite { " FOR UPDATE" } else { "" };
        format!("SELECT 1 FROM {} LIMIT 0{intent}", Dialect::Mysql.quote_relation(relation))
    }

    fn get_ordered_join_settings(&self) -> Option<[&'static str; 2]> {
        None
    }

    fn get_change_join_settings(&self) -> Option<[&'static str; 2]> {
        None
    }

    fn get_lookup_join_settings(&self) -> Option<[&'static str; 2]> {
        None
    }

    fn get_scan_settings(&self) -> Option<[String; 2]> {
        None
    }

    fn get_idle_wait_settings(&self) -> Option<[String; 2]> {
        None
    }

    async fn build_use_server_time_zone_sql(&self, session: &mut Session) -> Result<Option<String>> {
        Ok((!session.get_server_info().await?.has_utc_time_zone).then(|| "SET time_zone = @@GLOBAL.time_zone".into()))
    }

    fn get_use_utc_sql(&self) -> &'static str {
        "SET time_zone = '+00:00'"
    }

    /// A `TIMESTAMP` is written and compared as local time, which is ambiguous in a daylight-saving overlap.
    async fn pin_utc_offset(&self, session: &mut Session) -> Result<Option<i64>> {
        let sql = "SET time_zone = concat(if(now() < utc_timestamp(), '-', '+'), \
            time_format(sec_to_time(abs(timestampdiff(SECOND, utc_timestamp(), now()))), '%H:%i')); \
            SELECT timestampdiff(SECOND, utc_timestamp(), now())";
        session.run_batch(sql).await?.pop().unwrap_or_default().parse_number(0).map(Some)
    }

    fn get_pre_write_sql(&self) -> Option<&'static str> {
        None
    }

    fn get_view_read_settings(&self) -> Option<[&'static str; 2]> {
        None
    }

    fn get_unchecked_foreign_key_settings(&self) -> Option<[&'static str; 2]> {
        Some(["SET foreign_key_checks = 0", "SET foreign_key_checks = 1"])
    }

    async fn require_no_triggers(
        &self,
        session: &mut Session,
        table: &Relation,
        direction: ForeignKeyDirection,
    ) -> Result<()> {
        dependencies::require_no_triggers(session, table, direction).await
    }

    /// A MySQL partition is not a table.
    async fn list_overlapping_tables(&self, _: &mut Session, _: &Relation) -> Result<Vec<Relation>> {
        Ok(Vec::new())
    }

    async fn verify_foreign_keys(
        &self,
        session: &mut Session,
        table: &Relation,
        direction: ForeignKeyDirection,
    ) -> Result<()> {
        dependencies::verify_foreign_keys(session, table, direction).await
    }

    async fn list_incoming_foreign_keys(
        &self,
        session: &mut Session,
        table: &Relation,
    ) -> Result<Vec<IncomingForeignKey>> {
        dependencies::list_incoming_foreign_keys(session, table).await
    }

    async fn require_visible_foreign_keys(&self, session: &mut Session, table: &Relation) -> Result<()> {
        dependencies::require_visible_foreign_keys(session, table).await
    }

    async fn read_storage_identity(&self, session: &mut Session, relation: &Relation) -> Result<Id> {
        dependencies::read_storage_identity(session, relation).await
    }

    fn get_post_write_sql(&self) -> Option<&'static str> {
        None
    }

    async fn check_warnings(&self, session: &mut Session) -> Result<()> {
        if let Some(warning) = session.run_batch("SHOW WARNINGS LIMIT 1").await?.first() {
            ensure!(warning.get_text(1) != "1301", DatabaseError, "{VALUE_EXCEEDS_PACKET} (warning 1301)");
            bail!(DatabaseError, "the database warned that a value was not exact (warning {})", warning.get_text(1));
        }
        Ok(())
    }

    async fn read_table_schema(&self, session: &mut Session, relation: &Relation) -> Result<Option<TableSchema>> {
        catalog::read_table_schema(session, relation).await
    }

    /// `None` for a view, because its definition does not cover its base tables.
    async fn read_schema_fingerprint(&self, session: &mut Session, relation: &Relation) -> Option<String> {
        let row = session
            .run_batch(&format!("SHOW CREATE TABLE {}", Dialect::Mysql.quote_relation(relation)))
            .await
            .ok()?
            .pop()?;
        row.get_optional_text(1).filter(|definition| definition.starts_with("CREATE TABLE")).map(Into::into)
    }

    /// Reading back a few rows is cheaper than querying the catalog.
    async fn may_alter_rows(&self, session: &mut Session, relation: &Relation, row_count: u64) -> Result<bool> {
        Ok(row_count <= 1_000 || catalog::may_alter_rows(session, relation).await?)
    }

    async fn estimate_row_count(&self, session: &mut Session, table: &Relation) -> Result<u64> {
        const ROWS_COLUMN: usize = 9;
        let sql = format!("EXPLAIN FORMAT=TRADITIONAL SELECT 1 FROM {}", Dialect::Mysql.quote_relation(table));
        Ok(session.run_batch(&sql).await?.first().and_then(|row| row.parse_count(ROWS_COLUMN).ok()).unwrap_or(0))
    }

    fn format_column_type(&self, ty: DataType, is_key: bool) -> Result<String, String> {
        match ty {
            DataType::Text if is_key => Err("on MySQL a text key needs a length: declare it `varchar(n)`".into()),
            // A longer `varchar` does not fit InnoDB's row. The run checks the declared length before it writes.
            DataType::Varchar(4_001..) if !is_key => Ok(get_mysql_column_type(DataType::Text)),
            _ => Ok(get_mysql_column_type(ty)),
        }
    }

    fn get_table_options(&self) -> &'static str {
        " ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 COLLATE=utf8mb4_0900_bin"
    }

    fn build_ignore_conflict_clause(&self, key: &str) -> String {
        format!("ON DUPLICATE KEY UPDATE {key} = {key}")
    }

    fn build_in_list_predicate(&self, expression: &str, numbers: &[i64]) -> String {
        format!("{expression} IN ({})", join_numbers(numbers))
    }

    fn build_json_field_expression(&self, object: &str, name: &str) -> String {
        format!("json_unquote(nullif(json_extract({object}, concat('$.\"', {name}, '\"')), CAST('null' AS JSON)))")
    }
}
