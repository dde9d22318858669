//! Statement programs: the statements that surround a plan's queries, generated from its attested relations.
//!
//! Each phase of a run has a struct with one field for each of its statements. Programs are never stored, so a release
//! may change them without affecting published plans.

mod arrow;
mod bulk;
mod columns;
mod incremental;
mod pushdown;
mod quarantine;
mod redaction;
mod samples;
mod sentinels;
mod statement;
mod tables;
mod utc_view;
mod writes;

pub use arrow::{ArrowProgram, IncrementalScan, InputProgram, Scan, ScannedColumn};
pub use bulk::{BulkLoad, ListedDelete, LoadedColumn, TemporaryTable};
pub use incremental::{CHECKSUM_MODULUS, IncrementalImport, IncrementalProgram, build_checksum_aggregate};
pub use pushdown::{ImportProgram, PushdownProgram, QueryProgram, StageFill, StageProgram};
pub use quarantine::{QUARANTINE_COLUMNS, QUARANTINE_KEY, QuarantineProgram, QuarantineWriter, ResolveFilter};
pub use redaction::{QuarantineRedaction, Redaction};
use rulebound_core::{Dialect, Result, bail, keywords, types::DataType};
use rulebound_plan::{
    InputIndex, PlanRelations,
    documents::{Backend, Contract, Plan, PlanBody, Snapshot},
};
pub use samples::{ChangeKind, ChangeSample, build_select_failed_rows};
use statement::Purpose;
pub use statement::{Privilege, Statement};
pub use tables::{build_create_fixture_table, list_temporary_tables};
pub use utc_view::UtcView;
pub use writes::{ReadBack, TargetWriter, WriteProgram};

pub use crate::syntax::{POSTGRES_TIMELINE, get_mysql_column_type};
use crate::{Select, SqlType, syntax::get_syntax};

pub enum Program {
    Check(CheckProgram),
    Write(Box<PipelineProgram>),
}

/// The program of a quality rule.
pub enum CheckProgram {
    Arrow(ArrowProgram),
    Pushdown(MeasureQuery),
}

pub struct MeasureQuery(Statement);

impl MeasureQuery {
    /// Selects the row count and the value of each check. A valid plan returns one row; the limit exposes a second.
    pub fn build_statement(&self) -> Statement {
        self.0.with_limit(2)
    }
}

pub enum EvaluationProgram {
    Arrow(ArrowProgram),
    Pushdown(PushdownProgram),
}

/// The programs of a rule that writes.
pub struct PipelineProgram {
    pub evaluation: EvaluationProgram,
    /// None unless the rule quarantines rows.
    pub quarantine: Option<QuarantineWriter>,
    pub target: TargetWriter,
}

keywords! {
    /// When a run executes a statement.
    pub enum Precondition {
        Always = "always",
        TargetEmpty = "target_empty",
        TargetNotEmpty = "target_not_empty",
        TargetMayAlterRows = "target_may_alter_rows",
    }
}

/// An entry of [`Program::list_statements`].
#[derive(Clone, Debug)]
pub struct ListedStatement {
    pub statement: Statement,
    pub precondition: Precondition,
    /// The input in whose separate session it runs. None for the session of the run.
    pub input: Option<InputIndex>,
}

impl ListedStatement {
    fn new(statement: &Statement, precondition: Precondition) -> Self {
        Self { statement: statement.clone(), precondition, input: None }
    }

    fn in_run_session(statement: &Statement) -> Self {
        Self::new(statement, Precondition::Always)
    }

    fn in_input_session(statement: &Statement, input: InputIndex) -> Self {
        Self { input: Some(input), ..Self::in_run_session(statement) }
    }
}

impl Program {
    pub(crate) fn build(
        plan: &Plan,
        contract: &Contract,
        snapshots: &PlanRelations<&Snapshot>,
        queries: &[Select],
    ) -> Result<Self> {
        let dialect = plan.datasource.dialect;
        match (&plan.body, contract.output.as_ref().zip(snapshots.target), queries) {
            (PlanBody::Check(_), None, [query, ..]) => Ok(Self::Check(match plan.backend {
                Backend::Arrow => CheckProgram::Arrow(ArrowProgram::build(plan, (contract, None), snapshots, queries)?),
                Backend::Pushdown => {
                    CheckProgram::Pushdown(MeasureQuery(Statement::new(Purpose::Measure, query.to_sql(dialect))))
                }
            })),
            (PlanBody::Write(pipeline), Some((output, target)), [_, ..]) => {
                let (result_stage, evaluation) = match plan.backend {
                    Backend::Arrow => {
                        let program = ArrowProgram::build(plan, (contract, Some(pipeline)), snapshots, queries)?;
                        (program.get_result_stage(), EvaluationProgram::Arrow(program))
                    }
                    Backend::Pushdown => {
                        let program =
                            PushdownProgram::build(dialect, pipeline, (contract, output), snapshots, queries)?;
                        (program.result_stage, EvaluationProgram::Pushdown(program))
                    }
                };
                let quarantine = snapshots
                    .quarantine
                    .map(|snapshot| QuarantineWriter::new(plan, contract, pipeline, &snapshot.relation));
                let target = TargetWriter::new(result_stage, output, target)?;
                Ok(Self::Write(Box::new(PipelineProgram { evaluation, quarantine, target })))
            }
            (PlanBody::Check(_) | PlanBody::Write(_), ..) => {
                bail!(SqlRefused, "the plan's body and queries do not match the kind of its rule")
            }
        }
    }

    /// Lists the statements of an ordinary run for `explain`, `diff` and the preflight. A statement follows those that
    /// create the temporary tables that it reads.
    pub fn list_statements(&self) -> Vec<ListedStatement> {
        match self {
            Self::Check(CheckProgram::Arrow(program)) => program.list_statements(None),
            Self::Check(CheckProgram::Pushdown(MeasureQuery(measure))) => {
                vec![ListedStatement::in_run_session(measure)]
            }
            Self::Write(program) => {
                let mut statements = match &program.evaluation {
                    EvaluationProgram::Arrow(evaluation) => evaluation.list_statements(Some(&program.target)),
                    EvaluationProgram::Pushdown(evaluation) => evaluation.list_statements(),
                };
                if let Some(quarantine) = &program.quarantine {
                    statements.extend(quarantine.build_program(&Redaction::default()).list_statements());
                }
                statements.extend(program.target.build_program().list_statements());
                statements
            }
        }
    }
}

/// Converts a value of type `ty` to text. Binary values become hex.
pub fn cast_to_text(dialect: Dialect, value: &str, ty: DataType) -> String {
    if ty == DataType::Binary {
        get_syntax(dialect).build_hex(value)
    } else {
        build_cast(dialect, value, DataType::Text)
    }
}

fn build_cast(dialect: Dialect, value: &str, ty: DataType) -> String {
    format!("CAST({value} AS {})", SqlType::Of(ty).get_name(dialect))
}

/// `count(*)` as text, which is the only type that the runner reads from a statement with parameters.
fn build_row_count(dialect: Dialect) -> String {
    build_cast(dialect, "count(*)", DataType::Text)
}

/// `groups` is not empty.
fn build_group_predicate(dialect: Dialect, column: &str, groups: &[i64]) -> String {
    get_syntax(dialect).build_in_list(column, &crate::syntax::join_sql(groups.iter().map(i64::to_string), ","))
}
