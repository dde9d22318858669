//! Catalog queries about what a relation depends on, and what depends on it.

use rulebound_core::{Dialect, Result, names::Relation};
use rulebound_plan::documents::Id;
use rulebound_sql::program::POSTGRES_TIMELINE;

use crate::{IncomingForeignKey, Row, Session};

/// Sets the account's own `search_path`, unless one of its schemas overloads a built-in function or operator for
/// built-in types. Such an overload could replace one that a plan's query calls.
pub const USE_DEFAULT_SEARCH_PATH_IF_SAFE: &str = "SET LOCAL search_path TO DEFAULT;
    SELECT pg_catalog.set_config('rulebound.schemas', CAST(pg_catalog.current_schemas(false) AS pg_catalog.text), true);
    SET LOCAL search_path = pg_catalog;
    WITH path AS (
      SELECT n.oid, n.nspname, p.rank FROM unnest(CAST(current_setting('rulebound.schemas') AS text[])) WITH ORDINALITY AS p(name, rank)
      JOIN pg_namespace n ON n.nspname = p.name WHERE n.nspname <> 'pg_catalog'
    ), overloads AS (
      SELECT f.tableoid, f.oid FROM pg_proc f WHERE f.pronamespace IN (SELECT oid FROM path) AND 16384 > ALL (CAST(f.proargtypes AS oid[]))
        AND EXISTS (SELECT FROM pg_proc b WHERE b.proname = f.proname AND b.pronamespace = 11)
      UNION ALL
      SELECT o.tableoid, o.oid FROM pg_operator o WHERE o.oprnamespace IN (SELECT oid FROM path) AND o.oprleft < 16384 AND o.oprright < 16384
    )
    SELECT set_config('search_path', 'pg_catalog, ' || string_agg(quote_ident(nspname), ', ' ORDER BY rank), true) FROM path
    HAVING count(*) > 0 AND NOT EXISTS (
      SELECT FROM overloads o WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = o.tableoid AND objid = o.oid AND deptype = 'e'))";

fn build_oid(relation: &Relation) -> String {
    format!("CAST(to_regclass('{}') AS oid)", Dialect::Postgres.quote_relation(relation).replace('\'', "''"))
}

/// An array of a relation's oid and those of its partitions.
fn build_partition_tree(oid: &str) -> String {
    format!("(ARRAY(SELECT CAST(relid AS oid) FROM pg_partition_tree({oid})) || {oid})")
}

/// Reads `pg_inherits`, because `pg_partition_tree` would wait for a lock on each partition.
pub async fn list_overlapping_tables(session: &mut Session, table: &Relation) -> Result<Vec<Relation>> {
    let [schema, name] = [&table.schema, &table.name].map(|part| part.replace('\'', "''"));
    let sql = format!(
        "WITH RECURSIVE tables AS NOT MATERIALIZED (
           SELECT c.oid, nspname, relname FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
         ), related(oid, is_ancestor, is_start) AS (
           SELECT oid, direction, true FROM tables, (VALUES (true), (false)) AS d(direction)
           WHERE nspname = '{schema}' AND relname = '{name}'
           UNION
           SELECT CASE WHEN is_ancestor THEN inhparent ELSE inhrelid END, is_ancestor, false
           FROM related JOIN pg_catalog.pg_inherits ON related.oid = CASE WHEN is_ancestor THEN inhrelid ELSE inhparent END
         )
         SELECT nspname, relname FROM tables WHERE oid = ANY (ARRAY(SELECT oid FROM related WHERE NOT is_start))"
    );
    // No binding can name a table whose name does not parse.
    let parse_relation =
        |row: &Row| Some(Relation { schema: row.get_text(0).parse().ok()?, name: row.get_text(1).parse().ok()? });
    Ok(session.run_batch(&sql).await?.iter().filter_map(parse_relation).collect())
}

pub async fn list_incoming_foreign_keys(session: &mut Session, table: &Relation) -> Result<Vec<IncomingForeignKey>> {
    let tree = build_partition_tree(&build_oid(table));
    let sql = format!(
        "SELECT c.oid, CAST(conrelid AS regclass), conrelid = ANY ({tree}), confdeltype IN ('c', 'n', 'd'),
           confupdtype IN ('c', 'n', 'd'), attname
         FROM pg_constraint c JOIN pg_attribute ON attrelid = confrelid AND attnum = ANY (confkey)
         WHERE contype = 'f' AND confrelid = ANY ({tree}) ORDER BY c.oid"
    );
    let rows = session.run_batch(&sql).await?;
    let read_key = |columns: &[Row]| {
        let first = columns.first()?;
        Some(IncomingForeignKey {
            referencing_table: first.get_text(1).into(),
            is_self_reference: first.get_text(2) == "t",
            cascades_on_delete: first.get_text(3) == "t",
            cascades_on_update: first.get_text(4) == "t",
            referenced_columns: columns.iter().map(|column| column.get_text(5).into()).collect(),
        })
    };
    Ok(rows.chunk_by(|left, right| left.get_text(0) == right.get_text(0)).filter_map(read_key).collect())
}

/// A materialized view gets new files with each refresh, and remains the same source.
pub async fn read_storage_identity(session: &mut Session, relation: &Relation) -> Result<Id> {
    let sql = format!(
        "WITH RECURSIVE used(oid) AS (SELECT {} UNION
           SELECT d.refobjid FROM used JOIN pg_rewrite r ON r.ev_class = used.oid
           JOIN pg_depend d ON d.classid = CAST('pg_rewrite' AS regclass) AND d.objid = r.oid
             AND d.refclassid = CAST('pg_class' AS regclass))
         SELECT member, CASE WHEN relkind <> 'm' THEN relfilenode END FROM used, unnest({}) AS t(member)
           JOIN pg_class ON pg_class.oid = member ORDER BY 1;
         SELECT system_identifier, {POSTGRES_TIMELINE} FROM pg_control_system()",
        build_oid(relation),
        build_partition_tree("used.oid"),
    );
    Id::hash_json(&session.run_batch(&sql).await?.iter().flat_map(Row::iter_values).collect::<Vec<_>>())
}
