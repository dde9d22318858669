//! Detects schema changes since a plan was compiled. Changes that cannot affect the plan are allowed.

use rulebound_core::{Result, ensure, names::format_names};
use rulebound_plan::documents::{Access, Column, Dataset, Snapshot, TableSchema};
use rulebound_sql::program::QUARANTINE_COLUMNS;

/// `dataset` is none for the quarantine.
pub fn check_drift(access: Access, snapshot: &Snapshot, dataset: Option<&Dataset>, live: &TableSchema) -> Result<()> {
    let (attested, is_written) = (&snapshot.schema, access != Access::Read);
    let is_used = |column: &&Column| match dataset {
        Some(dataset) => dataset.find_column_index(&column.name).is_some(),
        None => QUARANTINE_COLUMNS.iter().any(|(name, _)| *name == &*column.name),
    };
    let is_key = |column: &Column| dataset.is_some_and(|dataset| dataset.key.contains(&column.name));
    let mut changes: Vec<String> = attested
        .columns
        .iter()
        .filter(is_used)
        .filter_map(|old| describe_column_change(old, live.find_column(&old.name), is_written, is_key(old)))
        .collect();
    if attested.view != live.view {
        changes.push("its definition as a view has changed".into());
    }
    if is_written {
        changes.extend(live.unwritable_reason.iter().map(|reason| format!("it can no longer be written: {reason}")));
        let required = live.columns.iter().filter(|column| !column.optional && !is_used(column));
        changes.extend(required.map(|column| format!("it now requires a value for `{}`", column.name)));
        changes.extend(match dataset {
            Some(Dataset { key, .. }) => {
                (!key.is_empty() && !live.has_key(key)).then(|| format!("it has lost its key on {}", format_names(key)))
            }
            None => (attested.keys != live.keys).then(|| "its keys have changed".into()),
        });
    }
    ensure!(
        changes.is_empty(),
        SchemaDrift,
        "`{}` has changed since the plan was compiled: {}. Apply the flow again",
        snapshot.relation,
        changes.join("; ")
    );
    Ok(())
}

fn describe_column_change(old: &Column, new: Option<&Column>, is_written: bool, is_key: bool) -> Option<String> {
    let name = &old.name;
    let Some(new) = new else { return Some(format!("`{name}` ({}) is gone", old.native)) };
    let get_collation =
        |column: &Column| column.collation.as_ref().map_or("none".into(), |collation| collation.name.to_string());
    Some(match () {
        () if old.native != new.native => format!("`{name}` was {} and is {}", old.native, new.native),
        () if old.storage != new.storage => format!("the type of `{name}`, {}, has been redefined", new.native),
        () if old.collation != new.collation => {
            format!("the collation of `{name}` was {} and is {}", get_collation(old), get_collation(new))
        }
        () if is_written && old.nullable != new.nullable => {
            format!("`{name}` {} NOT NULL", if new.nullable { "is no longer" } else { "is now" })
        }
        () if is_written && !new.is_writable(is_key) => format!("`{name}` is now computed by the database"),
        () => return None,
    })
}

#[cfg(test)]
mod tests {
    use rulebound_plan::documents::{Access, Id, Snapshot, Strategy};
    use serde_json::json;

    #[test]
    fn a_snapshot_without_the_newer_fields_keeps_its_id_and_has_not_drifted() {
        let stored = json!({
            "datasource": {"name": "shop", "uid": "u", "dialect": "postgres", "capabilities": []},
            "relation": {"schema": "clean", "name": "dst"},
            "schema": {"view": null, "keys": [["id"]], "unwritable": null, "columns": [{
                "name": "id", "native": "text", "nullable": false, "collation": null, "generated": false, "optional": false,
                "storage": {"text": {"max_chars": null, "max_bytes": null, "padded": false}},
            }]},
        });
        let snapshot: Snapshot = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(Id::hash_json(&snapshot).unwrap(), Id::hash_json(&stored).unwrap());

        let mut live = snapshot.schema.clone();
        live.primary_key.insert("id".parse().unwrap());
        live.btree_indexes.insert(vec!["id".parse().unwrap()]);
        live.invalid_column_names.push("a\"b".into());
        let dataset =
            json!({"name": "dst", "key": ["id"], "columns": [{"name": "id", "type": "text", "not_null": true}]});
        let dataset = serde_json::from_value(dataset).unwrap();
        super::check_drift(Access::Write(Strategy::Upsert), &snapshot, Some(&dataset), &live).unwrap();
    }
}
