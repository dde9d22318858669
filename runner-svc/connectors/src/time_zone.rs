//! A session is in UTC, except while it reads a view or writes a target. The user's own SQL then runs in the time zone
//! that the server gives to any other client.

use std::{borrow::Cow, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch},
    datatypes::Int64Type,
};
use rulebound_core::{Reason, Result};
use rulebound_plan::documents::Storage;
use rulebound_sql::program::{BulkLoad, UtcView};

use crate::{Session, load::build_encode_error};

#[derive(Default)]
pub(crate) enum SessionTimeZone {
    #[default]
    Utc,
    /// The server's zone, with the view that is being read if it has instants.
    Server(Option<UtcView>),
    /// The current offset of the server's zone, in which every instant has one local time.
    FixedOffset { seconds: i64 },
}

impl SessionTimeZone {
    /// Makes `sql` read the instants of the current view in UTC.
    pub fn rewrite_query<'a>(&self, sql: &'a str) -> Cow<'a, str> {
        match self {
            Self::Server(Some(view)) => view.rewrite_query(sql).into(),
            Self::Utc | Self::Server(None) | Self::FixedOffset { .. } => sql.into(),
        }
    }
}

/// Converts the values for the columns that store instants from UTC to local time.
pub(crate) fn shift_instants(batch: &RecordBatch, load: &BulkLoad, offset_seconds: i64) -> Result<RecordBatch> {
    let offset = offset_seconds.saturating_mul(1_000_000);
    let arrays = batch.columns().iter().zip(&load.columns).map(|(array, column)| -> Result<ArrayRef> {
        if !matches!(column.storage, Storage::Timestamptz { .. }) {
            return Ok(array.clone());
        }
        let instants = array.as_primitive_opt::<Int64Type>().ok_or_else(|| build_encode_error(column))?;
        Ok(Arc::new(instants.unary::<_, Int64Type>(|instant| instant.saturating_add(offset))))
    });
    RecordBatch::try_new(batch.schema(), arrays.collect::<Result<_>>()?)
        .map_err(|error| Reason::Internal.with_message(format!("a batch does not match its columns: {error}")))
}

impl Session {
    /// Lasts until [`Self::end_view_read`] or the end of the transaction. Queries read `view` instead of the stored one.
    pub async fn begin_view_read(&mut self, view: Option<UtcView>) -> Result<()> {
        if let Some(sql) = self.connector.build_use_server_time_zone_sql(self).await? {
            self.run_batch(&sql).await?;
            self.time_zone = SessionTimeZone::Server(view);
        }
        Ok(())
    }

    pub async fn end_view_read(&mut self) -> Result<()> {
        let use_utc = self.take_use_utc_sql();
        self.run_optional_batch(use_utc).await
    }

    /// `writes_instants` is whether a written column stores instants.
    pub async fn begin_target_writes(&mut self, writes_instants: bool) -> Result<()> {
        let connector = self.connector;
        let use_server_zone = connector.build_use_server_time_zone_sql(self).await?;
        self.run_statements([connector.get_pre_write_sql(), use_server_zone.as_deref()]).await?;
        if use_server_zone.is_some() {
            let offset = if writes_instants { connector.pin_utc_offset(self).await? } else { None };
            self.time_zone =
                offset.map_or(SessionTimeZone::Server(None), |seconds| SessionTimeZone::FixedOffset { seconds });
        }
        Ok(())
    }

    /// Deferred triggers fire before the session returns to UTC.
    pub async fn end_target_writes(&mut self) -> Result<()> {
        let use_utc = self.take_use_utc_sql();
        self.run_statements([self.connector.get_post_write_sql(), use_utc]).await
    }

    /// Returns none if the session is in UTC. Otherwise the caller must run the statement.
    fn take_use_utc_sql(&mut self) -> Option<&'static str> {
        match std::mem::take(&mut self.time_zone) {
            SessionTimeZone::Utc => None,
            SessionTimeZone::Server(_) | SessionTimeZone::FixedOffset { .. } => Some(self.connector.get_use_utc_sql()),
        }
    }

    /// Takes at most one round trip.
    async fn run_statements(&mut self, statements: [Option<&str>; 2]) -> Result<()> {
        let sql = statements.into_iter().flatten().collect::<Vec<_>>().join("; ");
        self.run_optional_batch(Some(sql).filter(|sql| !sql.is_empty())).await
    }
}
