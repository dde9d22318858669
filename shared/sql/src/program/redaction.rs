//! Keeps the columns that feed a mask out of the quarantine, both in new rows and in those that are stored.

use std::collections::{BTreeMap, BTreeSet};

use rulebound_core::{
    Dialect,
    names::{Label, Name, Relation},
    types::DataType,
};

use super::build_cast;
use crate::syntax::{JoinedUpdate, get_syntax, join_sql, quote_literal};

/// What must not be stored or shown of one rule's failed rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Redaction {
    /// Keys of `source_row`.
    pub columns: BTreeSet<Name>,
    /// Whether the group number or cursor of an incremental rule is derived from such a column.
    pub hides_group: bool,
}

impl Redaction {
    pub fn merge(&mut self, other: Self) {
        self.columns.extend(other.columns);
        self.hides_group |= other.hides_group;
    }

    /// Removes the redacted keys from the JSON expression `object`.
    pub(super) fn remove_columns(&self, dialect: Dialect, object: &str) -> String {
        let keys: Vec<&Name> = self.columns.iter().collect();
        if keys.is_empty() { object.into() } else { get_syntax(dialect).build_remove_json_keys(object, &keys) }
    }

    /// Whether a stored row contains something that is redacted.
    fn build_violation_test(&self, dialect: Dialect) -> String {
        let keys: Vec<&Name> = self.columns.iter().collect();
        let has_column = if keys.is_empty() {
            "FALSE".into()
        } else {
            get_syntax(dialect).build_has_any_json_key("source_row", &keys)
        };
        if self.hides_group { format!("({has_column} OR source_group IS NOT NULL)") } else { has_column }
    }
}

/// The redactions of all rows that a deployment has in a quarantine table.
#[derive(Clone)]
pub struct QuarantineRedaction {
    pub deployment: Label,
    pub by_rule: BTreeMap<Label, Redaction>,
    /// For the rows of rules that the deployment no longer has.
    pub other_rules: Redaction,
}

impl QuarantineRedaction {
    /// Returns the union of two redactions.
    pub fn merge(mut self, other: Self) -> Self {
        for rule in other.by_rule.keys() {
            self.by_rule.entry(rule.clone()).or_insert_with(|| self.other_rules.clone());
        }
        for (rule, redaction) in &mut self.by_rule {
            redaction.merge(other.by_rule.get(rule).unwrap_or(&other.other_rules).clone());
        }
        self.other_rules.merge(other.other_rules);
        self
    }

    fn select_by_rule(&self, build_value: impl Fn(&Redaction) -> String) -> String {
        let mut rules: BTreeMap<&Redaction, Vec<String>> = BTreeMap::new();
        self.by_rule.iter().for_each(|(rule, redaction)| rules.entry(redaction).or_default().push(quote_literal(rule)));
        let branches = rules
            .into_iter()
            .map(|(redaction, rules)| format!(" WHEN rule IN ({}) THEN {}", rules.join(", "), build_value(redaction)));
        match join_sql(branches, "") {
            branches if branches.is_empty() => build_value(&self.other_rules),
            branches => format!("CASE{branches} ELSE {} END", build_value(&self.other_rules)),
        }
    }

    /// The `source_row` of a stored row, as it may be shown.
    pub fn build_redacted_row(&self, dialect: Dialect) -> String {
        let stored = build_cast(dialect, "source_row", DataType::Json);
        self.select_by_rule(|redaction| redaction.remove_columns(dialect, &stored))
    }

    /// A query that returns a row if [`Self::build_scrub`] would change any.
    pub fn build_probe(&self, dialect: Dialect, table: &Relation) -> String {
        let violates = self.select_by_rule(|redaction| redaction.build_violation_test(dialect));
        let (table, deployment) = (dialect.quote_relation(table), quote_literal(&self.deployment));
        format!("SELECT 1 FROM {table} WHERE deployment = {deployment} AND {violates} LIMIT 1")
    }

    /// Redacts the stored rows. A fingerprint would reveal a guessable value, so it is computed again, as the next run
    /// will compute it.
    pub fn build_scrub(&self, dialect: Dialect, table: &Relation) -> String {
        let (table, deployment) = (dialect.quote_relation(table), quote_literal(&self.deployment));
        let row = self.build_redacted_row(dialect);
        let violates = self.select_by_rule(|redaction| redaction.build_violation_test(dialect));
        let group = self.select_by_rule(|redaction| {
            format!("CASE WHEN {} THEN source_group END", if redaction.hides_group { "FALSE" } else { "TRUE" })
        });
        // The SQL form of `encode_failure`.
        let failure = "'(Some(\"', step, '\"), ', \
            CASE WHEN column_name IS NULL THEN 'None' ELSE concat('Some(\"', column_name, '\")') END, ', \"', cause, '\")'";
        let [row_text, group_text] = ["new_row", "new_group"].map(|value| build_cast(dialect, value, DataType::Text));
        let fingerprint =
            get_syntax(dialect).build_sha256(&format!("concat({failure}, {row_text}, coalesce({group_text}, ''))"));
        let renumbered = format!(
            "SELECT rule, fingerprint, occurrence, violates, new_row, new_group, new_fingerprint, \
               coalesce(max(CASE WHEN NOT violates THEN occurrence END) OVER (PARTITION BY rule, new_fingerprint), 0) \
               + row_number() OVER (PARTITION BY rule, new_fingerprint, violates ORDER BY occurrence, fingerprint) AS new_occurrence \
             FROM (SELECT r.*, CASE WHEN violates THEN {fingerprint} ELSE fingerprint END AS new_fingerprint \
               FROM (SELECT rule, fingerprint, occurrence, step, column_name, cause, {violates} AS violates, \
                 {row} AS new_row, {group} AS new_group FROM {table} WHERE deployment = {deployment}) AS r) AS h"
        );
        let join_condition = format!(
            "q.deployment = {deployment} AND q.rule = f.rule AND q.fingerprint = f.fingerprint AND q.occurrence = f.occurrence"
        );
        let assignments = [
            ("source_row", "f.new_row"),
            ("source_group", "f.new_group"),
            ("fingerprint", "f.new_fingerprint"),
            ("occurrence", "f.new_occurrence"),
        ];
        get_syntax(dialect).build_joined_update(&JoinedUpdate {
            table: &table,
            table_alias: "q",
            source: &format!("({renumbered}) AS f"),
            join_condition: &join_condition,
            source_filter: "f.violates",
            assignments: &assignments.map(|(column, value)| (column.into(), value.into())),
        })
    }
}
