//! Compares two plans of a rule for `rulebound diff`.

use std::time::Duration;

use rulebound_core::{keywords, names::format_names};
use serde_json::Value;

use super::{PlanBundle, explain};

keywords! {
    pub enum ChangeKind {
        Added = "added",
        Removed = "removed",
        Changed = "changed",
        Unchanged = "unchanged",
    }
}

/// Each text field is a unified diff, and is empty if nothing differs.
pub struct PlanDiff {
    pub change: ChangeKind,
    pub definition: String,
    pub tables: String,
    pub sql: String,
}

pub fn diff_plans(published: Option<&PlanBundle>, applied: Option<&PlanBundle>) -> PlanDiff {
    let diff_by = |render: fn(&PlanBundle) -> String| {
        let [old, new] = [published, applied].map(|bundle| bundle.map(render).unwrap_or_default());
        // After the timeout the diff is still correct, but not minimal.
        let diff = similar::TextDiff::configure().timeout(Duration::from_secs(2)).diff_lines(&old, &new);
        diff.unified_diff().context_radius(2).to_string()
    };
    let change = match (published, applied) {
        (None, _) => ChangeKind::Added,
        (_, None) => ChangeKind::Removed,
        (Some(old), Some(new)) if old.id == new.id => ChangeKind::Unchanged,
        (Some(_), Some(_)) => ChangeKind::Changed,
    };
    PlanDiff {
        change,
        definition: diff_by(render_definition),
        tables: diff_by(render_tables),
        sql: diff_by(render_sql),
    }
}

/// One line for each column, option and step.
fn render_definition(bundle: &PlanBundle) -> String {
    fn flatten_json(path: &str, value: &Value, lines: &mut String) {
        match value {
            Value::Object(entries) if !entries.is_empty() => {
                entries.iter().for_each(|(key, value)| flatten_json(&format!("{path}.{key}"), value, lines))
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                items.iter().for_each(|item| *lines += &format!("{path}: - {item}\n"))
            }
            _ => *lines += &format!("{path}: {value}\n"),
        }
    }
    let (flow, mut lines) = (serde_json::from_str(&bundle.version.definition).unwrap_or(Value::Null), String::new());
    let sections = ["datasets", "rules"].into_iter().filter_map(|section| flow.get(section)?.as_object());
    sections.flatten().for_each(|(name, value)| flatten_json(name, value, &mut lines));
    lines
}

fn render_tables(PlanBundle { plan, snapshots, .. }: &PlanBundle) -> String {
    let mut lines = String::new();
    for (binding, snapshot) in plan.relations.iter().map(|bound| &bound.binding).zip(snapshots) {
        let (relation, datasource, schema) = (&binding.relation, &snapshot.datasource, &snapshot.schema);
        let access = explain::describe_binding(binding);
        lines += &format!("{access} {relation} in {} ({}, {})\n", datasource.name, datasource.dialect, datasource.uid);
        lines
            .extend(schema.view.map(|view| format!("  a view, whose definition has the hash {}\n", view.abbreviate())));
        lines.extend(schema.keys.iter().map(|key| format!("  key {}\n", format_names(key))));
        lines.extend(schema.columns.iter().map(|column| {
            let collation =
                column.collation.as_ref().map_or(String::new(), |collation| format!(", {}", collation.name));
            format!(
                "  {} {}{}{collation}\n",
                column.name,
                column.native,
                if column.nullable { "" } else { " not null" }
            )
        }));
    }
    lines
}

fn render_sql(bundle: &PlanBundle) -> String {
    let statements = bundle.statements.iter().map(explain::explain_statement);
    let lines = statements.flat_map(|statement| {
        [format!("-- {}", statement.purpose), statement.sql].into_iter().chain(statement.parameters)
    });
    lines.map(|line| line + "\n").collect()
}
