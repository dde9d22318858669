//! Bulk reads and loads, with which the runner compares a result with the target itself.

use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::documents::Storage;

use super::{
    Purpose, Statement, TargetWriter,
    arrow::{Scan, ScannedColumn},
    columns::{TargetColumn, join_columns},
    tables::REMOVED_TABLE,
};
use crate::{
    stage,
    syntax::{LoadedTable, get_syntax, join_sql},
};

/// Appends batches of rows to a table.
pub struct BulkLoad {
    /// The start of the command, which the connector completes with the rows.
    pub statement: Statement,
    pub columns: Vec<LoadedColumn>,
}

#[derive(Clone)]
pub struct LoadedColumn {
    pub name: Name,
    /// Of the values.
    pub ty: DataType,
    pub storage: Storage,
    /// Whether the column is a 4-byte float.
    pub is_single_precision: bool,
}

impl LoadedColumn {
    /// A column of a temporary table.
    pub(super) fn from_type(dialect: Dialect, name: Name, ty: DataType) -> Self {
        Self { name, ty, storage: Storage::from_type(dialect, ty), is_single_precision: false }
    }
}

impl BulkLoad {
    fn new(dialect: Dialect, purpose: Purpose, table: &str, columns: Vec<LoadedColumn>) -> Self {
        let names = join_sql(columns.iter().map(|column| dialect.quote_identifier(&column.name)), ", ");
        Self { statement: Statement::from_text(purpose, get_syntax(dialect).build_bulk_load(table, &names)), columns }
    }
}

pub struct TemporaryTable {
    pub create_table: Statement,
    pub load: BulkLoad,
}

impl TemporaryTable {
    pub(super) fn new(dialect: Dialect, table: String, columns: Vec<LoadedColumn>) -> Self {
        let definitions: Vec<_> =
            columns.iter().map(|column| (dialect.quote_identifier(&column.name), column.ty)).collect();
        let text = get_syntax(dialect).build_create_empty_table(&table, &definitions, LoadedTable::Plain);
        Self {
            create_table: Statement::from_text(Purpose::CreateTable, text),
            load: BulkLoad::new(dialect, Purpose::LoadTable, &table, columns),
        }
    }
}

/// Deletes the target rows that the runner has found missing from the result.
pub struct ListedDelete {
    /// Takes each row's key, then its [scope columns](TargetWriter::list_scope_columns).
    pub table: TemporaryTable,
    /// Leaves a row that has moved to another partition since it was read.
    pub delete: Statement,
}

impl TargetColumn {
    fn to_staged_column(&self) -> LoadedColumn {
        let (_, ty) = self.get_temporary_definition();
        LoadedColumn::from_type(self.dialect, self.get_stage_name(), get_syntax(self.dialect).get_result_type(ty))
    }

    fn to_scanned_column(&self) -> ScannedColumn {
        // A uuid in a text column must be rewritten if only its case differs.
        let is_text = matches!(self.physical.storage, Storage::Text { .. });
        ScannedColumn::new(if is_text { DataType::Text } else { self.ty }, self.physical.storage.clone())
    }
}

impl TargetWriter {
    /// Takes the target's columns, then an outcome of 0.
    pub fn build_result_table(&self) -> TemporaryTable {
        let outcome = LoadedColumn::from_type(self.dialect, stage::get_outcome_column(), DataType::Integer);
        let columns = self.columns.iter().map(TargetColumn::to_staged_column).chain([outcome]);
        TemporaryTable::new(self.dialect, self.result_table.clone(), columns.collect())
    }

    /// Reads up to `limit` rows, with the columns of the dataset at `column_indexes`.
    pub fn build_scan(&self, column_indexes: &[usize], limit: u64) -> Scan {
        let columns = || column_indexes.iter().filter_map(|index| self.columns.get(*index));
        let values = join_columns(columns(), ", ", |column| {
            get_syntax(self.dialect)
                .build_scanned_value(&format!("t.{}", column.quote_name()), &column.physical.storage)
        });
        let text = format!("SELECT {values} FROM {} AS t LIMIT {limit}", self.target_table);
        Scan {
            statement: Statement::from_text(Purpose::ScanTarget, text),
            columns: columns().map(TargetColumn::to_scanned_column).collect(),
            may_warn: false,
        }
    }

    /// Inserts rows whose keys are not in the target.
    pub fn build_bulk_insert(&self) -> BulkLoad {
        let columns = self.columns.iter().map(|column| LoadedColumn {
            name: column.physical.name.clone(),
            ty: column.ty,
            storage: column.physical.storage.clone(),
            is_single_precision: column.get_float_format().is_some_and(|format| format.is_single_precision),
        });
        BulkLoad::new(self.dialect, Purpose::Insert, &self.target_table, columns.collect())
    }

    /// The indexes of the dataset's key columns, in the key's order.
    pub fn list_key_columns(&self) -> Vec<usize> {
        self.key.iter().map(|column| column.index).collect()
    }

    /// The indexes of the columns outside the key that decide whether a row may be deleted.
    pub fn list_scope_columns(&self) -> Vec<usize> {
        let indexes = self.scope.list_columns().iter().map(|column| column.index);
        indexes.filter(|index| self.key.iter().all(|key| key.index != *index)).collect()
    }

    pub fn build_listed_delete(&self) -> ListedDelete {
        let indexes = [self.list_key_columns(), self.list_scope_columns()].concat();
        let columns = || indexes.iter().filter_map(|index| self.columns.get(*index));
        let condition = join_columns(columns(), " AND ", |column| column.build_indexed_equality("s"));
        let delete = get_syntax(self.dialect).build_joined_delete(&self.target_table, REMOVED_TABLE, &condition);
        // A stored key is listed as it was scanned, and need not be of its declared type.
        let staged_columns =
            columns().map(|column| TargetColumn { ty: column.to_scanned_column().ty, ..column.clone() });
        let staged_columns = staged_columns.map(|column| column.to_staged_column()).collect();
        ListedDelete {
            table: TemporaryTable::new(self.dialect, REMOVED_TABLE.into(), staged_columns),
            delete: Statement::from_text(Purpose::Delete, delete),
        }
    }
}
