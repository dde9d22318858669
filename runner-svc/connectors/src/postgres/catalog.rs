//! Reads a relation's schema from `pg_catalog`. The queries are simple, because planning dominates their cost.

use std::collections::BTreeSet;

use rulebound_core::{
    Dialect, Result,
    names::{Name, Relation},
};
use rulebound_plan::documents::{Collation, Column, Id, Storage, TableSchema};

use crate::{Row, Session, parse_catalog_name};

/// The oid of the B-tree access method in `pg_am`.
const BTREE_OID: u32 = 403;

/// An expression for the relation's oid, or NULL. A `Name` contains no backslash, so doubling its quotes escapes it.
fn build_regclass(relation: &Relation) -> String {
    format!("to_regclass('{}')", Dialect::Postgres.quote_relation(relation).replace('\'', "''"))
}

pub async fn read_table_schema(session: &mut Session, relation: &Relation) -> Result<Option<TableSchema>> {
    let oid = build_regclass(relation);
    let sql = format!(
        "SELECT 'table', relkind, relhassubclass, relhasrules, row_security_active(oid) FROM pg_class WHERE oid = {oid};
         SELECT 'column', attname, format_type(atttypid, atttypmod), atttypid, atttypmod, attnotnull, attcollation,
             attgenerated <> '' OR attidentity = 'a', atthasdef OR attidentity <> '', attnum, attidentity = 'a'
         FROM pg_attribute WHERE attrelid = {oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum;
         SELECT 'key', indkey, indnkeyatts, indisprimary FROM pg_index
         WHERE indrelid = {oid} AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL;
         SELECT 'index', indexrelid, pg_get_indexdef(indexrelid, generate_series(1, indnatts), true), pg_get_expr(indpred, indrelid)
         FROM pg_index WHERE indrelid = ANY (ARRAY(SELECT CAST(relid AS oid) FROM pg_partition_tree({oid})) || CAST({oid} AS oid))
             AND (SELECT relam FROM pg_class WHERE oid = indexrelid) = {BTREE_OID}"
    );
    let rows = session.run_batch(&sql).await?;
    let filter_rows = |kind: &'static str| rows.iter().filter(move |row| row.get_text(0) == kind);
    let Some(table) = filter_rows("table").next() else { return Ok(None) };
    let mut columns = Vec::new();
    for row in filter_rows("column") {
        columns.extend(read_column(session, row).await?);
    }
    let find_column_name = |number: &str| {
        filter_rows("column").find(|row| row.get_text(9) == number).and_then(|row| parse_catalog_name(row.get_text(1)))
    };
    let parse_key =
        |key: &Row| key.get_text(1).split(' ').take(key.get_text(2).parse().ok()?).map(find_column_name).collect();
    let mut keys: Vec<_> = filter_rows("key").filter_map(parse_key).collect();
    keys.sort();
    let view = if matches!(table.get_text(1), "v" | "m") { Some(read_view_digest(session, &oid).await?) } else { None };
    let column_names = filter_rows("column").map(|row| row.get_text(1));
    Ok(Some(TableSchema {
        view,
        btree_indexes: parse_btree_indexes(&filter_rows("index").collect::<Vec<_>>(), &columns),
        columns,
        keys,
        unwritable_reason: find_unwritable_reason(session, table, &oid).await?.map(Into::into),
        primary_key: filter_rows("key").find(|key| key.get_text(3) == "t").and_then(parse_key).unwrap_or_default(),
        invalid_column_names: column_names.filter(|name| parse_catalog_name(name).is_none()).map(Into::into).collect(),
    }))
}

/// `rows` has one row for each column or expression of each index.
fn parse_btree_indexes(rows: &[&Row], columns: &[Column]) -> BTreeSet<Vec<Name>> {
    // Such a partial index exists to exclude oversized values. Any other predicate is assumed to be true.
    let has_size_predicate =
        |row: &&Row| ["length(", "pg_column_size("].iter().any(|call| row.get_text(3).contains(call));
    let indexes = rows
        .chunk_by(|left, right| left.get_text(1) == right.get_text(1))
        .filter(|parts| !parts.iter().any(has_size_predicate));
    indexes
        .map(|parts| parts.iter().filter_map(|part| find_indexed_column(part.get_text(2), columns)).collect::<Vec<_>>())
        .filter(|parts| parts.iter().any(|column| column.storage.has_variable_length()))
        .map(|parts| parts.iter().map(|column| column.name.clone()).collect())
        .collect()
}

/// The column whose size bounds that of an index expression such as `lower(email::text)`. None for `md5(email)`.
fn find_indexed_column<'a>(mut expression: &str, columns: &'a [Column]) -> Option<&'a Column> {
    let strip_call = |text, opening| str::strip_prefix(text, opening)?.strip_suffix(')');
    while let Some(inner) = ["(", "lower(", "upper(", "btrim(", "TRIM(BOTH FROM "]
        .into_iter()
        .find_map(|opening| strip_call(expression, opening))
        .or_else(|| expression.strip_suffix("::text"))
    {
        expression = inner;
    }
    let name = expression.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(expression);
    columns.iter().find(|column| &*column.name == name)
}

async fn find_unwritable_reason(session: &mut Session, table: &Row, oid: &str) -> Result<Option<&'static str>> {
    // The flags may stay set after the last child or rule is dropped.
    let (kind, had_children, had_rules) = (table.get_text(1), table.get_text(2) == "t", table.get_text(3) == "t");
    let foreign_partitions = format!("pg_partition_tree({oid}) JOIN pg_class ON oid = relid WHERE relkind = 'f'");
    for (applies, from_clause, reason) in [
        (kind == "r" && had_children, format!("pg_inherits WHERE inhparent = {oid}"), "other tables inherit from it"),
        (kind == "p", foreign_partitions, "a partition is a foreign table"),
        (
            matches!(kind, "r" | "p") && had_rules,
            format!("pg_rewrite WHERE ev_class = {oid}"),
            "rules rewrite its statements",
        ),
    ] {
        if applies && !session.run_batch(&format!("SELECT 1 FROM {from_clause} LIMIT 1")).await?.is_empty() {
            return Ok(Some(reason));
        }
    }
    Ok(match kind {
        "r" | "p" => (table.get_text(4) == "t").then_some("row security applies to the datasource's account"),
        _ => Some("it is not a table"),
    })
}

async fn read_view_digest(session: &mut Session, oid: &str) -> Result<Id> {
    let sql = format!(
        "WITH RECURSIVE used(oid) AS (SELECT CAST({oid} AS oid) UNION
             SELECT d.refobjid FROM used JOIN pg_rewrite r ON r.ev_class = used.oid
             JOIN pg_depend d ON d.classid = CAST('pg_rewrite' AS regclass) AND d.objid = r.oid
                 AND d.refclassid = CAST('pg_class' AS regclass))
         SELECT CAST(oid AS regclass), pg_get_viewdef(oid) FROM used"
    );
    let rows = session.run_batch(&sql).await?;
    Id::hash_json(
        &rows.iter().map(|row| (row.get_text(0), row.get_text(1))).collect::<std::collections::BTreeMap<_, _>>(),
    )
}

async fn read_column(session: &mut Session, row: &Row) -> Result<Option<Column>> {
    let Some(name) = parse_catalog_name(row.get_text(1)) else { return Ok(None) };
    let (storage, properties) =
        resolve_storage(session, row.parse_count(3)?, row.get_text(4).parse().unwrap_or(-1)).await?;
    let (nullable, generated) = (row.get_text(5) != "t" && !properties.not_null, row.get_text(7) == "t");
    let collation = match row.parse_count(6)? {
        _ if !matches!(storage, Storage::Text { .. }) => None,
        // The default, "C" and "POSIX".
        100 | 950 | 951 => Some(true),
        collation_oid => Some(
            !session
                .run_batch(&format!("SELECT 1 FROM pg_collation WHERE oid = {collation_oid} AND collisdeterministic"))
                .await?
                .is_empty(),
        ),
    };
    let collation = collation.map(|is_deterministic| {
        let exact =
            is_deterministic && !properties.ignores_case && !matches!(storage, Storage::Text { padded: true, .. });
        Collation {
            name: Name::from_internal(if exact { "exact" } else { "loose" }),
            charset: Name::from_internal("UTF8"),
            exact,
        }
    });
    let optional = nullable || generated || row.get_text(8) == "t" || properties.has_default;
    let (native, is_always_identity) = (row.get_text(2).into(), row.get_text(10) == "t");
    Ok(Some(Column { name, native, storage, nullable, collation, generated, is_always_identity, optional }))
}

/// The column properties that come from its type.
#[derive(Default)]
struct TypeProperties {
    ignores_case: bool,
    not_null: bool,
    has_default: bool,
}

/// Resolves domains to their base type.
async fn resolve_storage(session: &mut Session, mut oid: u64, mut modifier: i64) -> Result<(Storage, TypeProperties)> {
    let mut properties = TypeProperties::default();
    let storage = loop {
        if let Some(storage) = get_builtin_storage(oid, modifier) {
            break storage;
        }
        let sql = format!(
            "SELECT typtype, typbasetype, typtypmod, typname, nspname, enumlabel, typnotnull, typdefault IS NOT NULL
             FROM pg_type t JOIN pg_namespace n ON n.oid = typnamespace LEFT JOIN pg_enum ON enumtypid = t.oid
             WHERE t.oid = {oid} ORDER BY enumsortorder"
        );
        let rows = session.run_batch(&sql).await?;
        let Some(type_row) = rows.first() else { break Storage::Unsupported };
        properties.not_null |= type_row.get_text(6) == "t";
        properties.has_default |= type_row.get_text(7) == "t";
        let named = parse_catalog_name(type_row.get_text(4))
            .zip(parse_catalog_name(type_row.get_text(3)))
            .map(|(schema, name)| Relation { schema, name });
        match (type_row.get_text(0), type_row.get_text(3)) {
            ("d", _) => (oid, modifier) = (type_row.parse_count(1)?, type_row.get_text(2).parse().unwrap_or(-1)),
            ("e", _) if named.is_some() => {
                break Storage::Enum {
                    labels: rows.iter().filter_map(|row| row.get_optional_text(5)).map(Into::into).collect(),
                    named,
                };
            }
            ("b", "citext") => {
                properties.ignores_case = true;
                break Storage::Text { max_chars: None, max_bytes: None, padded: false };
            }
            _ => break Storage::Unsupported,
        }
    };
    Ok((storage, properties))
}

/// Built-in types have the same oids in every installation.
fn get_builtin_storage(oid: u64, modifier: i64) -> Option<Storage> {
    let size = u32::try_from(modifier - 4).ok();
    let digits = u8::try_from(modifier).unwrap_or(6);
    Some(match oid {
        16 => Storage::Boolean,
        21 => Storage::Integer { bytes: 2, unsigned: false },
        23 => Storage::Integer { bytes: 4, unsigned: false },
        20 => Storage::Integer { bytes: 8, unsigned: false },
        1700 => match size.map(|size| (size >> 16, size & 0x7ff)) {
            None => Storage::UnboundedDecimal,
            Some((precision, scale)) if scale <= precision => Storage::Decimal { precision, scale, unsigned: false },
            Some(_) => Storage::Unsupported,
        },
        700 => Storage::Float,
        701 => Storage::Double,
        25 | 1043 | 1042 => Storage::Text { max_chars: size, max_bytes: None, padded: oid == 1042 },
        1082 => Storage::Date,
        1083 => Storage::Time { digits },
        1114 => Storage::Timestamp { digits },
        1184 => Storage::Timestamptz { digits },
        2950 => Storage::Uuid,
        114 | 3802 => Storage::Json { verbatim: oid == 114 },
        17 => Storage::Binary { max_bytes: None, padded: false },
        _ => return None,
    })
}

/// True if the table or a partition has a user trigger, or a foreign key with a referential action.
pub async fn may_alter_rows(session: &mut Session, relation: &Relation) -> Result<bool> {
    let oid = build_regclass(relation);
    let sql = format!(
        "SELECT 1 FROM pg_trigger WHERE tgrelid = ANY (ARRAY(SELECT CAST(relid AS oid) FROM pg_partition_tree({oid})) || CAST({oid} AS oid))
         AND (NOT tgisinternal OR CAST(CAST(tgfoid AS regproc) AS text) ~ 'cascade|setnull|setdefault') LIMIT 1"
    );
    Ok(!session.run_batch(&sql).await?.is_empty())
}
