//! The statements of the `pushdown` backend, which fill the stages and count their rows.

use rulebound_core::{Dialect, Reason, Result, bail, names::Name, types::DataType};
use rulebound_plan::{
    InputIndex, Param, PlanRelations, StageIndex, StepIndex,
    documents::{
        Contract, Effect, Outcome, Output, Partition, Pipeline, Snapshot, Stage, StageAccounting, StageColumn,
    },
};

use super::{
    IncrementalImport, ListedStatement, Purpose, Statement, build_cast, build_row_count,
    statement::StatementBuilder,
    tables::{build_create_empty_stage, list_column_definitions},
};
use crate::{
    Select, Source,
    printer::IS_ACTIVE_ROW,
    stage,
    syntax::{get_syntax, join_sql},
};

pub struct PushdownProgram {
    /// In the plan's order.
    stages: Vec<StageProgram>,
    /// The last stage, whose active rows are the result.
    pub result_stage: StageIndex,
    /// For a windowed `partition_replace`: each selects the outcomes and row counts of a stage outside the window.
    pub count_outside_window: Vec<(StageIndex, Statement)>,
}

pub struct StageProgram {
    pub index: StageIndex,
    is_lookup: bool,
    pub fill: StageFill,
}

pub enum StageFill {
    Query(QueryProgram),
    Import(ImportProgram),
    /// Imports the changed groups of the source, or all of it.
    Incremental(Box<IncrementalImport>),
}

/// Fills a stage from a query in the run's session.
pub struct QueryProgram {
    pub create_table: Statement,
    /// Selects each outcome with its row count and warning counts. None if the stage has no accounting.
    pub count_outcomes: Option<Statement>,
    /// Counts the keys that have more than one active row. None if the keys need no check.
    pub count_duplicates: Option<Statement>,
    /// For a lookup of an incremental rule, selects a hash of all its rows.
    pub hash_lookup: Option<Statement>,
}

/// Streams the rows of an input from a separate session into a stage.
pub struct ImportProgram {
    pub stage: StageIndex,
    pub input: InputIndex,
    pub columns: Vec<StageColumn>,
    pub create_table: Statement,
    /// Runs in the session of `input`.
    pub export: Statement,
}

impl ImportProgram {
    pub(super) fn list_statements(&self) -> Vec<ListedStatement> {
        vec![
            ListedStatement::in_run_session(&self.create_table),
            ListedStatement::in_input_session(&self.export, self.input),
        ]
    }
}

impl PushdownProgram {
    /// `queries` has one entry for each stage.
    pub(super) fn build(
        dialect: Dialect,
        pipeline: &Pipeline,
        (contract, output): (&Contract, &Output),
        snapshots: &PlanRelations<&Snapshot>,
        queries: &[Select],
    ) -> Result<Self> {
        let mut stages = Vec::new();
        for ((index, stage), query) in (0..).map(StageIndex).zip(&pipeline.stages).zip(queries) {
            let import = stage.import.and_then(|input| Some((input, snapshots.get_input(input)?)));
            let import = import.map(|(input, snapshot)| ImportProgram {
                stage: index,
                input,
                columns: stage.columns.clone(),
                create_table: build_create_empty_stage(dialect, index, &stage.columns),
                export: Statement::new(Purpose::Export(index), query.to_sql(snapshot.datasource.dialect)),
            });
            let fill = match (import, output.incremental.as_ref().filter(|_| index == stage::INCREMENTAL_SOURCE)) {
                (Some(import), Some(incremental)) if import.input == InputIndex::SOURCE => {
                    let source = (snapshots.source, &contract.source);
                    StageFill::Incremental(Box::new(IncrementalImport::build(
                        dialect,
                        incremental,
                        source,
                        import,
                        query,
                    )?))
                }
                (_, Some(_)) => bail!(SqlRefused, "the first stage of an incremental plan does not import its source"),
                (Some(import), None) => StageFill::Import(import),
                (None, None) => StageFill::Query(build_query_program(dialect, (index, stage), query, queries, output)),
            };
            stages.push(StageProgram { index, is_lookup: pipeline.is_lookup_stage(index), fill });
        }
        let result_stage = stages.last().ok_or_else(|| Reason::SqlRefused.with_message("the plan has no stage"))?.index;
        let count_outside_window = build_window_counts(dialect, pipeline, output, result_stage);
        Ok(Self { stages, result_stage, count_outside_window })
    }

    /// Lookups come first, because their hashes decide how much of the source an incremental run reads.
    pub fn list_stages_in_execution_order(&self) -> Vec<&StageProgram> {
        let mut stages: Vec<&StageProgram> = self.stages.iter().collect();
        stages.sort_by_key(|stage| !stage.is_lookup);
        stages
    }

    pub(super) fn list_statements(&self) -> Vec<ListedStatement> {
        let stage_statements = self.stages.iter().flat_map(|stage| match &stage.fill {
            StageFill::Query(QueryProgram { create_table, count_outcomes, count_duplicates, hash_lookup }) => {
                let statements =
                    [create_table].into_iter().chain(count_outcomes).chain(count_duplicates).chain(hash_lookup);
                statements.map(ListedStatement::in_run_session).collect()
            }
            StageFill::Import(program) => program.list_statements(),
            StageFill::Incremental(program) => program.list_statements(),
        });
        let window_counts = self.count_outside_window.iter().map(|(_, count)| ListedStatement::in_run_session(count));
        stage_statements.chain(window_counts).collect()
    }
}

fn build_query_program(
    dialect: Dialect,
    (index, stage): (StageIndex, &Stage),
    query: &Select,
    all_queries: &[Select],
    output: &Output,
) -> QueryProgram {
    let (syntax, table, accounting) = (get_syntax(dialect), stage::get_table_name(index), stage.accounting.as_ref());
    let list_columns =
        |names: &[Name]| join_sql(names.iter().map(|name| format!("s.{}", dialect.quote_identifier(name))), ", ");
    let create_prefix = syntax.build_create_table_as(&table, &list_column_definitions(dialect, &stage.columns), None);

    // The unique keys of a lookup are derived from its join, because the plan's own list is not trusted.
    let join_keys = all_queries.iter().find_map(|query| find_join_keys(query, index));
    let unique_keys = accounting.map(|accounting| join_keys.unwrap_or_else(|| accounting.unique.clone()));
    let count_duplicates = unique_keys.filter(|keys| !keys.is_empty()).map(|keys| {
        let duplicates = format!(
            "SELECT 1 FROM {table} AS s WHERE {IS_ACTIVE_ROW} GROUP BY {} HAVING count(*) > 1",
            list_columns(&keys)
        );
        Statement::from_text(
            Purpose::CountDuplicates(index),
            format!("SELECT count(*) FROM ({duplicates}) AS repeated"),
        )
    });

    let is_lookup = accounting.is_some_and(|accounting| accounting.lookup.is_some());
    let hash_lookup = (is_lookup && output.incremental.is_some()).then(|| {
        let names: Vec<Name> = stage.columns.iter().map(|column| column.name.clone()).collect();
        let text = format!("SELECT sum({}) FROM {table} AS s", syntax.build_row_hash(&list_columns(&names)));
        Statement::from_text(Purpose::HashLookup(index), text)
    });
    QueryProgram {
        create_table: Statement::new(Purpose::FillStage(index), query.to_sql(dialect)).enclose(&create_prefix, ""),
        count_outcomes: accounting.map(|accounting| build_count_outcomes(index, accounting)),
        count_duplicates,
        hash_lookup,
    }
}

/// Returns the columns of stage `stage_index` on which `query` joins it.
fn find_join_keys(query: &Select, stage_index: StageIndex) -> Option<Vec<Name>> {
    let mut joins = query.joins.iter().enumerate();
    match (joins.find(|(_, join)| join.source == Source::Stage(stage_index)), &query.from) {
        (Some((index, join)), _) => Some((0..join.get_left_keys(index)?.len()).map(stage::get_value_column).collect()),
        (None, Source::Query(inner)) => find_join_keys(inner, stage_index),
        (None, Source::Relation(_) | Source::Stage(_)) => None,
    }
}

/// After the row count come one count for each warning step and, if there is any, one for rows with any warning.
fn build_count_outcomes(index: StageIndex, accounting: &StageAccounting) -> Statement {
    // A warning counts only in a row that reached its step, and that the step did not filter or reject.
    let build_is_warned = |step: &StepIndex| {
        let precedes_warning =
            |outcome: &&Outcome| outcome.step < *step || outcome.step == *step && outcome.effect != Effect::Deduplicate;
        let last_preceding_code = accounting.outcomes.iter().filter(precedes_warning).count();
        format!("(s.{} AND s.outcome NOT BETWEEN 1 AND {last_preceding_code})", stage::get_warning_column(*step))
    };
    let mut predicates: Vec<String> = accounting.warnings.iter().map(build_is_warned).collect();
    if !predicates.is_empty() {
        predicates.push(predicates.join(" OR "));
    }
    let warning_counts =
        join_sql(predicates.iter().map(|predicate| format!(", count(CASE WHEN {predicate} THEN 1 END)")), "");
    let text = format!(
        "SELECT s.outcome, count(*){warning_counts} FROM {} AS s GROUP BY s.outcome",
        stage::get_table_name(index)
    );
    Statement::from_text(Purpose::CountOutcomes(index), text)
}

/// Builds a count for each stage that has the value of the window column.
fn build_window_counts(
    dialect: Dialect,
    pipeline: &Pipeline,
    output: &Output,
    result_stage: StageIndex,
) -> Vec<(StageIndex, Statement)> {
    let Some(Partition::Window { column, from, to }) = &output.partition else { return Vec::new() };
    let mut fields = output.dataset.columns.iter().enumerate();
    let Some((column_index, field)) = fields.find(|(_, field)| field.name == *column) else { return Vec::new() };
    let build_count = |(index, stage): (StageIndex, &Stage)| {
        let declared_column = stage.accounting.as_ref().and_then(|accounting| accounting.window_value.clone());
        let name =
            declared_column.or_else(|| (index == result_stage).then(|| stage::get_value_column(column_index)))?;
        let value =
            get_syntax(dialect).build_range_operand(&format!("s.{}", dialect.quote_identifier(&name)), field.ty);
        let mut builder = StatementBuilder::new(dialect);
        let [from, to] =
            [from, to].map(|bound| builder.bind_typed(Param::Named(bound.clone()), field.ty.without_length()));
        let text = format!(
            "SELECT {}, {} FROM {} AS s WHERE {value} < {from} OR {value} >= {to} GROUP BY s.outcome",
            build_cast(dialect, "s.outcome", DataType::Text),
            build_row_count(dialect),
            stage::get_table_name(index)
        );
        Some((index, builder.finish(Purpose::CountOutsideWindow(index), text)))
    };
    (0..).map(StageIndex).zip(&pipeline.stages).filter_map(build_count).collect()
}
