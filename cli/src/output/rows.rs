//! Text output that contains row values: profiles, rejections and changes.

use rulebound_api::proto::{CellChange, ColumnProfile, Profile, QuarantineGroup, Rejection, RowChange, ValueCount};

use super::{print_grid, print_stdout, print_table};

/// Longer values are truncated.
const MAX_VALUE_CHARS: usize = 40;

/// Quotes text that is empty, has outer whitespace or spells NULL.
fn quote_if_ambiguous(text: &str) -> String {
    if text.is_empty() || text.trim() != text || text == "NULL" { format!("\"{text}\"") } else { text.into() }
}

fn format_value(text: Option<&str>) -> String {
    format_excerpt(text, 0)
}

fn format_excerpt(text: Option<&str>, start_index: usize) -> String {
    let Some(text) = text else { return "NULL".into() };
    let [before, after] = [start_index > 0, text.chars().count() > start_index + MAX_VALUE_CHARS]
        .map(|is_truncated| is_truncated.then_some('…'));
    quote_if_ambiguous(
        &before
            .into_iter()
            .chain(text.chars().skip(start_index).take(MAX_VALUE_CHARS))
            .chain(after)
            .collect::<String>(),
    )
}

/// Long values are shown from shortly before their first difference.
fn format_difference(before: Option<&str>, after: Option<&str>) -> String {
    let common_prefix_length =
        before.zip(after).map_or(0, |(a, b)| a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count());
    let start_index =
        if common_prefix_length < MAX_VALUE_CHARS { 0 } else { common_prefix_length - MAX_VALUE_CHARS / 4 };
    format!("[{} → {}]", format_excerpt(before, start_index), format_excerpt(after, start_index))
}

fn format_value_counts(values: &[ValueCount]) -> String {
    values
        .iter()
        .map(|count| format!("{} ({})", format_value(Some(&count.value)), count.rows))
        .collect::<Vec<_>>()
        .join(", ")
}

fn format_column_suffix(column: &str) -> String {
    if column.is_empty() { String::new() } else { format!(" in {column}") }
}

pub fn print_profile(Profile { schema, table, rows, is_whole, columns, keys, .. }: Profile) {
    print_stdout(format!("{schema}.{table}: {} {rows} rows", if is_whole { "all" } else { "the first" }));
    columns.iter().for_each(print_column_profile);
    let keys = keys.iter().map(|key| {
        let kind = match (key.primary, key.enforced) {
            (true, _) => ", primary",
            (false, true) => ", enforced",
            (false, false) => "",
        };
        format!("({}){kind}", key.columns.join(", "))
    });
    let keys = Some(keys.collect::<Vec<_>>().join("; ")).filter(|keys| !keys.is_empty());
    print_stdout(format!("\ncandidate keys: {}", keys.as_deref().unwrap_or("none")));
}

fn print_column_profile(column: &ColumnProfile) {
    let ColumnProfile { name, stored_type, nulls, distinct, padded, .. } = column;
    if column.r#type.is_empty() {
        return print_stdout(format!("\n{name}: not read, because {}", column.doubt));
    }
    let padded = if *padded > 0 { format!(", {padded} padded") } else { String::new() };
    print_stdout(format!("\n{name}: {stored_type}, {nulls} NULL, {distinct} distinct{padded}"));
    let suggested_cast = column.cast.as_ref().map(|cast| {
        let options = [("format", &cast.format), ("thousands", &cast.thousands), ("decimal mark", &cast.decimal_mark)];
        let set_options =
            options.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| format!(", {name} \"{text}\""));
        let misfits = (cast.misfits > 0).then(|| format!(", but for {} rows", cast.misfits));
        std::iter::once(cast.to.clone()).chain(set_options).chain(misfits).collect()
    });
    let lines = [
        ("likely", suggested_cast.unwrap_or_default()),
        ("in doubt", column.doubt.clone()),
        ("null tokens", format_value_counts(&column.null_tokens)),
        ("values", if column.masked { "masked".into() } else { format_value_counts(&column.commonest) }),
        ("shapes", format_value_counts(&column.shapes)),
    ];
    print_grid(
        lines
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(name, text)| vec![format!("{name:11}"), text])
            .collect(),
    );
}

pub fn print_quarantine(groups: Vec<QuarantineGroup>) {
    if groups.is_empty() {
        print_stdout("no quarantined row still fails");
    }
    for QuarantineGroup { rule, step, column, cause, rows, commonest } in groups {
        print_stdout(format!("{rule}, step {step}: {cause}{} ({rows})", format_column_suffix(&column)));
        print_table(
            ["rows", "value"],
            commonest.into_iter().map(|value| [value.rows.to_string(), quote_if_ambiguous(&value.value)]),
        );
    }
}

pub fn print_rejection(Rejection { step, column, cause, effect, rows, samples }: &Rejection) {
    print_stdout(format!("\n  step {step} would {effect} {rows}: {cause}{}", format_column_suffix(column)));
    samples.iter().for_each(|row| print_stdout(format!("    {row}")));
}

/// `labels` are printed for an insert, an update and a delete.
pub fn print_changes(changes: &[RowChange], labels: [&str; 3]) {
    let Some(first) = changes.first() else { return };
    let format_row = |change: &RowChange| {
        let format_cell = |CellChange { before, after, changed, .. }: &CellChange| match (&*change.kind, changed) {
            (_, true) => format_difference(before.as_deref(), after.as_deref()),
            ("delete", _) => format_value(before.as_deref()),
            _ => format_value(after.as_deref()),
        };
        let label = ["insert", "update", "delete"].iter().zip(labels).find(|(kind, _)| **kind == change.kind);
        label.map(|(_, label)| label.into()).into_iter().chain(change.cells.iter().map(format_cell)).collect()
    };
    let header = [String::new()].into_iter().chain(first.cells.iter().map(|cell| cell.column.clone())).collect();
    print_grid([header].into_iter().chain(changes.iter().map(format_row)).collect());
}
