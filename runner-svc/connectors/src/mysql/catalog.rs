//! Reads a relation's schema from `information_schema`.

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{Result, ensure, names::Relation};
use rulebound_plan::documents::{Collation, Column, Id, Storage, TableSchema};

use crate::{Row, Session, parse_catalog_name};

/// A `Name` contains no backslash, so doubling its quotes escapes it.
fn build_relation_filter(relation: &Relation, schema_column: &str, name_column: &str) -> String {
    let [schema, name] = [&relation.schema, &relation.name].map(|part| part.replace('\'', "''"));
    format!("{schema_column} = '{schema}' AND {name_column} = '{name}'")
}

pub async fn read_table_schema(session: &mut Session, relation: &Relation) -> Result<Option<TableSchema>> {
    let table_filter = build_relation_filter(relation, "table_schema", "table_name");
    let sql = format!(
        "SELECT 'table', table_type, engine FROM information_schema.tables WHERE {table_filter};
         SELECT 'column', column_name, column_type, data_type, is_nullable, character_set_name, collation_name,
             character_maximum_length, numeric_precision, numeric_scale, datetime_precision, extra, column_default IS NOT NULL
         FROM information_schema.columns WHERE {table_filter} ORDER BY ordinal_position;
         SELECT 'key', index_name, column_name, sub_part FROM information_schema.statistics WHERE {table_filter} AND non_unique = 0"
    );
    let rows = session.run_batch(&sql).await?;
    let filter_rows = |kind: &'static str| rows.iter().filter(move |row| row.get_text(0) == kind);
    let Some(table) = filter_rows("table").next() else { return Ok(None) };
    let mut indexes: BTreeMap<&str, Vec<&Row>> = BTreeMap::new();
    filter_rows("key").for_each(|part| indexes.entry(part.get_text(1)).or_default().push(part));
    let parse_unprefixed_column =
        |part: &&Row| parse_catalog_name(part.get_text(2)).filter(|_| part.get_optional_text(3).is_none());
    let keys: BTreeSet<_> =
        indexes.values().filter_map(|parts| parts.iter().map(parse_unprefixed_column).collect()).collect();
    let primary_key = indexes.get("PRIMARY").and_then(|parts| parts.iter().map(parse_unprefixed_column).collect());
    let column_names = filter_rows("column").map(|row| row.get_text(1));
    let (view, unwritable_reason) = match (table.get_text(1), table.get_text(2)) {
        ("BASE TABLE", "InnoDB") => (None, None),
        ("BASE TABLE", engine) => (None, Some(format!("its engine, {engine}, cannot roll back; use InnoDB"))),
        _ => (Some(read_view_digest(session, relation).await?), Some("it is not a table".into())),
    };
    Ok(Some(TableSchema {
        view,
        columns: filter_rows("column").filter_map(parse_column).collect(),
        keys: keys.into_iter().collect(),
        unwritable_reason,
        primary_key: primary_key.unwrap_or_default(),
        btree_indexes: BTreeSet::new(),
        invalid_column_names: column_names.filter(|name| parse_catalog_name(name).is_none()).map(Into::into).collect(),
    }))
}

/// Hashes the definitions of the view, and of those nested views that the account may see.
async fn read_view_digest(session: &mut Session, view: &Relation) -> Result<Id> {
    let (mut definitions, mut pending_relations) = (BTreeMap::new(), vec![view.clone()]);
    while let Some(relation) = pending_relations.pop() {
        let sql = format!(
            "SELECT view_definition, NULL FROM information_schema.views WHERE {};
             SELECT table_schema, table_name FROM information_schema.view_table_usage WHERE {}",
            build_relation_filter(&relation, "table_schema", "table_name"),
            build_relation_filter(&relation, "view_schema", "view_name"),
        );
        let rows = session.run_batch(&sql).await?;
        let definition = rows.first().map_or("", |row| row.get_text(0));
        ensure!(
            relation != *view || !definition.is_empty(),
            MissingPrivilege,
            "the datasource's account needs SHOW VIEW on `{view}`, to notice a change to it"
        );
        if definitions.insert(relation.to_string(), definition.to_owned()).is_none() {
            let base_relations = rows
                .iter()
                .skip(1)
                .filter_map(|row| parse_catalog_name(row.get_text(0)).zip(parse_catalog_name(row.get_text(1))));
            pending_relations.extend(base_relations.map(|(schema, name)| Relation { schema, name }));
        }
    }
    Id::hash_json(&definitions)
}

fn parse_column(row: &Row) -> Option<Column> {
    let (nullable, extra, storage) = (row.get_text(4) == "YES", row.get_text(11), parse_storage(row));
    let generated = extra.contains("VIRTUAL GENERATED") || extra.contains("STORED GENERATED");
    let collation =
        parse_catalog_name(row.get_text(6)).zip(parse_catalog_name(row.get_text(5))).map(|(name, charset)| {
            let exact = &*name == "utf8mb4_0900_bin" && !matches!(storage, Storage::Enum { .. });
            Collation { name, charset, exact }
        });
    let optional = nullable || generated || extra.contains("auto_increment") || row.get_text(12) == "1";
    Some(Column {
        name: parse_catalog_name(row.get_text(1))?,
        native: row.get_text(2).into(),
        storage,
        nullable,
        collation,
        generated,
        is_always_identity: false,
        optional,
    })
}

fn parse_storage(row: &Row) -> Storage {
    let (native, data_type) = (row.get_text(2), row.get_text(3));
    let (length, unsigned, digits) =
        (row.get_text(7).parse().ok(), native.contains(" unsigned"), row.get_text(10).parse().unwrap_or(0));
    let build_integer = |bytes| Storage::Integer { bytes, unsigned };
    match data_type {
        "tinyint" if native == "tinyint(1)" => Storage::Boolean,
        "tinyint" => build_integer(1),
        "smallint" => build_integer(2),
        "mediumint" => build_integer(3),
        "int" => build_integer(4),
        "bigint" => build_integer(8),
        "decimal" => Storage::Decimal {
            precision: row.get_text(8).parse().unwrap_or(0),
            scale: row.get_text(9).parse().unwrap_or(0),
            unsigned,
        },
        "double" if native == "double" => Storage::Double,
        // `FloatFormat` distinguishes these.
        "float" | "double" => Storage::Float,
        "char" | "varchar" => Storage::Text { max_chars: length, max_bytes: None, padded: data_type == "char" },
        "tinytext" | "text" | "mediumtext" => Storage::Text { max_chars: None, max_bytes: length, padded: false },
        "longtext" => Storage::Text { max_chars: None, max_bytes: None, padded: false },
        "enum" => Storage::Enum { labels: parse_enum_labels(native), named: None },
        "date" => Storage::Date,
        "time" => Storage::Time { digits },
        "datetime" => Storage::Timestamp { digits },
        "timestamp" => Storage::Timestamptz { digits },
        "json" => Storage::Json { verbatim: false },
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" => {
            Storage::Binary { max_bytes: length, padded: data_type == "binary" }
        }
        "longblob" => Storage::Binary { max_bytes: None, padded: false },
        _ => Storage::Unsupported,
    }
}

/// Parses `enum('a','it''s')`.
fn parse_enum_labels(native: &str) -> Vec<String> {
    use sqlparser::tokenizer::{Token, Tokenizer};
    let tokens = Tokenizer::new(&sqlparser::dialect::MySqlDialect {}, native).tokenize().unwrap_or_default();
    tokens
        .into_iter()
        .filter_map(|token| if let Token::SingleQuotedString(label) = token { Some(label) } else { None })
        .collect()
}

/// The catalog hides triggers from an account without the TRIGGER privilege, so the result is true without it.
pub async fn may_alter_rows(session: &mut Session, relation: &Relation) -> Result<bool> {
    let has_trigger_privilege =
        "privilege_type = 'TRIGGER' AND grantee = concat('''', replace(current_user(), '@', '''@'''), '''')";
    let schema = relation.schema.replace('\'', "''");
    let sql = format!(
        "SELECT 'granted' FROM information_schema.user_privileges WHERE {has_trigger_privilege} AND NOT @@partial_revokes;
         SELECT 'granted' FROM information_schema.schema_privileges WHERE {has_trigger_privilege} AND table_schema = '{schema}';
         SELECT 'alters' FROM information_schema.triggers WHERE {};
         SELECT 'alters' FROM information_schema.referential_constraints WHERE {} AND unique_constraint_schema = constraint_schema
             AND (delete_rule NOT IN ('RESTRICT', 'NO ACTION') OR update_rule NOT IN ('RESTRICT', 'NO ACTION'))",
        build_relation_filter(relation, "event_object_schema", "event_object_table"),
        build_relation_filter(relation, "constraint_schema", "table_name"),
    );
    let rows = session.run_batch(&sql).await?;
    Ok(rows.is_empty() || rows.iter().any(|row| row.get_text(0) == "alters"))
}
