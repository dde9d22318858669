//! Generates a first flow and deployment for a profiled relation.
//!
//! The rule is an exact copy. A sample cannot prove that a cast, a trim or a key is right for later rows, so each is
//! only suggested, in a comment. No value of a row goes into either file, other than null tokens.

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{
    Dialect, Reason, Result,
    names::{Label, parse_label},
    types::DataType,
};
use rulebound_sql::mysql_row::{MAX_KEY_BYTES, get_key_bytes};

use super::profile::{CandidateKey, ColumnProfile, RelationProfile, SuggestedCast};
use crate::{SourceFile, diagnose};

const MYSQL_MAX_ENUM_LABEL_CHARS: u64 = 255;

pub struct Draft {
    pub flow: SourceFile,
    pub deployment: SourceFile,
}

/// An empty `name` defaults to the table's name.
pub fn draft_flow(profile: &RelationProfile, name: &str) -> Result<Draft> {
    let default_name = profile.table.chars().map(|c| if c.is_alphanumeric() { c } else { '_' }).take(28).collect();
    let name = parse_label(&if name.is_empty() { default_name } else { name.to_owned() })?;
    let flow = SourceFile { name: format!("{name}.flow.yaml"), text: render_flow(profile, &name) };
    let deployment = SourceFile { name: format!("{name}.deployment.yaml"), text: render_deployment(profile, &name) };
    match diagnose(&flow, Some(&deployment)).first() {
        Some(problem) => {
            Err(Reason::InvalidRequest.with_message(format!("no flow fits this relation: {}", problem.message)))
        }
        None => Ok(Draft { flow, deployment }),
    }
}

fn get_source_name(name: &Label) -> String {
    if name.contains("raw") { "source".into() } else { format!("raw_{name}") }
}

/// Leaves `text` unquoted only if every YAML parser reads it as a string.
fn quote_yaml(text: &str) -> String {
    let is_word =
        text.starts_with(char::is_alphabetic) && text.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
    let is_special = ["null", "true", "false"].iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_word && !is_special { text.into() } else { serde_json::Value::from(text).to_string() }
}

fn format_yaml_list<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    format!("[{}]", items.into_iter().map(|item| quote_yaml(item)).collect::<Vec<_>>().join(", "))
}

/// Replaces control characters, so that `text` cannot end a YAML comment.
fn to_single_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn render_flow(profile: &RelationProfile, name: &Label) -> String {
    let is_comparable = |name: &String| {
        profile.columns.iter().any(|column| column.name == *name && column.ty.is_some_and(DataType::is_ordered))
    };
    let usable_keys = profile.keys.iter().filter(|key| key.columns.iter().all(is_comparable));
    let best_key = usable_keys.min_by_key(|key| (!key.is_primary, !key.is_enforced));
    let key = best_key.filter(|key| key.is_enforced).map_or(&[][..], |key| &key.columns);
    let key_lengths = choose_key_lengths(profile, key);
    let (mut source, mut target, mut steps) = (String::new(), String::new(), String::new());
    let mut labels = BTreeSet::new();
    for column in &profile.columns {
        let quoted_name = quote_yaml(&column.name);
        let Some(source_type) = column.ty else {
            source += &format!(
                "      # {}\n",
                to_single_line(&format!("{quoted_name} is left out, because {}.", column.remark))
            );
            continue;
        };
        let ty = key_lengths.get(&*column.name).map_or(source_type.to_string(), |length| format!("varchar({length})"));
        let not_null = if key.contains(&column.name) { " not null" } else { "" };
        let cast_type = column.cast.as_ref().map(|cast| format!("    # after its cast: {}{not_null}", cast.to));
        source += &format!("      {quoted_name}: {source_type}\n");
        target += &format!("      {quoted_name}: {ty}{not_null}{}\n", cast_type.unwrap_or_default());
        let words: Vec<&str> =
            column.name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let label: String = format!("bad_{}", words.join("_").to_lowercase()).chars().take(60).collect();
        let suggestions = suggest_steps(column, labels.insert(label.clone()).then_some(&label));
        steps.extend(suggestions.iter().map(|line| format!("      # {}\n", to_single_line(line))));
    }
    let key_line = match best_key {
        Some(CandidateKey { columns, is_enforced: true, .. }) => format!("key: {}", format_yaml_list(columns)),
        Some(CandidateKey { columns, .. }) => to_single_line(&format!(
            "# key: {}    # unique in the sample, but not enforced by the source",
            format_yaml_list(columns)
        )),
        None => "# No key was found. With one, and a `deduplicate` step, the rule can `upsert`.".into(),
    };
    let (sample, rows) = (if profile.is_complete { "all" } else { "the first" }, profile.row_count);
    let [flow, source_name, rule] =
        [name.to_string(), get_source_name(name), format!("clean_{name}")].map(|name| quote_yaml(&name));
    format!(
        "# Drafted from {sample} {rows} rows of {}. The rule copies values unchanged.
# To use a suggested step, uncomment it and `steps:`. For a cast, also set the column's type in the target.
flow: {flow}
datasets:
  {source_name}:    # the source, as it is stored
    columns:
{source}  {flow}:    # the target, whose columns are picked by name after the last step
    {key_line}
    columns:
{target}rules:
  {rule}:
    from: {source_name}
    into: {flow}
    write: replace    # deletes target rows that the result lacks
    max_rejected: 10%    # above this, nothing is written
    on_misfit: quarantine    # a value that its declared type or the target cannot hold
    # steps:
{steps}",
        to_single_line(&format!("{}.{}", profile.schema, profile.table)),
    )
}

/// MySQL needs a length for each text column of a key. Each keeps the source's, as far as the index size limit allows.
fn choose_key_lengths<'a>(profile: &'a RelationProfile, key: &[String]) -> BTreeMap<&'a str, u64> {
    match profile.dialect {
        Some(Dialect::Mysql) => {}
        Some(Dialect::Postgres) | None => return BTreeMap::new(),
    }
    let key_columns = profile.columns.iter().filter(|column| key.contains(&column.name));
    let (mut text_columns, other_columns): (Vec<_>, Vec<_>) =
        key_columns.partition(|column| column.ty == Some(DataType::Text));
    let other_bytes = other_columns.iter().filter_map(|column| column.ty).map(get_key_bytes).sum();
    let mut available_chars = MAX_KEY_BYTES.saturating_sub(other_bytes) / 4;
    let get_source_length = |column: &ColumnProfile| column.max_chars.map_or(MYSQL_MAX_ENUM_LABEL_CHARS, u64::from);
    text_columns.sort_by_key(|column| get_source_length(column));
    let remaining_counts = (1..=text_columns.len() as u64).rev();
    let lengths = text_columns.iter().zip(remaining_counts).map(|(column, remaining_count)| {
        let length = get_source_length(column).min(available_chars / remaining_count);
        available_chars -= length;
        (&*column.name, length)
    });
    lengths.collect()
}

/// The text of comment lines. A step takes one line, so that removing one `#` enables it.
fn suggest_steps(column: &ColumnProfile, label: Option<&str>) -> Vec<String> {
    let (name, mut lines) = (quote_yaml(&column.name), Vec::new());
    let tokens = format_yaml_list(&column.null_tokens);
    if column.padded_count > 0 {
        lines.push(format!("- normalize_text: {{column: {name}, trim: true}}    # {} padded", column.padded_count));
    }
    match &column.cast {
        Some(SuggestedCast { to, format, thousands, decimal_mark, failure_count }) => {
            let options = [("formats", format), ("thousands", thousands), ("decimal_mark", decimal_mark)];
            let set_options = options.into_iter().filter(|(_, value)| !value.is_empty());
            let mut options: String =
                set_options.map(|(key, value)| format!(", {key}: {}", quote_yaml(value))).collect();
            options.extend((!column.null_tokens.is_empty()).then(|| format!(", null_values: {tokens}")));
            let label = label.map(|label| format!(", name: {label}")).unwrap_or_default();
            let remarks = [
                to.is_number().then(|| "drops leading zeros and plus signs".into()),
                format.contains("%m").then(|| "assumes one order of day and month".into()),
                (*failure_count > 0).then(|| format!("fails {failure_count} in the sample")),
            ];
            let remarks = remarks.into_iter().flatten().collect::<Vec<_>>().join("; ");
            let comment = if remarks.is_empty() { remarks } else { format!("    # {remarks}") };
            lines.push(format!(
                "- {{cast: {{column: {name}, to: {}{options}}}{label}, on_failure: quarantine}}{comment}",
                quote_yaml(&to.to_string())
            ));
        }
        None if !column.null_tokens.is_empty() => {
            lines.push(format!(
                "- normalize_text: {{column: {name}, null_values: {tokens}}}    # if that means no value"
            ));
        }
        None => {}
    }
    lines.extend((!column.remark.is_empty()).then(|| format!("No cast is suggested for {name}: {}.", column.remark)));
    lines
}

fn render_deployment(profile: &RelationProfile, name: &Label) -> String {
    let schema =
        profile.writable_schemas.iter().min_by_key(|schema| **schema == profile.schema).map_or("clean", String::as_str);
    let format_relation = |schema: &str, table: &str| {
        let quote_part = |part: &str| if part.contains('.') { format!("\"{part}\"") } else { part.into() };
        quote_yaml(&format!("{}.{}", quote_part(schema), quote_part(table)))
    };
    let has_name_conflict =
        **name == *"quarantine" || schema == profile.schema && profile.table.eq_ignore_ascii_case(name);
    let target = format_relation(schema, &format!("{name}{}", if has_name_conflict { "_clean" } else { "" }));
    let (flow, source_name, datasource) =
        (quote_yaml(name), quote_yaml(&get_source_name(name)), quote_yaml(&profile.datasource));
    let writable_hint = match profile.writable_schemas.is_empty() {
        true => format!("# Add `writable = [\"clean\"]` to the configuration of {datasource}.\n"),
        false => String::new(),
    };
    format!(
        "# The table of each dataset. `rulebound apply --create-tables` creates the target and the quarantine.
{writable_hint}deployment: {flow}
flow: {flow}
datasets:
  {source_name}: {{datasource: {datasource}, relation: {}}}
  {flow}: {{datasource: {datasource}, relation: {target}}}
quarantine: {}
",
        format_relation(&profile.schema, &profile.table),
        format_relation(schema, "quarantine"),
    )
}
