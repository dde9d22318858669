//! The statements that quarantine failed rows. A fingerprint of a row's values and failure identifies it, so a rerun
//! adds no second copy.

use rulebound_core::{
    Dialect,
    names::{Label, Relation},
    types::DataType,
};
use rulebound_plan::{
    Param, StageIndex,
    documents::{Backend, Contract, Effect, Id, Outcome, Pipeline, Plan, StageAccounting},
};

use super::{
    ListedStatement, Purpose, Redaction, Statement, build_cast, build_group_predicate, build_row_count,
    statement::StatementBuilder, tables::get_unevaluated_table,
};
use crate::{
    stage,
    syntax::{get_syntax, join_sql, quote_literal},
};

pub const QUARANTINE_COLUMNS: [(&str, DataType); 15] = [
    ("deployment", DataType::Varchar(128)),
    ("rule", DataType::Varchar(128)),
    ("fingerprint", DataType::Varchar(64)),
    ("occurrence", DataType::Bigint),
    ("step", DataType::Text),
    ("column_name", DataType::Text),
    ("reason", DataType::Text),
    ("cause", DataType::Text),
    ("source_row", DataType::Json),
    ("still_failing", DataType::Boolean),
    ("first_run_id", DataType::Varchar(36)),
    ("run_id", DataType::Varchar(36)),
    ("first_seen_at", DataType::Timestamptz),
    ("last_seen_at", DataType::Timestamptz),
    ("source_group", DataType::Bigint),
];
pub const QUARANTINE_KEY: [&str; 4] = ["deployment", "rule", "fingerprint", "occurrence"];

/// Builds the [`QuarantineProgram`] of a run, which depends on the masks of the whole deployment.
pub struct QuarantineWriter {
    dialect: Dialect,
    deployment: Label,
    rule: Label,
    /// Quoted.
    table: String,
    has_own_masks: bool,
    stages: Vec<QuarantiningStage>,
    /// Whether a parameter can filter out a quarantined row without a stage showing it, as before a grouping. A run then
    /// resolves only the rows of runs with the same parameters.
    requires_same_parameters: bool,
}

struct QuarantiningStage {
    index: StageIndex,
    has_source_group: bool,
    failures: Vec<Failure>,
    /// The outcome codes of the filters that depend on a parameter and precede a failure.
    parameter_filter_codes: Vec<u32>,
}

/// An outcome that quarantines its rows.
struct Failure {
    code: u32,
    step_name: Option<String>,
    outcome: Outcome,
}

pub struct QuarantineProgram<'a> {
    writer: &'a QuarantineWriter,
    /// One for each stage that can quarantine a row.
    pub inserts: Vec<(StageIndex, Statement)>,
    /// These create temporary tables that [`Self::build_resolve`] reads.
    pub find_unevaluated: Vec<Statement>,
    resolve: Statement,
}

/// Restricts which quarantined rows a run resolves.
pub struct ResolveFilter<'a> {
    /// The ledger table, and the argument hashes under which it lists the runs with this run's parameters.
    pub same_parameter_runs: Option<(&'a Relation, [Id; 2])>,
    /// Some of the groups that an incremental run has read. It is not empty.
    pub groups: Option<&'a [i64]>,
}

impl QuarantineProgram<'_> {
    /// Marks the quarantined rows that this run evaluated, or that left the source, as no longer failing.
    pub fn build_resolve(&self, filter: &ResolveFilter) -> Statement {
        let QuarantineWriter { dialect, deployment, requires_same_parameters, .. } = self.writer;
        let mut conditions = String::new();
        if let Some((ledger, [first, second])) = filter.same_parameter_runs.filter(|_| *requires_same_parameters) {
            conditions += &format!(
                " AND q.run_id IN (SELECT run_id FROM {} WHERE deployment = {} AND arguments IN ('{first}', '{second}'))",
                dialect.quote_relation(ledger),
                quote_literal(deployment),
            );
        }
        if let Some(groups) = filter.groups {
            conditions += &format!(" AND {}", build_group_predicate(*dialect, "q.source_group", groups));
        }
        self.resolve.clone().enclose("", &conditions)
    }

    pub(super) fn list_statements(&self) -> Vec<ListedStatement> {
        let statements =
            self.inserts.iter().map(|(_, insert)| insert).chain(&self.find_unevaluated).chain([&self.resolve]);
        statements.map(ListedStatement::in_run_session).collect()
    }
}

impl QuarantineWriter {
    pub(super) fn new(plan: &Plan, contract: &Contract, pipeline: &Pipeline, table: &Relation) -> Self {
        // Format 1 does not record which filters depend on a parameter.
        let is_parameter_filter = |outcome: &Outcome| {
            outcome.depends_on_parameter
                || plan.is_format_1() && !contract.parameters.is_empty() && outcome.effect == Effect::Filter
        };
        let (mut stages, mut requires_same_parameters) = (Vec::new(), false);
        let mut earlier_accountings: Vec<&StageAccounting> = Vec::new();
        for (index, stage) in (0..).map(StageIndex).zip(&pipeline.stages) {
            let Some(accounting) = &stage.accounting else { continue };
            let list_outcomes = || (1..).zip(&accounting.outcomes);
            let failures: Vec<Failure> = list_outcomes()
                .filter(|(_, outcome)| outcome.effect == Effect::Quarantine)
                .map(|(code, outcome)| {
                    let step_name = pipeline.steps.get(outcome.step.as_usize()).map(|step| step.name.clone());
                    Failure { code, step_name, outcome: outcome.clone() }
                })
                .collect();
            if let Some(last_code) = failures.last().map(|failure| failure.code) {
                let mut upstream = earlier_accountings.iter().filter(|earlier| earlier.lookup == accounting.lookup);
                requires_same_parameters |= upstream.any(|earlier| earlier.outcomes.iter().any(is_parameter_filter));
                let filters =
                    list_outcomes().filter(|(code, outcome)| *code < last_code && is_parameter_filter(outcome));
                let mut parameter_filter_codes: Vec<u32> = filters.map(|(code, _)| code).collect();
                if plan.is_format_1() {
                    // Its stages have no `source_row` in filtered rows.
                    requires_same_parameters |= !std::mem::take(&mut parameter_filter_codes).is_empty();
                }
                let has_source_group = match plan.backend {
                    Backend::Arrow => contract.get_incremental().is_some() && accounting.lookup.is_none(),
                    Backend::Pushdown => {
                        stage.columns.iter().any(|column| column.name == stage::get_source_group_column())
                    }
                };
                stages.push(QuarantiningStage { index, has_source_group, failures, parameter_filter_codes });
            }
            earlier_accountings.push(accounting);
        }
        Self {
            dialect: plan.datasource.dialect,
            deployment: plan.deployment.clone(),
            rule: plan.rule.clone(),
            table: plan.datasource.dialect.quote_relation(table),
            has_own_masks: !contract.masked.is_empty(),
            stages,
            requires_same_parameters,
        }
    }

    pub fn build_program(&self, redaction: &Redaction) -> QuarantineProgram<'_> {
        let filtered_stages = || self.stages.iter().filter(|stage| !stage.parameter_filter_codes.is_empty());
        let exclusions = filtered_stages().map(|stage| {
            let table = get_unevaluated_table(stage.index);
            format!(" AND NOT EXISTS (SELECT 1 FROM {table} AS u WHERE u.fingerprint = q.fingerprint)")
        });
        let mut builder = StatementBuilder::new(self.dialect);
        let resolve = format!(
            "UPDATE {} AS q SET still_failing = FALSE WHERE {}{}",
            self.table,
            self.build_is_unconfirmed_failure(&mut builder),
            join_sql(exclusions, "")
        );
        QuarantineProgram {
            writer: self,
            inserts: self.stages.iter().map(|stage| (stage.index, self.build_insert(stage, redaction))).collect(),
            find_unevaluated: filtered_stages().map(|stage| self.build_find_unevaluated(stage, redaction)).collect(),
            resolve: builder.finish(Purpose::ResolveQuarantine, resolve),
        }
    }

    /// Lists the outcomes whose rows [`QuarantineProgram::find_unevaluated`] reads, by stage and code.
    pub fn list_parameter_filters(&self) -> Vec<(StageIndex, u32)> {
        let stages = self.stages.iter();
        stages.flat_map(|stage| stage.parameter_filter_codes.iter().map(|code| (stage.index, *code))).collect()
    }

    /// Counts up to one row that this run could resolve.
    pub fn build_probe(&self) -> Statement {
        let mut builder = StatementBuilder::new(self.dialect);
        let (row_count, condition) = (build_row_count(self.dialect), self.build_is_unconfirmed_failure(&mut builder));
        let text =
            format!("SELECT {row_count} FROM (SELECT 1 FROM {} AS q WHERE {condition} LIMIT 1) AS probe", self.table);
        builder.finish(Purpose::ProbeQuarantine, text)
    }

    /// Whether `q` is a row of this rule that failed earlier, and has not failed in this run.
    fn build_is_unconfirmed_failure(&self, builder: &mut StatementBuilder) -> String {
        format!(
            "q.deployment = {} AND q.rule = {} AND q.still_failing AND q.run_id <> {}",
            builder.bind_text(Param::Value(self.deployment.to_string())),
            builder.bind_text(Param::Value(self.rule.to_string())),
            builder.bind_text(Param::RunId),
        )
    }

    /// Collects the quarantined rows that are still in the source, and that a parameter filtered out.
    fn build_find_unevaluated(&self, stage: &QuarantiningStage, redaction: &Redaction) -> Statement {
        let (dialect, mut builder) = (self.dialect, StatementBuilder::new(self.dialect));
        let (table, columns) = (get_unevaluated_table(stage.index), [("fingerprint".into(), DataType::Varchar(64))]);
        let [staged_row, stored_row] = [&redaction.remove_columns(dialect, "s.source_row"), "q.source_row"]
            .map(|row| build_cast(dialect, row, DataType::Text));
        let text = format!(
            "{}SELECT DISTINCT q.fingerprint FROM {} AS s JOIN {} AS q ON {stored_row} = {staged_row}\nWHERE s.outcome IN ({}) AND {}",
            get_syntax(dialect).build_create_table_as(&table, &columns, Some("fingerprint")),
            stage::get_table_name(stage.index),
            self.table,
            join_sql(stage.parameter_filter_codes.iter().map(u32::to_string), ", "),
            self.build_is_unconfirmed_failure(&mut builder),
        );
        builder.finish(Purpose::FindUnevaluated(stage.index), text)
    }

    fn build_insert(&self, stage: &QuarantiningStage, redaction: &Redaction) -> Statement {
        let (dialect, mut builder) = (self.dialect, StatementBuilder::new(self.dialect));
        let bind_now =
            |builder: &mut StatementBuilder| build_cast(dialect, &builder.bind_text(Param::Now), DataType::Timestamptz);
        let text = format!(
            "INSERT INTO {} ({})\n\
             SELECT {}, {}, f.fingerprint, row_number() OVER (PARTITION BY f.fingerprint), f.step, f.column_name, f.reason, \
             f.cause, f.source_row, TRUE, {}, {}, {}, {}, f.source_group\n\
             FROM ({}) AS f\n\
             {}, still_failing = TRUE, run_id = {}, last_seen_at = {}",
            self.table,
            QUARANTINE_COLUMNS.map(|(name, _)| name).join(", "),
            builder.bind_text(Param::Value(self.deployment.to_string())),
            builder.bind_text(Param::Value(self.rule.to_string())),
            builder.bind_text(Param::RunId),
            builder.bind_text(Param::RunId),
            bind_now(&mut builder),
            bind_now(&mut builder),
            self.build_select_failures(&mut builder, stage, redaction),
            get_syntax(dialect).build_upsert_clause(&QUARANTINE_KEY, "source_group", "f"),
            builder.bind_text(Param::RunId),
            bind_now(&mut builder),
        );
        builder.finish(Purpose::Quarantine(stage.index), text)
    }

    fn build_select_failures(
        &self,
        builder: &mut StatementBuilder,
        stage: &QuarantiningStage,
        redaction: &Redaction,
    ) -> String {
        let dialect = self.dialect;
        let mut select_by_outcome = |get_value: &dyn Fn(&Failure) -> Option<String>| {
            let branches = stage.failures.iter().map(|failure| {
                let value = get_value(failure).map_or("NULL".into(), |text| builder.bind_text(Param::Value(text)));
                format!(" WHEN {} THEN {value}", failure.code)
            });
            format!("CASE s.outcome{} END", join_sql(branches, ""))
        };
        let stores_group = stage.has_source_group && !redaction.hides_group;
        let group = if stores_group { "s.source_group".into() } else { build_cast(dialect, "NULL", DataType::Bigint) };
        // Without their masked columns, rows of different groups can be equal, and a run numbers only those that it read.
        let has_masks = self.has_own_masks || !redaction.columns.is_empty();
        let discriminator = if has_masks && stores_group { format!(", {group}") } else { String::new() };
        let row = redaction.remove_columns(dialect, "s.source_row");
        let encoded_failure = select_by_outcome(&|Failure { step_name, outcome, .. }| {
            Some(encode_failure(step_name.as_deref(), outcome.column.as_deref(), outcome.cause.as_str()))
        });
        let fingerprint_input =
            format!("concat({encoded_failure}, {}{discriminator})", build_cast(dialect, &row, DataType::Text));
        format!(
            "SELECT {} AS fingerprint, {} AS step, {} AS column_name, {} AS reason, {} AS cause, {row} AS source_row, \
             {group} AS source_group FROM {} AS s WHERE s.outcome IN ({})",
            get_syntax(dialect).build_sha256(&fingerprint_input),
            select_by_outcome(&|failure| failure.step_name.clone()),
            select_by_outcome(&|failure| failure.outcome.column.as_ref().map(ToString::to_string)),
            select_by_outcome(&|failure| Some(failure.outcome.reason.clone())),
            select_by_outcome(&|failure| Some(failure.outcome.cause.to_string())),
            stage::get_table_name(stage.index),
            join_sql(stage.failures.iter().map(|failure| failure.code.to_string()), ", "),
        )
    }
}

/// Encodes the prefix of a fingerprint's input. Stored fingerprints depend on these exact bytes.
fn encode_failure(step: Option<&str>, column: Option<&str>, cause: &str) -> String {
    let encode_name = |name: Option<&str>| match name {
        Some(name) => format!("Some(\"{}\")", name.chars().map(escape_character).collect::<String>()),
        None => "None".into(),
    };
    format!("({}, {}, \"{cause}\")", encode_name(step), encode_name(column))
}

fn escape_character(character: char) -> String {
    match character {
        '"' | '\\' => format!("\\{character}"),
        '\0' => "\\0".into(),
        '\t' => "\\t".into(),
        '\n' => "\\n".into(),
        '\r' => "\\r".into(),
        ' '..='~' => character.into(),
        // Format 1 kept the characters that the standard library's tables list as printable and not combining.
        _ if character.escape_debug().eq([character]) => character.into(),
        _ => format!("\\u{{{:x}}}", u32::from(character)),
    }
}

#[cfg(test)]
mod tests {
    use super::encode_failure;

    #[test]
    fn the_fingerprint_prefix_has_the_bytes_of_format_1() {
        assert_eq!(
            encode_failure(Some("cast_1"), Some("age"), "invalid_value"),
            r#"(Some("cast_1"), Some("age"), "invalid_value")"#
        );
        assert_eq!(
            encode_failure(Some("assert_2"), None, "assertion_failed"),
            r#"(Some("assert_2"), None, "assertion_failed")"#
        );
        for (name, expected) in [
            ("it's größe 名前 😀", "it's größe 名前 😀"),
            ("a\"b\\c\t\n\r\0\u{7f}", r#"a\"b\\c\t\n\r\0\u{7f}"#),
            ("e\u{301}\u{a0}\u{200b}\u{feff}", r"e\u{301}\u{a0}\u{200b}\u{feff}"),
        ] {
            assert_eq!(
                encode_failure(None, Some(name), "too_long"),
                format!("(None, Some(\"{expected}\"), \"too_long\")")
            );
        }
    }
}
