//! The checkpoint of a target's incremental runs, and the checksum of each source group at that checkpoint.
//!
//! Both are keyed by target and not by rule, so that any other run that writes the target invalidates them.

use async_stream::try_stream;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use itertools::{EitherOrBoth, Itertools};
use rulebound_core::{Result, names::Relation};
use rulebound_plan::documents::Id;
use rulebound_sql::{program, stage};
use serde::{Deserialize, Serialize};

pub use crate::group_pages::{PAGE_GROUPS, PageDirectory};
use crate::{
    Datasource, Row, Session,
    group_pages::{decode_page, encode_page},
    records::RecordStore,
};

/// How many pages one statement reads.
const PAGES_PER_QUERY: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    pub plan: Id,
    /// A hash of the parameters and the masking key.
    #[serde(rename = "arguments")]
    pub arguments_hash: Id,
    #[serde(rename = "lookups")]
    pub lookups_hash: Id,
    /// A hash of the source's storage identity.
    #[serde(rename = "storage")]
    pub storage_hash: Id,
    /// The highest cursor value, or the id of the oldest transaction in progress.
    #[serde(rename = "mark")]
    pub watermark: String,
    /// Of all source rows.
    pub checksum: Checksum,
    /// Missing in format 1.
    #[serde(default)]
    pub identities: Option<StorageIdentities>,
    #[serde(default)]
    pub sentinels: Sentinels,
    /// An upper bound on the source rows that are rejected: the sum over all runs since the last full one.
    #[serde(default)]
    pub rejected_row_bound: u64,
    #[serde(default, skip_serializing_if = "PageDirectory::is_empty")]
    pub pages: PageDirectory,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StorageIdentities {
    pub source: Id,
    pub target: Id,
}

/// A sample of the target rows that recent runs wrote, used to detect a restored target.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sentinels {
    /// As text, newest first.
    pub keys: Vec<Vec<String>>,
    /// Of those rows after the last run. `None` if `keys` is empty.
    pub digest: Option<Id>,
}

/// The sum of rows' key hashes. It changes when a row is inserted or deleted, or its key or cursor value changes.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "i64")]
pub struct Checksum(i64);

impl From<i64> for Checksum {
    fn from(sum: i64) -> Self {
        Self(sum.rem_euclid(program::CHECKSUM_MODULUS))
    }
}

impl From<Checksum> for i64 {
    fn from(Checksum(sum): Checksum) -> Self {
        sum
    }
}

impl Checksum {
    pub fn add_groups(self, groups: &[GroupChecksum]) -> Self {
        groups.iter().fold(self, |Self(sum), (_, Self(group_sum))| Self::from(sum + group_sum))
    }
}

/// A group's number, and the checksum of its rows.
pub type GroupChecksum = (i64, Checksum);

pub fn parse_group_checksums(rows: BoxStream<'_, Result<Row>>) -> BoxStream<'_, Result<GroupChecksum>> {
    rows.map(|row| row.and_then(|row| Ok((row.parse_number(0)?, row.parse_number::<i64>(1)?.into())))).boxed()
}

pub struct CheckpointStore<'a> {
    record: RecordStore<'a>,
}

impl<'a> CheckpointStore<'a> {
    pub fn for_target(datasource: &'a Datasource, Relation { schema, name }: &Relation) -> Self {
        // MySQL's table names may be case-insensitive. A collision between two tables only forces full runs.
        Self { record: RecordStore::with_key(datasource, &format!("{schema}\n{name}").to_lowercase()) }
    }

    fn build_group_filter(&self, groups: &[i64]) -> String {
        self.record.state.0.connector.build_in_list_predicate("source_group", groups)
    }

    /// A checkpoint that does not parse is treated as missing, which forces a full run.
    pub async fn load(&self, session: &mut Session) -> Result<Option<Checkpoint>> {
        self.record.load(session).await
    }

    pub async fn save(&self, session: &mut Session, checkpoint: &Checkpoint) -> Result<()> {
        self.record.save(session, checkpoint).await
    }

    /// Also deletes the group checksums.
    pub async fn delete(&self, session: &mut Session) -> Result<()> {
        let Some(record) = self.record.load::<serde_json::Value>(session).await? else { return Ok(()) };
        self.record.delete(session).await?;
        let pages = serde_json::from_value::<Checkpoint>(record).map(|checkpoint| checkpoint.pages);
        self.delete_all_groups(session, &pages.unwrap_or_default()).await
    }

    /// `pages` are those of the stored checkpoint.
    pub async fn delete_all_groups(&self, session: &mut Session, pages: &PageDirectory) -> Result<()> {
        self.record.execute(session, &format!("DELETE {}", self.record.build_from_clause("source_groups"))).await?;
        let keys: Vec<i64> = (0..pages.0.len()).map(|index| self.get_page_key(index)).collect();
        for keys in keys.chunks(session.get_group_batch_size()) {
            self.record.execute(session, &format!("DELETE {}", self.build_pages_clause(keys))).await?;
        }
        Ok(())
    }

    fn get_page_key(&self, index: usize) -> i64 {
        RecordStore::with_key(self.record.state.0, &format!("{}\npage\n{index}\n", self.record.key_hash)).key_hash
    }

    fn build_pages_clause(&self, keys: &[i64]) -> String {
        let predicate = self.record.state.0.connector.build_in_list_predicate("target", keys);
        format!("FROM {} WHERE {predicate}", self.record.state.quote_table("positions"))
    }

    /// Stores `groups`, which are in order and follow those of `directory`, in further pages.
    pub async fn append_pages(
        &self,
        session: &mut Session,
        directory: &mut PageDirectory,
        groups: &[GroupChecksum],
    ) -> Result<()> {
        // An entry takes up to 20 characters.
        for groups in groups.chunks(session.get_group_batch_size()) {
            let (mut keys, mut rows) = (Vec::new(), Vec::new());
            for page in groups.chunks(PAGE_GROUPS) {
                let key = self.get_page_key(directory.0.len());
                directory.0.extend(page.first().map(|(group, _)| *group));
                keys.push(key);
                rows.push(format!("({key}, '{}')", encode_page(page)));
            }
            // A runner that knows no pages may have deleted a checkpoint and left them.
            let (table, existing) = (self.record.state.quote_table("positions"), self.build_pages_clause(&keys));
            self.record
                .execute(session, &format!("DELETE {existing}; INSERT INTO {table} VALUES {}", rows.join(",")))
                .await?;
        }
        Ok(())
    }

    /// Returns the entries of the pages at `indexes`, which are in order.
    async fn read_pages(&self, session: &mut Session, indexes: &[usize]) -> Result<Vec<GroupChecksum>> {
        let keys: Vec<i64> = indexes.iter().map(|index| self.get_page_key(*index)).collect();
        let rows = session.run_batch(&format!("SELECT target, reached {}", self.build_pages_clause(&keys))).await;
        let (rows, mut groups) = (rows.map_err(self.record.state.add_error_context())?, Vec::new());
        for key in keys {
            // The entries of a missing page are then found by their checksums, as new groups are.
            for row in rows.iter().filter(|row| row.parse_number(0) == Ok(key)) {
                groups.append(&mut decode_page(row.get_text(1))?);
            }
        }
        Ok(groups)
    }

    /// Returns the stored checksums of `groups`, which are in order.
    pub async fn read_stored_groups(
        &self,
        session: &mut Session,
        pages: &PageDirectory,
        groups: &[i64],
    ) -> Result<Vec<GroupChecksum>> {
        let (mut paged, mut overrides) = (Vec::new(), Vec::new());
        let indexes: Vec<usize> = groups.iter().filter_map(|group| pages.find_page(*group)).dedup().collect();
        let mut remaining_groups = groups.iter().peekable();
        for indexes in indexes.chunks(PAGES_PER_QUERY) {
            paged.extend(self.read_pages(session, indexes).await?.into_iter().filter(|(group, _)| {
                while remaining_groups.next_if(|expected| *expected < group).is_some() {}
                remaining_groups.peek() == Some(&group)
            }));
        }
        for groups in groups.chunks(session.get_group_batch_size()) {
            overrides.extend(self.read_group_rows(session, &self.build_group_filter(groups)).await?);
        }
        Ok(apply_overrides(paged, overrides))
    }

    /// Streams all stored checksums, in order.
    pub fn stream_stored_groups<'s>(
        &'s self,
        session: &'s mut Session,
        pages: &'s PageDirectory,
    ) -> BoxStream<'s, Result<GroupChecksum>> {
        Box::pin(try_stream! {
            let (page_indexes, mut filter) = ((0..pages.0.len()).collect::<Vec<_>>(), "TRUE".to_owned());
            for indexes in page_indexes.chunks(PAGES_PER_QUERY) {
                let paged = self.read_pages(session, indexes).await?;
                let Some(&(last_group, _)) = paged.last() else { continue };
                let overrides = self.read_group_rows(session, &format!("{filter} AND source_group <= {last_group}")).await?;
                filter = format!("source_group > {last_group}");
                for group in apply_overrides(paged, overrides) {
                    yield group;
                }
            }
            let query = self.build_group_rows_query(&filter);
            let mut rows = parse_group_checksums(session.stream(&query, &[]));
            while let Some(group) = rows.try_next().await? {
                if group.1 != Checksum::default() {
                    yield group;
                }
            }
        })
    }

    /// Replaces the checksums of `groups`. That of a group with no rows is 0, and is stored only to override a page.
    pub async fn save_group_rows(
        &self,
        session: &mut Session,
        pages: &PageDirectory,
        groups: &[GroupChecksum],
    ) -> Result<()> {
        // A row takes up to 62 characters, and its number is also in the filter.
        for groups in groups.chunks(session.get_group_batch_size().div_ceil(2)) {
            let filter = self.build_group_filter(&groups.iter().map(|(group, _)| *group).collect::<Vec<_>>());
            let stored = groups.iter().filter(|(_, Checksum(sum))| *sum != 0 || !pages.is_empty());
            let rows =
                stored.map(|(group, Checksum(sum))| format!("({},{group},{sum})", self.record.key_hash)).join(",");
            let mut sql = format!("DELETE {} AND {filter}", self.record.build_from_clause("source_groups"));
            if !rows.is_empty() {
                sql += &format!("; INSERT INTO {} VALUES {rows}", self.record.state.quote_table("source_groups"));
            }
            self.record.execute(session, &sql).await?;
        }
        Ok(())
    }

    /// Checks every privilege that a run needs on the checkpoint tables, and changes nothing.
    pub async fn check_privileges(&self, session: &mut Session) -> Result<()> {
        for table in ["positions", "source_groups"] {
            let name = self.record.state.quote_table(table);
            let sql = format!(
                "EXPLAIN DELETE FROM {name}; EXPLAIN INSERT INTO {name} SELECT * {}",
                self.record.build_from_clause(table)
            );
            self.record.execute(session, &sql).await?;
        }
        Ok(())
    }

    fn build_group_rows_query(&self, filter: &str) -> String {
        let from_clause = self.record.build_from_clause("source_groups");
        build_ordered_groups_query(&format!("SELECT source_group, checksum {from_clause} AND {filter}"))
    }

    async fn read_group_rows(&self, session: &mut Session, filter: &str) -> Result<Vec<GroupChecksum>> {
        self.read_groups(session, &self.build_group_rows_query(filter)).await
    }

    /// A query for the [`GroupChecksum`]s of the rows that this run has staged, ordered by group.
    pub fn build_staged_groups_query(&self) -> String {
        build_ordered_groups_query(&self.build_staged_checksums_query())
    }

    /// PostgreSQL has no statistics for a stage, and estimates 200 groups. Sorted input avoids its hash aggregate.
    fn build_staged_checksums_query(&self) -> String {
        let rows = format!(
            "SELECT source_group, key_hash FROM {} ORDER BY source_group",
            stage::get_table_name(stage::INCREMENTAL_SOURCE)
        );
        format!(
            "SELECT source_group, {} AS checksum FROM ({rows}) AS s GROUP BY source_group",
            self.build_checksum_expression()
        )
    }

    /// The checksum of all staged rows.
    pub async fn read_staged_checksum(&self, session: &mut Session) -> Result<Checksum> {
        let rows = session
            .run_batch(&format!(
                "SELECT {} FROM {} AS s",
                self.build_checksum_expression(),
                stage::get_table_name(stage::INCREMENTAL_SOURCE)
            ))
            .await?;
        rows.first().unwrap_or(&Row::default()).parse_number::<i64>(0).map(Checksum::from)
    }

    fn build_checksum_expression(&self) -> String {
        program::build_checksum_aggregate(self.record.state.0.connector.get_dialect())
    }

    pub async fn read_groups(&self, session: &mut Session, query: &str) -> Result<Vec<GroupChecksum>> {
        parse_group_checksums(session.stream(query, &[]))
            .try_collect()
            .await
            .map_err(self.record.state.add_error_context())
    }

    /// Stores the checksum of each group of the staged rows, after [`Self::delete_all_groups`].
    pub async fn save_staged_groups(&self, session: &mut Session) -> Result<()> {
        let sql = format!(
            "INSERT INTO {} SELECT {}, g.* FROM ({}) AS g ORDER BY g.source_group",
            self.record.state.quote_table("source_groups"),
            self.record.key_hash,
            self.build_staged_checksums_query(),
        );
        self.record.execute(session, &sql).await.map(drop)
    }
}

/// Both lists are in order. An override of 0 removes its group.
fn apply_overrides(paged: Vec<GroupChecksum>, overrides: Vec<GroupChecksum>) -> Vec<GroupChecksum> {
    let merged = overrides.into_iter().merge_join_by(paged, |left, right| left.0.cmp(&right.0));
    merged.map(EitherOrBoth::into_left).filter(|(_, checksum)| *checksum != Checksum::default()).collect()
}

fn build_ordered_groups_query(query: &str) -> String {
    format!("SELECT concat(g.source_group), concat(g.checksum) FROM ({query}) AS g ORDER BY g.source_group")
}
