//! A datasource's connection pool.

use std::{sync::Arc, time::Duration};

use rulebound_connection::{ConnectOptions, UrlSource, enable_keepalive};
use rulebound_core::{Result, bail};
use sqlx::{Database, MySql, Pool, Postgres, pool::PoolOptions, postgres::PgConnectOptions};

use crate::{
    Connector, mysql,
    postgres::{self, time_zone::TimeZoneCache},
};

#[derive(Clone)]
pub enum ConnectionPool {
    Postgres(Pool<Postgres>, Arc<TimeZoneCache>),
    Mysql(Pool<MySql>),
}

fn set_default_application_name(options: PgConnectOptions) -> PgConnectOptions {
    if options.get_application_name().is_some() { options } else { options.application_name("rulebound") }
}

fn build_pool_options<D: Database>(max_connections: u32) -> PoolOptions<D> {
    enable_keepalive(PoolOptions::new())
        .max_connections(max_connections)
        .acquire_timeout(Duration::from_secs(4))
        .idle_timeout(Duration::from_secs(60))
}

impl ConnectionPool {
    /// Connects on first use. New connections use the current contents of the URL's and the certificates' files.
    pub fn new(url_source: UrlSource, max_connections: u32) -> Result<Self> {
        let settings = url_source.load_settings()?;
        let pool = match settings.options.clone() {
            ConnectOptions::Postgres(options) => {
                let pool = build_pool_options(max_connections).connect_lazy_with(set_default_application_name(options));
                Self::Postgres(pool.clone(), Arc::new(TimeZoneCache::new(pool)))
            }
            ConnectOptions::Mysql(options) => {
                Self::Mysql(build_pool_options(max_connections).connect_lazy_with(options))
            }
        };
        let watched_pool = pool.clone();
        url_source.watch_files(settings, move |options| watched_pool.set_connect_options(options));
        Ok(pool)
    }

    fn set_connect_options(&self, options: ConnectOptions) -> Result<()> {
        match (self, options) {
            (Self::Postgres(pool, _), ConnectOptions::Postgres(options)) => {
                pool.set_connect_options(set_default_application_name(options))
            }
            (Self::Mysql(pool), ConnectOptions::Mysql(options)) => pool.set_connect_options(options),
            (Self::Postgres(..), ConnectOptions::Mysql(_)) | (Self::Mysql(_), ConnectOptions::Postgres(_)) => {
                bail!(InvalidConfig, "the new URL is for another database engine, which requires a restart")
            }
        }
        Ok(())
    }

    pub fn get_connector(&self) -> &'static dyn Connector {
        match self {
            Self::Postgres(..) => &postgres::Postgres,
            Self::Mysql(_) => &mysql::Mysql,
        }
    }

    /// Returns the number of open connections, and how many of them are idle.
    pub fn count_connections(&self) -> (u32, usize) {
        match self {
            Self::Postgres(pool, _) => (pool.size(), pool.num_idle()),
            Self::Mysql(pool) => (pool.size(), pool.num_idle()),
        }
    }

    /// Returns the server's URL without credentials, and the prefix that qualifies a schema name on that server.
    pub fn get_location(&self) -> (String, String) {
        match self {
            Self::Postgres(pool, _) => {
                let options = pool.connect_options();
                let database = options.get_database().unwrap_or(options.get_username());
                (format!("postgres://{}:{}", options.get_host(), options.get_port()), format!("{database}."))
            }
            Self::Mysql(pool) => {
                let options = pool.connect_options();
                (format!("mysql://{}:{}", options.get_host(), options.get_port()), String::new())
            }
        }
    }
}
