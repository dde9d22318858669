//! Caches the time zone that a datasource gives to its other clients. Reading it takes a connection of its own.

use std::{sync::Arc, time::Duration};

use rulebound_connection::read_default_time_zone;
use rulebound_core::{Reason, Result};
use sqlx::{Pool, Postgres};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout},
};

use crate::errors::translate_error;

/// An older value is still used, while a background task replaces it.
const REFRESH_AGE: Duration = Duration::from_secs(10);
const MAX_AGE: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

pub struct TimeZoneCache {
    pool: Pool<Postgres>,
    /// The zone, and when it was read.
    entry: watch::Sender<Option<(String, Instant)>>,
    /// When the last background refresh started. It is locked while the zone is read.
    refresh_started_at: Arc<Mutex<Option<Instant>>>,
}

impl TimeZoneCache {
    pub fn new(pool: Pool<Postgres>) -> Self {
        Self { pool, entry: watch::Sender::new(None), refresh_started_at: Arc::default() }
    }

    /// Starts a background refresh, at most once in [`REFRESH_AGE`].
    pub fn start_refresh(self: &Arc<Self>) {
        let Ok(mut started_at) = self.refresh_started_at.clone().try_lock_owned() else { return };
        if started_at.is_some_and(|started_at| started_at.elapsed() < REFRESH_AGE) {
            return;
        }
        *started_at = Some(Instant::now());
        let cache = self.clone();
        tokio::spawn(async move {
            if let Err(error) = cache.refresh_entry().await {
                tracing::debug!(%error, "the cached time zone was not refreshed");
            }
            drop(started_at);
        });
    }

    pub async fn get_time_zone(&self) -> Result<String> {
        if let Some(time_zone) = self.find_valid_entry() {
            return Ok(time_zone);
        }
        let _refresh_guard = self.refresh_started_at.lock().await;
        match self.find_valid_entry() {
            Some(time_zone) => Ok(time_zone),
            None => self.refresh_entry().await,
        }
    }

    fn find_valid_entry(&self) -> Option<String> {
        self.entry.borrow().clone().filter(|(_, read_at)| read_at.elapsed() < MAX_AGE).map(|(time_zone, _)| time_zone)
    }

    async fn refresh_entry(&self) -> Result<String> {
        let result = timeout(CONNECT_TIMEOUT, read_default_time_zone(&self.pool.connect_options())).await;
        let time_zone = result.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map_err(|error| {
            Reason::DatasourceUnavailable.with_message(format!(
                "cannot read the database's time zone, which takes one more connection: {}",
                translate_error(&error, false)
            ))
        })?;
        self.entry.send_replace(Some((time_zone.clone(), Instant::now())));
        Ok(time_zone)
    }
}
