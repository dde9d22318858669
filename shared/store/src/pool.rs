//! The store's connections. Queries are written for sqlx's `Any`, but its pool cannot run behind a connection pooler:
//! it sends `extra_float_digits` at startup, and it prepares and executes a statement in separate transactions.

use std::time::Duration;

use futures_util::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};
use rulebound_connection::enable_keepalive;
use sqlx::{
    Any, AssertSqlSafe, Database, Either, Execute, Executor, PgPool, Postgres, SqlStr, Sqlite, SqlitePool,
    any::{AnyArguments, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo},
    migrate::Migrator,
    pool::PoolOptions,
    postgres::PgConnectOptions,
    sqlite::SqliteConnectOptions,
};
use sqlx_core::any::AnyConnectionBackend;

/// Settings are per transaction, as a pooler shares sessions. The timeout frees the row locks of a frozen replica.
const POSTGRES_BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '20s'";
/// An arbitrary key. The lock is transaction-scoped, as a pooler could run a session's unlock on another connection.
const POSTGRES_MIGRATION_LOCK: &str = "SELECT pg_advisory_xact_lock(8247617491617887854)";

type QueryOutput = Either<AnyQueryResult, AnyRow>;

#[derive(Clone, Debug)]
pub enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

#[derive(Debug)]
pub enum Transaction {
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(sqlx::Transaction<'static, Postgres>),
}

fn build_pool_options<D: Database>() -> PoolOptions<D> {
    PoolOptions::new().max_connections(8).acquire_timeout(Duration::from_secs(5))
}

/// A named prepared statement exists on only one of a pooler's server connections.
pub fn disable_statement_cache(options: PgConnectOptions) -> PgConnectOptions {
    options.statement_cache_capacity(0)
}

pub fn open_postgres(options: PgConnectOptions) -> PgPool {
    enable_keepalive(build_pool_options()).connect_lazy_with(disable_statement_cache(options))
}

impl Pool {
    pub fn open_sqlite(options: SqliteConnectOptions, pragmas: String) -> Self {
        let pool_options =
            build_pool_options::<Sqlite>().test_before_acquire(false).after_connect(move |connection, _| {
                let pragmas = sqlx::raw_sql(AssertSqlSafe(pragmas.clone()));
                Box::pin(async { pragmas.execute(connection).await.map(drop) })
            });
        Self::Sqlite(pool_options.connect_lazy_with(options))
    }

    /// The open connections, and the idle ones among them.
    pub fn count_connections(&self) -> (u32, usize) {
        match self {
            Self::Sqlite(pool) => (pool.size(), pool.num_idle()),
            Self::Postgres(pool) => (pool.size(), pool.num_idle()),
        }
    }

    pub async fn begin(&self) -> sqlx::Result<Transaction> {
        match self {
            Self::Sqlite(pool) => pool.begin_with("BEGIN IMMEDIATE").await.map(Transaction::Sqlite),
            Self::Postgres(pool) => pool.begin_with(POSTGRES_BEGIN).await.map(Transaction::Postgres),
        }
    }

    pub async fn run_migrations(&self, mut migrator: Migrator) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(pool) => Ok(migrator.run(pool).await?),
            Self::Postgres(pool) => {
                let mut transaction = pool.begin_with(POSTGRES_BEGIN).await?;
                transaction.execute(POSTGRES_MIGRATION_LOCK).await?;
                migrator.set_locking(false).run_direct(None, &mut *transaction, false).await?;
                transaction.commit().await
            }
        }
    }

    /// Runs one statement, and returns its output only after it has committed.
    async fn run_statement(&self, sql: SqlStr, arguments: Option<AnyArguments>) -> sqlx::Result<Vec<QueryOutput>> {
        if let Self::Sqlite(pool) = self {
            let mut connection = pool.acquire().await?;
            return AnyConnectionBackend::fetch_many(&mut *connection, sql, true, arguments).try_collect().await;
        }
        let mut transaction = self.begin().await?;
        let output = transaction.get_backend().fetch_many(sql, true, arguments).try_collect().await?;
        transaction.commit().await?;
        Ok(output)
    }
}

impl Transaction {
    pub async fn commit(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(transaction) => transaction.commit().await,
            Self::Postgres(transaction) => transaction.commit().await,
        }
    }

    fn get_backend(&mut self) -> &mut dyn AnyConnectionBackend {
        match self {
            Self::Sqlite(transaction) => &mut **transaction,
            Self::Postgres(transaction) => &mut **transaction,
        }
    }
}

/// Reads `output` to its end, so that an error after the first row is not lost.
fn fetch_first_row(output: BoxStream<'_, sqlx::Result<QueryOutput>>) -> BoxFuture<'_, sqlx::Result<Option<AnyRow>>> {
    output.try_fold(None, |first_row, item| future::ok(first_row.or(item.right()))).boxed()
}

impl<'c> Executor<'c> for &'c Pool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, mut query: E) -> BoxStream<'e, sqlx::Result<QueryOutput>>
    where
        'c: 'e,
    {
        let (arguments, sql) = (query.take_arguments().map_err(sqlx::Error::Encode), query.sql());
        let output = async move { self.run_statement(sql, arguments?).await };
        output.map_ok(|output| stream::iter(output).map(Ok)).try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(
        self,
        query: E,
    ) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        fetch_first_row(self.fetch_many(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, types: &'e [AnyTypeInfo]) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'c: 'e,
    {
        async move { self.begin().await?.get_backend().prepare_with(sql, types).await }.boxed()
    }
}

impl<'c> Executor<'c> for &'c mut Transaction {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, mut query: E) -> BoxStream<'e, sqlx::Result<QueryOutput>>
    where
        'c: 'e,
    {
        match query.take_arguments() {
            Ok(arguments) => self.get_backend().fetch_many(query.sql(), true, arguments),
            Err(error) => stream::once(future::err(sqlx::Error::Encode(error))).boxed(),
        }
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(
        self,
        query: E,
    ) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        fetch_first_row(self.fetch_many(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, types: &'e [AnyTypeInfo]) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.get_backend().prepare_with(sql, types)
    }
}
