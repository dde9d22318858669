//! The history of runs. The datasource's ledger, and not this table, decides whether a run committed.

use std::time::Duration;

use rulebound_core::{Reason, Result, names::Label};
use rulebound_plan::documents::to_canonical_json;
use sqlx::AssertSqlSafe;

use crate::{Page, Run, Store, build_name_filter, join_labels, split_labels, to_store_error};

#[derive(Clone, Debug)]
pub struct RunRecord {
    pub run: Run,
    pub datasources: Vec<Label>,
    /// A hash of the deployment, rule and request id.
    pub request_key: String,
    /// A hash of the parameters.
    pub arguments_hash: String,
    /// The time since its last heartbeat, by the store's clock.
    pub heartbeat_age: Duration,
}

#[derive(PartialEq)]
pub enum RunUpdateOutcome {
    Updated,
    /// Updated, and a caller has requested its cancellation.
    CancelRequested,
    /// Not updated, because a final run never changes.
    AlreadyFinal,
}

type RunRow = (String, String, String, String, i64);

impl Store {
    /// Returns false if another run with its request key is in progress or has committed.
    pub async fn insert_run(&self, record: &RunRecord) -> Result<bool> {
        let sql = format!(
            "INSERT INTO runs (id, deployment, datasources, request_key, live_key, arguments, settled, cancel_requested, \
             heartbeat_at, report, rule) VALUES ($1, $2, $3, $4, $4, $5, $8, 0, {}, $6, $7) ON CONFLICT DO NOTHING",
            self.dialect.now_ms_expression,
        );
        let insert = sqlx::query(AssertSqlSafe(sql))
            .bind(&record.run.id)
            .bind(&record.run.deployment)
            .bind(join_labels(&record.datasources))
            .bind(&record.request_key)
            .bind(&record.arguments_hash)
            .bind(to_canonical_json(&record.run)?)
            .bind(&record.run.rule)
            .bind(i64::from(record.run.is_final()));
        Ok(insert.execute(&self.async_commit_pool).await.map_err(to_store_error)?.rows_affected() == 1)
    }

    /// Saves a run's progress or result, which also counts as a heartbeat.
    pub async fn update_run(&self, run: &Run) -> Result<RunUpdateOutcome> {
        let sql = format!(
            "UPDATE runs SET report = $2, settled = $3, live_key = CASE WHEN $4 = 0 THEN live_key END, heartbeat_at = {} \
             WHERE id = $1 AND settled = 0 RETURNING cancel_requested",
            self.dialect.now_ms_expression,
        );
        let update = sqlx::query_scalar::<_, i64>(AssertSqlSafe(sql))
            .bind(&run.id)
            .bind(to_canonical_json(run)?)
            .bind(i64::from(run.is_final()))
            .bind(i64::from(run.allows_retry()));
        Ok(match update.fetch_all(&self.async_commit_pool).await.map_err(to_store_error)?.first() {
            None => RunUpdateOutcome::AlreadyFinal,
            Some(0) => RunUpdateOutcome::Updated,
            Some(_) => RunUpdateOutcome::CancelRequested,
        })
    }

    /// Allows a run's request id to start a new run, after the ledger has shown that this run is not committed.
    pub async fn release_request(&self, run_id: &str) -> Result<()> {
        sqlx::query("UPDATE runs SET live_key = NULL WHERE id = $1")
            .bind(run_id)
            .execute(&self.pool)
            .await
            .map_err(to_store_error)?;
        Ok(())
    }

    pub async fn request_cancel(&self, id: &str) -> Result<()> {
        sqlx::query("UPDATE runs SET cancel_requested = 1 WHERE id = $1 AND settled = 0")
            .bind(id)
            .execute(&self.pool)
            .await
            .map_err(to_store_error)?;
        Ok(())
    }

    pub async fn find_run(&self, id: &str) -> Result<Option<RunRecord>> {
        let query = sqlx::query_as(self.build_select_runs("id = $1")).bind(id);
        query.fetch_optional(&self.pool).await.map_err(to_store_error)?.map(parse_run_record).transpose()
    }

    /// The run that owns the request key, or else the latest run that had it.
    pub async fn find_run_by_request(&self, request_key: &str) -> Result<Option<RunRecord>> {
        let query =
            sqlx::query_as(self.build_select_runs("request_key = $1 ORDER BY live_key IS NULL, id DESC LIMIT 1"));
        query
            .bind(request_key)
            .fetch_optional(&self.pool)
            .await
            .map_err(to_store_error)?
            .map(parse_run_record)
            .transpose()
    }

    /// Up to 100 runs that are not final, oldest heartbeat first.
    pub async fn list_unresolved_runs(&self) -> Result<Vec<RunRecord>> {
        let query = sqlx::query_as(self.build_select_runs("settled = 0 ORDER BY heartbeat_at LIMIT 100"));
        Ok(query
            .fetch_all(&self.pool)
            .await
            .map_err(to_store_error)?
            .into_iter()
            .filter_map(|row| parse_run_record(row).ok())
            .collect())
    }

    pub async fn list_runs(
        &self,
        deployment: Option<&Label>,
        rule: Option<&Label>,
        page: &Page,
    ) -> Result<(Vec<RunRecord>, String)> {
        let rule_filter = if rule.is_some() { "rule = $4" } else { "$4 = ''" };
        let condition = format!("id < $1 AND {} AND {rule_filter}", build_name_filter("deployment", deployment));
        let query = sqlx::query_as(self.build_select_runs(&format!("{condition} ORDER BY id DESC LIMIT $2")));
        let query = query.bind(page.parse_run_token()?).bind(i64::from(page.size));
        let [deployment, rule] = [deployment, rule].map(|name| name.map_or("", |name| name));
        let rows = query.bind(deployment).bind(rule).fetch_all(&self.pool).await.map_err(to_store_error)?;
        let records: Vec<_> = rows.into_iter().map(parse_run_record).collect::<Result<_>>()?;
        let next_page_token = page.build_next_token(&records, |record| record.run.id.clone());
        Ok((records, next_page_token))
    }

    /// Deletes final runs that ended more than `age` ago.
    pub async fn prune_runs(&self, deployment: &Label, age: Duration) -> Result<u64> {
        let sql = format!(
            "DELETE FROM runs WHERE deployment = $1 AND settled = 1 AND {} - heartbeat_at >= $2",
            self.dialect.now_ms_expression
        );
        let delete = sqlx::query(AssertSqlSafe(sql))
            .bind(&**deployment)
            .bind(i64::try_from(age.as_millis()).unwrap_or(i64::MAX));
        Ok(delete.execute(&self.pool).await.map_err(to_store_error)?.rows_affected())
    }

    fn build_select_runs(&self, condition: &str) -> AssertSqlSafe<String> {
        let now = self.dialect.now_ms_expression;
        AssertSqlSafe(format!(
            "SELECT report, datasources, request_key, arguments, {now} - heartbeat_at FROM runs WHERE {condition}"
        ))
    }
}

fn parse_run_record((report, datasources, request_key, arguments_hash, heartbeat_age): RunRow) -> Result<RunRecord> {
    let run = serde_json::from_str(&report)
        .map_err(|_| Reason::UntrustedDocument.with_message("the `report` of a stored run is not valid"))?;
    let heartbeat_age = Duration::from_millis(heartbeat_age.try_into().unwrap_or(0));
    Ok(RunRecord { run, datasources: split_labels(&datasources), request_key, arguments_hash, heartbeat_age })
}
