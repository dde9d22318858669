//! The statements of the `arrow` backend: the scans of its inputs, and the tables that receive its rows.

use rulebound_core::{Dialect, Reason, Result, ensure, names::Name, types::DataType};
use rulebound_plan::{
    InputIndex, PlanRelations, StageIndex,
    documents::{Contract, Dataset, Pipeline, Plan, Snapshot, Storage},
};

use super::{
    IncrementalProgram, ListedStatement, Purpose, Statement, TargetWriter,
    bulk::{LoadedColumn, TemporaryTable},
};
use crate::{Select, stage, syntax::get_syntax};

/// A query whose rows are decoded into Arrow arrays.
#[derive(Clone)]
pub struct Scan {
    pub statement: Statement,
    pub columns: Vec<ScannedColumn>,
    /// Whether it computes a value that the database could change with only a warning.
    pub may_warn: bool,
}

#[derive(Clone)]
pub struct ScannedColumn {
    pub ty: DataType,
    pub storage: Storage,
    /// Whether the query has a second column for it, with the stored text of a value that it found invalid.
    pub has_misfit_column: bool,
    /// Whether a NUL character is a misfit, because the target's database cannot store one.
    pub rejects_nul: bool,
}

impl ScannedColumn {
    pub(super) fn new(ty: DataType, storage: Storage) -> Self {
        Self { ty, storage, has_misfit_column: false, rejects_nul: false }
    }
}

pub struct InputProgram {
    pub index: InputIndex,
    /// Whether it is read in a separate session: it is in another datasource, or the source of an incremental rule.
    pub has_own_session: bool,
    /// Reads the declared columns of all rows.
    pub scan: Scan,
    /// None unless it is the source of an incremental rule whose groups the database can compute.
    pub incremental: Option<IncrementalScan>,
}

pub struct IncrementalScan {
    pub program: IncrementalProgram,
    /// Of each export: the declared columns, the group number and the key hash.
    pub columns: Vec<ScannedColumn>,
}

pub struct ArrowProgram {
    dialect: Dialect,
    /// The source, then each lookup.
    pub inputs: Vec<InputProgram>,
    stage_count: usize,
}

impl ArrowProgram {
    /// `queries` has one entry for each input.
    pub(super) fn build(
        plan: &Plan,
        (contract, pipeline): (&Contract, Option<&Pipeline>),
        snapshots: &PlanRelations<&Snapshot>,
        queries: &[Select],
    ) -> Result<Self> {
        let inputs = (0..).map(InputIndex).zip(snapshots.list_inputs().zip(contract.list_inputs())).zip(queries);
        let inputs = inputs.map(|((index, (snapshot, dataset)), query)| {
            build_input_program(plan, contract, (index, snapshot, dataset), query)
        });
        let stage_count = pipeline.map_or(0, |pipeline| pipeline.stages.len());
        Ok(Self { dialect: plan.datasource.dialect, inputs: inputs.collect::<Result<_>>()?, stage_count })
    }

    /// The plan's own stages receive only failed rows. This further one receives rows of the result.
    pub fn get_result_stage(&self) -> StageIndex {
        StageIndex::from_usize(self.stage_count)
    }

    /// The table for the failed rows of a stage.
    pub fn build_failed_rows_table(&self, index: StageIndex) -> TemporaryTable {
        let columns = [
            (stage::get_outcome_column(), DataType::Integer),
            (stage::get_source_row_column(), DataType::Json),
            (stage::get_source_group_column(), DataType::Bigint),
        ];
        let columns = columns.map(|(name, ty)| LoadedColumn::from_type(self.dialect, name, ty));
        TemporaryTable::new(self.dialect, stage::get_table_name(index), columns.into())
    }

    /// Converts the double in `column` of each loaded `source_row` from an array of its text to a number. Returns none
    /// if the dialect parses every JSON number exactly, so that the number itself can be loaded.
    pub fn build_restore_double(&self, index: StageIndex, column: &Name) -> Option<Statement> {
        let text = get_syntax(self.dialect).build_restore_json_double(&stage::get_table_name(index), column)?;
        Some(Statement::from_text(Purpose::LoadTable, text))
    }

    /// `target` is none for a quality rule.
    pub(super) fn list_statements(&self, target: Option<&TargetWriter>) -> Vec<ListedStatement> {
        let mut statements = Vec::new();
        for input in &self.inputs {
            let scan = &input.scan.statement;
            match &input.incremental {
                Some(incremental) => statements.extend(incremental.program.list_source_statements()),
                None if input.has_own_session => statements.push(ListedStatement::in_input_session(scan, input.index)),
                None => statements.push(ListedStatement::in_run_session(scan)),
            }
        }
        let failed_rows =
            (0..self.stage_count).map(|index| self.build_failed_rows_table(StageIndex::from_usize(index)));
        let tables = failed_rows.chain(target.map(TargetWriter::build_result_table));
        statements.extend(tables.map(|table| ListedStatement::in_run_session(&table.create_table)));
        statements
    }
}

fn build_input_program(
    plan: &Plan,
    contract: &Contract,
    (index, snapshot, dataset): (InputIndex, &Snapshot, &Dataset),
    query: &Select,
) -> Result<InputProgram> {
    let dialect = snapshot.datasource.dialect;
    let loses_nul = dialect.can_store_nul() && !plan.datasource.dialect.can_store_nul();
    let mut names = query.projection.iter().map(|(_, name)| name).peekable();
    let mut columns = Vec::new();
    for (column_index, field) in dataset.columns.iter().enumerate() {
        let is_selected = names.next() == Some(&stage::get_value_column(column_index));
        let column = snapshot.schema.find_column(&field.name).filter(|_| is_selected).ok_or_else(|| {
            Reason::SqlRefused.with_message(format!("the scan of input {index} does not return `{}`", field.name))
        })?;
        columns.push(ScannedColumn {
            has_misfit_column: names.next_if_eq(&&stage::get_misfit_column(column_index)).is_some(),
            rejects_nul: loses_nul && field.ty.is_text(),
            ..ScannedColumn::new(field.ty.without_length(), column.storage.clone())
        });
    }
    let other_names: Vec<Name> = names.cloned().collect();
    let incremental = contract.get_incremental().filter(|_| index == InputIndex::SOURCE);
    let has_groups = other_names == [stage::get_source_group_column(), stage::get_key_hash_column()];
    ensure!(
        other_names.is_empty() || has_groups && incremental.is_some(),
        SqlRefused,
        "the scan of input {index} returns other columns than its dataset declares"
    );
    let build_incremental_scan = |incremental| {
        let number = ScannedColumn::new(DataType::Bigint, Storage::from_type(dialect, DataType::Bigint));
        let program = IncrementalProgram::build(incremental, (snapshot, dataset), query, "s.*")?;
        Result::Ok(IncrementalScan {
            program,
            columns: columns.iter().cloned().chain([number.clone(), number]).collect(),
        })
    };
    let may_warn = snapshot.schema.view.is_some() || columns.iter().any(|column| column.ty == DataType::Json);
    let mut declared_columns = query.clone();
    declared_columns.projection.retain(|(_, name)| !other_names.contains(name));
    Ok(InputProgram {
        index,
        has_own_session: incremental.is_some() || snapshot.datasource.name != plan.datasource.name,
        incremental: incremental.filter(|_| has_groups).map(build_incremental_scan).transpose()?,
        scan: Scan {
            statement: Statement::new(Purpose::Scan(index), declared_columns.to_sql(dialect)),
            columns,
            may_warn,
        },
    })
}
