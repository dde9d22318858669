//! The metadata store, on SQLite or PostgreSQL. Each query is written once for both. Stored documents are untrusted
//! until their signature is verified.

mod audit;
mod documents;
mod lifecycle;
mod ownership;
mod page;
mod pool;
mod publications;
mod run;
mod run_history;

use std::{fs::File, path::Path};

pub use audit::AuditEvent;
pub use documents::{DocumentSet, StoredDocument};
pub use ownership::TargetWrite;
pub use page::Page;
use pool::{Pool, Transaction};
use rulebound_connection::{ConnectOptions, UrlSource, describe_tls_error, secrets::describe_path};
use rulebound_core::{Error, Reason, Result, bail, names::Label};
pub use run::{CheckResult, CommitState, Counts, Run, RunBackend, RunError, RunPhase, RunState, StepCounts, Verdict};
pub use run_history::{RunRecord, RunUpdateOutcome};
use sqlx::{
    SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
    sqlite::SqliteConnectOptions,
};

const SQLITE_PRAGMAS: &str = "PRAGMA busy_timeout = 20000; PRAGMA journal_mode = WAL";

/// The SQL that differs between the two engines.
struct StoreDialect {
    schema_sql: &'static str,
    /// The store's clock in milliseconds, so that clock skew between replicas does not matter.
    now_ms_expression: &'static str,
}

const SQLITE: StoreDialect = StoreDialect {
    schema_sql: concat!(
        include_str!("../migrations/1_tables.sql"),
        include_str!("../migrations/1_triggers.sqlite.sql")
    ),
    now_ms_expression: "CAST(unixepoch('subsec') * 1000 AS BIGINT)",
};

const POSTGRES: StoreDialect = StoreDialect {
    schema_sql: concat!(
        include_str!("../migrations/1_tables.sql"),
        include_str!("../migrations/1_triggers.postgres.sql")
    ),
    now_ms_expression: "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)",
};

#[derive(Clone)]
pub struct Store {
    pool: Pool,
    /// For run records. If a crash of the store loses recent updates, the ledger still has the outcomes.
    async_commit_pool: Pool,
    dialect: &'static StoreDialect,
}

impl Store {
    pub async fn open_sqlite(path: &Path) -> Result<Self> {
        let to_config_error = |error: std::io::Error| {
            Reason::InvalidConfig.with_message(format!("metadata store {}: {error}", describe_path(path)))
        };
        let path = std::path::absolute(path).map_err(to_config_error)?;
        // SQLite has no lock for migrations, and several processes may start at once.
        let lock = File::create(path.with_extension("lock")).map_err(to_config_error)?;
        let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock))
            .await
            .map_err(to_task_error)?
            .map_err(to_config_error)?;
        let options = SqliteConnectOptions::new().filename(&path).create_if_missing(true);
        let pool = Pool::open_sqlite(options.clone(), SQLITE_PRAGMAS.into());
        // Commits return before they are flushed to disk.
        let async_commit_pool = Pool::open_sqlite(options, format!("{SQLITE_PRAGMAS}; PRAGMA synchronous = NORMAL"));
        Self { pool, async_commit_pool, dialect: &SQLITE }.run_migrations().await
    }

    pub async fn open_postgres(url_source: UrlSource) -> Result<Self> {
        let require_postgres = |options| -> Result<_> {
            match options {
                ConnectOptions::Postgres(options) => Ok(options),
                ConnectOptions::Mysql(_) => {
                    bail!(InvalidConfig, "`store.url` must begin with postgres://; for SQLite, set `store.path`")
                }
            }
        };
        let settings = url_source.load_settings()?;
        let postgres_pool = pool::open_postgres(require_postgres(settings.options.clone())?);
        let pool = Pool::Postgres(postgres_pool.clone());
        let store = Self { async_commit_pool: pool.clone(), pool, dialect: &POSTGRES }.run_migrations().await?;
        url_source.watch_files(settings, move |options| {
            require_postgres(options)
                .map(|options| postgres_pool.set_connect_options(pool::disable_statement_cache(options)))
        });
        Ok(store)
    }

    async fn run_migrations(self) -> Result<Self> {
        let initial_migration =
            Migration::new(1, "first".into(), MigrationType::Simple, self.dialect.schema_sql.into_sql_str(), false);
        let mut migrator = Migrator::with_migrations(vec![initial_migration]);
        // Migrations are additive, and during a rolling upgrade the older release may find newer ones applied.
        migrator.set_ignore_missing(true);
        self.pool.run_migrations(migrator).await.map_err(to_store_error)?;
        Ok(self)
    }

    /// Returns the number of open connections, and how many of them are idle.
    pub fn count_connections(&self) -> (u32, usize) {
        self.pool.count_connections()
    }

    /// Boxed, so that `&mut *transaction` is an executor, as it is for the driver's own transactions.
    async fn begin(&self) -> Result<Box<Transaction>> {
        Ok(Box::new(self.pool.begin().await.map_err(to_store_error)?))
    }
}

fn to_store_error(error: sqlx::Error) -> Error {
    let cause = describe_tls_error(&error).unwrap_or_else(|| error.to_string());
    Reason::StoreUnavailable.with_message(format!("the metadata store failed: {cause}"))
}

fn join_labels(labels: &[Label]) -> String {
    labels.iter().map(|label| &**label).collect::<Vec<_>>().join(" ")
}

fn split_labels(text: &str) -> Vec<Label> {
    text.split(' ').filter_map(|label| label.parse().ok()).collect()
}

/// A predicate that compares `column` with `$3`. If `name` is `None`, it is true for every row.
fn build_name_filter(column: &str, name: Option<&Label>) -> String {
    if name.is_some() { format!("{column} = $3") } else { "$3 = ''".into() }
}

pub fn to_task_error(_: tokio::task::JoinError) -> rulebound_core::Error {
    Reason::Internal.with_message("a background task panicked or was cancelled")
}
