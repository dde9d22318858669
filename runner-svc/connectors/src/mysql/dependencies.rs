//! Catalog queries about what a relation depends on, and what depends on it.

use std::time::Duration;

use rulebound_core::{Result, ensure, names::Relation};
use rulebound_plan::documents::Id;

use crate::{ForeignKeyDirection, IncomingForeignKey, Row, Session, add_privilege_context};

/// Names from the catalog may contain any character.
fn quote_literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

struct ForeignKey {
    name: String,
    /// The schema and the name of the referencing table.
    child: [String; 2],
    parent: [String; 2],
    /// Each referencing column with the column that it references.
    columns: Vec<(String, String)>,
    cascades_on_delete: bool,
    cascades_on_update: bool,
}

async fn list_foreign_keys(
    session: &mut Session,
    table: &Relation,
    direction: ForeignKeyDirection,
) -> Result<Vec<ForeignKey>> {
    let (schema_column, table_column) = match direction {
        ForeignKeyDirection::Outgoing => ("constraint_schema", "table_name"),
        ForeignKeyDirection::Incoming => ("unique_constraint_schema", "referenced_table_name"),
    };
    let sql = format!(
        "SELECT constraint_name, constraint_schema, table_name, unique_constraint_schema, referenced_table_name,
           delete_rule NOT IN ('RESTRICT', 'NO ACTION'), update_rule NOT IN ('RESTRICT', 'NO ACTION')
         FROM information_schema.referential_constraints WHERE {schema_column} = {} AND {table_column} = {}",
        quote_literal(&table.schema),
        quote_literal(&table.name),
    );
    let mut keys = Vec::new();
    for key in session.run_batch(&sql).await? {
        let [name, schema, child] = [0, 1, 2].map(|index| quote_literal(key.get_text(index)));
        let sql = format!(
            "SELECT column_name, referenced_column_name FROM information_schema.key_column_usage
             WHERE constraint_name = {name} AND table_schema = {schema} AND table_name = {child} AND referenced_column_name IS NOT NULL"
        );
        keys.push(ForeignKey {
            name: key.get_text(0).into(),
            child: [1, 2].map(|index| key.get_text(index).into()),
            parent: [3, 4].map(|index| key.get_text(index).into()),
            columns: session
                .run_batch(&sql)
                .await?
                .iter()
                .map(|row| (row.get_text(0).into(), row.get_text(1).into()))
                .collect(),
            cascades_on_delete: key.get_text(5) == "1",
            cascades_on_update: key.get_text(6) == "1",
        });
    }
    Ok(keys)
}

pub async fn list_incoming_foreign_keys(session: &mut Session, table: &Relation) -> Result<Vec<IncomingForeignKey>> {
    let keys = list_foreign_keys(session, table, ForeignKeyDirection::Incoming).await?.into_iter();
    let to_incoming_key = |key: ForeignKey| IncomingForeignKey {
        referencing_table: key.child.join("."),
        is_self_reference: key.child == key.parent,
        referenced_columns: key.columns.into_iter().map(|(_, referenced)| referenced).collect(),
        cascades_on_delete: key.cascades_on_delete,
        cascades_on_update: key.cascades_on_update,
    };
    Ok(keys.map(to_incoming_key).collect())
}

/// The catalog lists a foreign key only to an account with some privilege on the referencing table.
pub async fn require_visible_foreign_keys(session: &mut Session, table: &Relation) -> Result<()> {
    // Unlike `information_schema.user_privileges`, this includes the privileges of active roles.
    let grants = session.run_batch("SHOW GRANTS").await?;
    let exposes_tables = |privileges: &str| {
        let mut privileges = privileges.split(", ");
        privileges
            .any(|name| matches!(name, "ALL PRIVILEGES" | "REFERENCES" | "SELECT" | "INSERT" | "UPDATE" | "DELETE"))
    };
    let mut global_grants =
        grants.iter().filter_map(|row| row.get_text(0).strip_prefix("GRANT ")?.split_once(" ON *.* TO "));
    // A partial revoke hides a schema again. Managed services apply those to the system schemas.
    let revokes = grants.iter().filter_map(|row| row.get_text(0).strip_prefix("REVOKE ")?.split_once(" ON "));
    let mut revokes =
        revokes.filter(|(_, object)| !["`mysql`.", "`sys`."].iter().any(|schema| object.starts_with(schema)));
    ensure!(
        global_grants.any(|(privileges, _)| exposes_tables(privileges))
            && !revokes.any(|(privileges, _)| privileges.contains("REFERENCES")),
        MissingPrivilege,
        "the datasource's account needs REFERENCES on *.*, which shows definitions and no rows: without it MySQL hides \
         foreign keys through which a delete from `{table}` could cascade. Grant it, or set `allow_cascade: true` for the \
         dataset in the deployment file"
    );
    Ok(())
}

/// The catalog lists a trigger only to an account with the `TRIGGER` privilege on its table.
pub async fn require_no_triggers(
    session: &mut Session,
    table: &Relation,
    direction: ForeignKeyDirection,
) -> Result<()> {
    let event = match direction {
        ForeignKeyDirection::Outgoing => "INSERT",
        ForeignKeyDirection::Incoming => "DELETE",
    };
    let [schema, name] = [&table.schema, &table.name].map(|part| quote_literal(part));
    let is_granted =
        "privilege_type = 'TRIGGER' AND grantee = concat('''', replace(current_user(), '@', '''@'''), '''')";
    let sql = format!(
        "SELECT (SELECT min(trigger_name) FROM information_schema.triggers
             WHERE event_object_schema = {schema} AND event_object_table = {name} AND event_manipulation = '{event}'),
           EXISTS (SELECT 1 FROM information_schema.user_privileges WHERE {is_granted} AND NOT @@partial_revokes)
           OR EXISTS (SELECT 1 FROM information_schema.schema_privileges WHERE {is_granted} AND table_schema = {schema})
           OR EXISTS (SELECT 1 FROM information_schema.table_privileges
             WHERE {is_granted} AND table_schema = {schema} AND table_name = {name})"
    );
    let row = session.run_batch(&sql).await?.pop().unwrap_or_default();
    let context = format!(
        "the {event} violates a foreign key of `{table}`, which references itself. MySQL checks each row, so other row \
         orders need foreign key checks disabled"
    );
    ensure!(
        row.get_optional_text(0).is_none(),
        TargetConstraint,
        "{context}, and the trigger `{}` would then bypass them too; nothing was written. Drop the trigger, or write \
         referenced and referencing rows in separate runs",
        row.get_text(0)
    );
    ensure!(
        row.get_text(1) == "1",
        MissingPrivilege,
        "{context}. The datasource's account needs TRIGGER on `{table}`, granted directly, to verify that no trigger would \
         bypass them; nothing was written"
    );
    Ok(())
}

pub async fn verify_foreign_keys(
    session: &mut Session,
    table: &Relation,
    direction: ForeignKeyDirection,
) -> Result<()> {
    for key in list_foreign_keys(session, table, direction).await? {
        let [child, parent] =
            [&key.child, &key.parent].map(|name| name.each_ref().map(|part| quote_identifier(part)).join("."));
        let columns = key
            .columns
            .iter()
            .map(|(referencing, referenced)| (quote_identifier(referencing), quote_identifier(referenced)));
        let (has_reference, matches): (Vec<_>, Vec<_>) = columns
            .map(|(referencing, referenced)| {
                (format!("c.{referencing} IS NOT NULL"), format!("p.{referenced} = c.{referencing}"))
            })
            .unzip();
        // The lock is the one that InnoDB's own check takes. It waits for a concurrent delete of the referenced row.
        let sql = format!(
            "SELECT count(*) FROM {child} AS c WHERE {} AND NOT EXISTS (SELECT 1 FROM {parent} AS p WHERE {} FOR SHARE)",
            has_reference.join(" AND "),
            matches.join(" AND "),
        );
        let privilege =
            format!("SELECT on {child} and {parent}, to verify the foreign keys of a target that references itself");
        let row_count = session
            .run_batch(&sql)
            .await
            .map_err(add_privilege_context(privilege))?
            .pop()
            .unwrap_or_default()
            .parse_count(0)?;
        ensure!(
            row_count == 0,
            TargetConstraint,
            "{row_count} rows of {child} would violate the foreign key `{}`; nothing was written",
            key.name
        );
    }
    Ok(())
}

pub async fn read_storage_identity(session: &mut Session, relation: &Relation) -> Result<Id> {
    let mut identity =
        vec![session.run_batch("SELECT @@server_uuid").await?.pop().unwrap_or_default().get_text(0).to_owned()];
    let mut pending_relations = vec![[&relation.schema, &relation.name].map(|part| quote_literal(part))];
    while let Some([schema, name]) = pending_relations.pop() {
        let sql = format!(
            "SELECT table_type = 'VIEW', create_time, timestampdiff(MICROSECOND, now(6), create_time + INTERVAL 1 SECOND)
             FROM information_schema.tables WHERE table_schema = {schema} AND table_name = {name}"
        );
        let table = session.run_batch(&sql).await?.pop().unwrap_or_default();
        if table.get_text(0) == "1" {
            let sql = format!(
                "SELECT table_schema, table_name FROM information_schema.view_table_usage
                 WHERE view_schema = {schema} AND view_name = {name} ORDER BY 1, 2"
            );
            let read_name = |row: &Row| [0, 1].map(|index| quote_literal(row.get_text(index)));
            pending_relations.extend(session.run_batch(&sql).await?.iter().map(read_name));
            continue;
        }
        // `create_time` has a precision of one second. The table stays locked until that second ends, so a replacement
        // gets a later one.
        if let Ok(microseconds) = table.parse_number::<u64>(2) {
            tokio::time::sleep(Duration::from_micros(microseconds.min(1_000_000))).await;
        }
        identity.push(format!("{schema}.{name} {}", table.get_text(1)));
    }
    Id::hash_json(&identity)
}
