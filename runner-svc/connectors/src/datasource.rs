//! A configured datasource: its connection pool, its run permits, and the schemas that plans may use.

use std::{collections::BTreeMap, num::NonZeroU32, sync::Arc};

use rulebound_connection::UrlSource;
use rulebound_core::{
    Reason, Result, ensure,
    names::{Label, Name, Relation},
    time::Period,
};
use rulebound_plan::documents::{Access, Binding, TableSchema};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use crate::{Connector, Session, TransactionMode, pool::ConnectionPool};

/// For cancellation and recovery, which must work when every permit is in use.
const SPARE_CONNECTIONS: u32 = 4;

pub struct Datasource {
    pub name: Label,
    pub config: DatasourceSettings,
    pub connector: &'static dyn Connector,
    pub pool: ConnectionPool,
    run_permits: Arc<Semaphore>,
    /// Each relation's schema, with the fingerprint at which it was read.
    schema_cache: Mutex<BTreeMap<Relation, (String, TableSchema)>>,
}

/// The keys of `[datasources.NAME]`, apart from its URL.
#[derive(Clone)]
pub struct DatasourceSettings {
    pub writable: Vec<Name>,
    /// `None` allows every schema.
    pub readable: Option<Vec<Name>>,
    pub state_schema: Name,
    pub max_runs: NonZeroU32,
    pub lock_timeout: Period,
    pub time_limit: Period,
    pub work_memory_mb: NonZeroU32,
}

impl Datasource {
    pub fn new(name: Label, config: DatasourceSettings, url_source: UrlSource) -> Result<Self> {
        let max_runs = config.max_runs.get();
        // An incremental run reads through a second connection.
        let pool = ConnectionPool::new(url_source, max_runs.saturating_mul(2).saturating_add(SPARE_CONNECTIONS))?;
        let run_permits = Arc::new(Semaphore::new(max_runs.min(10_000) as usize));
        Ok(Self { name, config, connector: pool.get_connector(), pool, run_permits, schema_cache: Mutex::default() })
    }

    pub fn get_available_permits(&self) -> usize {
        self.run_permits.available_permits()
    }

    pub fn acquire_permit(&self) -> Result<OwnedSemaphorePermit> {
        let (name, max_runs) = (&self.name, self.config.max_runs);
        self.run_permits.clone().try_acquire_owned().map_err(|_| {
            Reason::Overloaded.with_message(format!(
                "datasource `{name}` reached `max_runs` = {max_runs}; retry, or increase `datasources.{name}.max_runs`"
            ))
        })
    }

    pub async fn open_session(&self) -> Result<Session> {
        let session = Session::open(&self.pool).await;
        session.map_err(|error| error.reason.with_message(format!("datasource `{}`: {error}", self.name)))
    }

    /// Opens a connection if the pool has no idle one. Errors are ignored.
    pub async fn warm_up(&self) {
        if self.pool.count_connections().1 == 0
            && let Ok(session) = self.open_session().await
        {
            session.release().await;
        }
    }

    pub async fn begin(&self, mode: TransactionMode) -> Result<Session> {
        let mut session = self.open_session().await?;
        session.begin(&self.config, mode).await?;
        Ok(session)
    }

    /// Rolls back unless `body` commits.
    pub async fn run_in_transaction<T>(
        &self,
        mode: TransactionMode,
        body: impl AsyncFnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let mut session = self.begin(mode).await?;
        let result = body(&mut session).await;
        session.release().await;
        result
    }

    /// The session must hold the relation's schema lock, so that the fingerprint and the schema are consistent.
    pub async fn read_locked_schema(&self, session: &mut Session, relation: &Relation) -> Result<Option<TableSchema>> {
        let fingerprint = self.connector.read_schema_fingerprint(session, relation).await;
        if let Some((_, schema)) = self
            .schema_cache
            .lock()
            .await
            .get(relation)
            .filter(|(cached_fingerprint, _)| Some(cached_fingerprint) == fingerprint.as_ref())
        {
            return Ok(Some(schema.clone()));
        }
        let schema = self.connector.read_table_schema(session, relation).await?;
        self.schema_cache.lock().await.extend(fingerprint.zip(schema.clone()).map(|entry| (relation.clone(), entry)));
        Ok(schema)
    }

    /// Refuses a binding that the configuration does not allow, even in a signed plan.
    pub fn check_binding(&self, Binding { relation, access, .. }: &Binding) -> Result<()> {
        let (name, Relation { schema, name: table }) = (&self.name, relation);
        for identifier in [schema, table] {
            self.connector
                .get_dialect()
                .check_name(identifier)
                .map_err(|cause| Reason::BindingMismatch.with_message(cause))?;
        }
        let is_reserved =
            self.connector.is_system_schema(schema) || schema.eq_ignore_ascii_case(&self.config.state_schema);
        ensure!(
            !is_reserved,
            SchemaNotAllowed,
            "the schema `{schema}` is reserved for the database or the runner, and no rule may use it"
        );
        let (config_key, is_allowed) = match access {
            Access::Read => ("readable", self.config.readable.as_ref().is_none_or(|schemas| schemas.contains(schema))),
            Access::Write(_) | Access::Quarantine => ("writable", self.config.writable.contains(schema)),
        };
        ensure!(
            is_allowed,
            SchemaNotAllowed,
            "`{relation}` is outside `datasources.{name}.{config_key}`; add `{schema}` to that list"
        );
        Ok(())
    }
}
