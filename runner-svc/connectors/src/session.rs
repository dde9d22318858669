//! A pooled connection. It returns to the pool only after a successful `release`, and is closed otherwise.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use arrow::array::RecordBatch;
use futures_util::{
    StreamExt,
    stream::{BoxStream, poll_fn},
};
use rulebound_core::{Result, ensure};
use rulebound_kernels::ScannedBatch;
use rulebound_plan::documents::{Id, StageColumn};
use rulebound_sql::program::{BulkLoad, Scan};
use sqlx::{AssertSqlSafe, MySql, Postgres, Row as _, pool::PoolConnection};

use crate::{
    Connector, DatasourceSettings, Row, ServerInfo, TransactionMode,
    errors::translate_error,
    mysql,
    pool::ConnectionPool,
    postgres::{self, time_zone::TimeZoneCache},
    time_zone::{SessionTimeZone, shift_instants},
};

enum Connection {
    Postgres(PoolConnection<Postgres>),
    Mysql(PoolConnection<MySql>),
}

pub struct Session {
    connection: Connection,
    pub connector: &'static dyn Connector,
    /// Set before rows are read, because the server's error messages may then contain their values.
    pub redacts_errors: bool,
    pub temporary_tables: Vec<String>,
    /// Regular tables that are dropped before the transaction commits.
    pub scratch_tables: Vec<String>,
    pub(crate) time_zone: SessionTimeZone,
    /// None on MySQL, where a session can read the zone itself.
    pub(crate) time_zone_cache: Option<Arc<TimeZoneCache>>,
    server: Option<ServerInfo>,
    /// Set while a scan runs, and if it fails. The driver can then leave a reply unread, and give it to the next query.
    has_unfinished_scan: bool,
    is_clean: bool,
}

macro_rules! with_connection {
    ($session:expr, $connection:ident => $call:expr) => {
        match &mut $session.connection {
            Connection::Postgres($connection) => $call,
            Connection::Mysql($connection) => $call,
        }
        .map_err(|error| translate_error(&error, $session.redacts_errors))
    };
}

macro_rules! decode_row {
    ($row:expr) => {
        Row::from_values((0..$row.len()).map(|index| $row.try_get_unchecked(index)))
    };
}

macro_rules! decode_rows {
    ($rows:expr) => {
        $rows.and_then(|rows| rows.iter().map(|row| decode_row!(row)).collect())
    };
}

macro_rules! bind_values {
    ($sql:expr, $values:expr) => {
        $values
            .iter()
            .fold(sqlx::query(AssertSqlSafe($sql)).persistent(false), |query, value| query.bind(value.as_deref()))
    };
}

impl Session {
    pub async fn open(pool: &ConnectionPool) -> Result<Self> {
        let (connection, time_zone_cache) = match pool {
            ConnectionPool::Postgres(pool, cache) => {
                cache.start_refresh();
                (pool.acquire().await.map(Connection::Postgres), Some(cache.clone()))
            }
            ConnectionPool::Mysql(pool) => (pool.acquire().await.map(Connection::Mysql), None),
        };
        let connection = connection.map_err(|error| translate_error(&error, false))?;
        Ok(Self {
            connection,
            connector: pool.get_connector(),
            redacts_errors: false,
            temporary_tables: Vec::new(),
            scratch_tables: Vec::new(),
            time_zone: SessionTimeZone::Utc,
            time_zone_cache,
            server: None,
            has_unfinished_scan: false,
            is_clean: false,
        })
    }

    /// Fails if the server's version or configuration is unsupported.
    pub async fn get_server_info(&mut self) -> Result<&ServerInfo> {
        let server = match self.server.take() {
            Some(server) => server,
            None => self.connector.read_server_info(self).await?,
        };
        Ok(self.server.insert(server))
    }

    pub async fn build_begin_sql(&mut self, config: &DatasourceSettings, mode: TransactionMode) -> Result<String> {
        let connector = self.connector;
        Ok(connector.build_begin_sql(self.get_server_info().await?, config, mode))
    }

    pub async fn begin(&mut self, config: &DatasourceSettings, mode: TransactionMode) -> Result<()> {
        let begin = self.build_begin_sql(config, mode).await?;
        self.run_batch(&begin).await.map(drop)
    }

    fn get_max_statement_bytes(&self) -> usize {
        self.server.as_ref().map_or(usize::MAX, |server| server.max_statement_bytes)
    }

    /// How many group numbers one statement may list. Each statement that reads groups scans the source.
    pub fn get_group_batch_size(&self) -> usize {
        // A number takes up to 21 bytes, a statement lists it up to twice, and its own text needs the rest.
        (self.get_max_statement_bytes() / 64).clamp(1, 250_000)
    }

    /// MySQL closes the connection on an oversized packet, which would be reported as an outage.
    fn check_statement_size(&self, sql: &str, values: &[Option<String>]) -> Result<()> {
        let value_bytes: usize = values.iter().map(|value| mysql::bulk_load::get_bound_size(value.as_deref())).sum();
        mysql::bulk_load::check_packet_size("a statement", sql.len().max(value_bytes), self.get_max_statement_bytes())
    }

    /// Sends statements without parameters in one round trip, and returns the rows of all of them.
    pub async fn run_batch(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.check_statement_size(sql, &[])?;
        with_connection!(self, connection => decode_rows!(sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut **connection).await))
    }

    pub async fn run_optional_batch(&mut self, sql: Option<impl AsRef<str>>) -> Result<()> {
        let Some(sql) = sql else { return Ok(()) };
        self.run_batch(sql.as_ref()).await.map(drop)
    }

    pub async fn acquire_advisory_locks(&mut self, keys: &[Id], config: &DatasourceSettings) -> Result<()> {
        let locks: Vec<_> = keys.iter().map(|key| self.connector.build_advisory_lock_sql(*key, config)).collect();
        let are_granted = self.run_batch(&locks.join("; ")).await?.iter().all(|row| row.get_text(0) == "1");
        ensure!(are_granted, LockTimeout, "a lock was not granted within `lock_timeout`");
        Ok(())
    }

    /// A query with parameters must select only text, and must run in a transaction because of connection poolers.
    pub async fn query(&mut self, sql: &str, values: &[Option<String>]) -> Result<Vec<Row>> {
        let sql = &*self.time_zone.rewrite_query(sql);
        if values.is_empty() {
            return self.run_batch(sql).await;
        }
        self.check_statement_size(sql, values)?;
        with_connection!(self, connection => decode_rows!(bind_values!(sql, values).fetch_all(&mut **connection).await))
    }

    /// Streams a query's rows.
    pub fn stream<'a>(&'a mut self, sql: &'a str, values: &'a [Option<String>]) -> BoxStream<'a, Result<Row>> {
        if let Err(error) = self.check_statement_size(sql, values) {
            return futures_util::stream::iter([Err(error)]).boxed();
        }
        let (redacts_errors, sql) = (self.redacts_errors, self.time_zone.rewrite_query(sql).into_owned());
        let translate = move |row: sqlx::Result<Row>| row.map_err(|error| translate_error(&error, redacts_errors));
        let mut rows = run_untraced(|| match &mut self.connection {
            Connection::Postgres(connection) => bind_values!(sql, values)
                .fetch(&mut **connection)
                .map(move |row| translate(row.and_then(|row| decode_row!(row))))
                .boxed(),
            Connection::Mysql(connection) => bind_values!(sql, values)
                .fetch(&mut **connection)
                .map(move |row| translate(row.and_then(|row| decode_row!(row))))
                .boxed(),
        });
        poll_fn(move |context| run_untraced(|| rows.poll_next_unpin(context))).boxed()
    }

    /// Streams a query's rows in batches.
    pub fn scan<'a>(&'a mut self, scan: &'a Scan, values: &'a [Option<String>]) -> BoxStream<'a, Result<ScannedBatch>> {
        let sql = self.time_zone.rewrite_query(&scan.statement.get_sql().text).into_owned();
        if let Err(error) = self.check_statement_size(&sql, values) {
            return futures_util::stream::iter([Err(error)]).boxed();
        }
        let mut batches = match &mut self.connection {
            Connection::Postgres(connection) => postgres::decode::scan_rows(connection, scan, sql, values).boxed(),
            Connection::Mysql(connection) => mysql::decode::scan_rows(connection, scan, sql, values).boxed(),
        };
        let (has_unfinished_scan, mut has_failed) = (&mut self.has_unfinished_scan, false);
        *has_unfinished_scan = true;
        let poll_batch = move |context: &mut Context<'_>| {
            let batch = ready!(run_untraced(|| batches.poll_next_unpin(context)));
            has_failed |= matches!(batch, Some(Err(_)));
            *has_unfinished_scan = has_failed || batch.is_some();
            Poll::Ready(batch)
        };
        poll_fn(poll_batch).boxed()
    }

    /// Returns the number of rows that were stored.
    pub async fn load_batches(&mut self, load: &BulkLoad, batches: BoxStream<'_, Result<RecordBatch>>) -> Result<u64> {
        let max_packet_bytes = self.get_max_statement_bytes();
        let batches = match self.time_zone {
            SessionTimeZone::FixedOffset { seconds } => {
                batches.map(move |batch| shift_instants(&batch?, load, seconds)).boxed()
            }
            SessionTimeZone::Utc | SessionTimeZone::Server(_) => batches,
        };
        match &mut self.connection {
            Connection::Postgres(connection) => postgres::encode::copy_batches(connection, load, batches).await,
            Connection::Mysql(connection) => {
                mysql::encode::insert_batches(connection, load, batches, max_packet_bytes).await
            }
        }
    }

    /// Loads rows of text.
    pub async fn bulk_load(
        &mut self,
        table: &str,
        columns: &[StageColumn],
        rows: BoxStream<'_, Result<Row>>,
    ) -> Result<()> {
        let max_packet_bytes = self.get_max_statement_bytes();
        match &mut self.connection {
            Connection::Postgres(connection) => postgres::bulk_load::copy_rows(connection, table, columns, rows).await,
            Connection::Mysql(connection) => {
                mysql::bulk_load::insert_rows(connection, table, columns, rows, max_packet_bytes).await
            }
        }
    }

    /// Returns the number of affected rows.
    pub async fn execute(&mut self, sql: &str, values: &[Option<String>]) -> Result<u64> {
        self.check_statement_size(sql, values)?;
        with_connection!(self, connection => match values {
            [] => sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **connection).await,
            _ => bind_values!(sql, values).execute(&mut **connection).await,
        }.map(|result| result.rows_affected()))
    }

    pub async fn commit(&mut self) -> Result<()> {
        for table in std::mem::take(&mut self.scratch_tables) {
            self.run_batch(&format!("DROP TABLE {table} CASCADE")).await?;
        }
        self.run_batch("COMMIT").await.map(drop)
    }

    /// Rolls back any open transaction. If that fails, the connection is closed, which also rolls back.
    pub async fn release(mut self) {
        if self.has_unfinished_scan {
            return;
        }
        let reset =
            self.connector.build_reset_sql(&self.temporary_tables).map_or(String::new(), |reset| format!("; {reset}"));
        let timeout = std::time::Duration::from_secs(5);
        self.is_clean =
            matches!(tokio::time::timeout(timeout, self.run_batch(&format!("ROLLBACK{reset}"))).await, Ok(Ok(_)));
    }
}

/// The driver would enter and exit the current span for each row, which costs as much as decoding it.
fn run_untraced<T>(operation: impl FnOnce() -> T) -> T {
    tracing::dispatcher::with_default(&tracing::Dispatch::none(), operation)
}

impl Drop for Session {
    fn drop(&mut self) {
        match &mut self.connection {
            _ if self.is_clean => {}
            Connection::Postgres(connection) => connection.close_on_drop(),
            Connection::Mysql(connection) => connection.close_on_drop(),
        }
    }
}
