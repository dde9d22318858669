//! Expressions that compare a target column (`t`) with its stage column, and write it.

use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::documents::{Column, Storage};

use super::build_cast;
use crate::{
    floats::FloatFormat,
    mysql_row::MAX_COMPACT_VARCHAR_LENGTH,
    stage,
    syntax::{ColumnDefinition, get_syntax, join_sql},
};

#[derive(Clone)]
pub(super) struct TargetColumn {
    pub dialect: Dialect,
    /// Its index in the target dataset.
    pub index: usize,
    /// The declared type.
    pub ty: DataType,
    pub physical: Column,
}

pub(super) fn join_columns<'a>(
    columns: impl IntoIterator<Item = &'a TargetColumn>,
    separator: &str,
    build_sql: impl Fn(&TargetColumn) -> String,
) -> String {
    join_sql(columns.into_iter().map(build_sql), separator)
}

impl TargetColumn {
    pub fn quote_name(&self) -> String {
        self.dialect.quote_identifier(&self.physical.name)
    }

    pub fn get_float_format(&self) -> Option<FloatFormat> {
        FloatFormat::from_column(&self.physical, self.dialect)
    }

    pub fn get_stage_name(&self) -> Name {
        stage::get_value_column(self.index)
    }

    /// Its definition in a temporary table of rows that fit the target. Many short columns only fit as `VARCHAR`.
    pub fn get_temporary_definition(&self) -> ColumnDefinition {
        let ty = match self.physical.storage {
            Storage::Text { max_chars: Some(length @ 1..=MAX_COMPACT_VARCHAR_LENGTH), .. } if self.ty.is_text() => {
                DataType::Varchar(length)
            }
            _ => self.ty,
        };
        (self.get_stage_name().to_string(), ty)
    }

    pub fn build_staged_value(&self, alias: &str) -> String {
        format!("{alias}.{}", self.get_stage_name())
    }

    /// The staged value, converted to a type that the column accepts.
    pub fn build_written_value(&self, alias: &str) -> String {
        let value = self.build_staged_value(alias);
        match self.get_float_format() {
            Some(format) => format.build_write_template().render_template(self.dialect, &value),
            None => get_syntax(self.dialect).cast_to_storage(&value, &self.physical.storage),
        }
    }

    /// The stored value in the type of its index. A domain over an enum has no `=` of its own.
    pub fn build_indexed_value(&self) -> String {
        match &self.physical.storage {
            Storage::Enum { named: Some(named), .. } => {
                format!("CAST(t.{} AS {})", self.quote_name(), self.dialect.quote_relation(named))
            }
            _ => format!("t.{}", self.quote_name()),
        }
    }

    /// The stored value, which compares by code point under any collation.
    pub fn build_stored_value(&self) -> String {
        let value = format!("t.{}", self.quote_name());
        match self.get_float_format() {
            Some(format) => format.build_read_template().render_template(self.dialect, &value),
            None => get_syntax(self.dialect).build_exact_operand(&value, self.ty, &self.physical),
        }
    }

    /// The value of `s` as [`Self::build_stored_value`] would read it back.
    pub fn build_expected_value(&self) -> String {
        if self.ty == DataType::Json {
            build_cast(self.dialect, &self.build_written_value("s"), DataType::Text)
        } else {
            self.build_staged_value("s")
        }
    }

    pub fn build_is_changed(&self) -> String {
        get_syntax(self.dialect).build_is_distinct(&self.build_stored_value(), &self.build_expected_value())
    }

    /// Exact equality with the staged value, in a form that can use the target's index.
    pub fn build_indexed_equality(&self, alias: &str) -> String {
        let (staged, collation) = (self.build_staged_value(alias), self.physical.collation.as_ref());
        let operand = collation.and_then(|collation| get_syntax(self.dialect).build_index_operand(&staged, collation));
        let equality =
            format!("{} = {}", self.build_indexed_value(), operand.unwrap_or_else(|| self.build_written_value(alias)));
        if collation.is_some_and(|collation| !collation.exact) {
            format!("{equality} AND {} = {staged}", self.build_stored_value())
        } else {
            equality
        }
    }

    pub fn stores_instants(&self) -> bool {
        matches!(self.physical.storage, Storage::Timestamptz { .. })
    }

    /// The normalized stored value, which is the same in any session zone.
    pub fn build_stored_digest_input(&self) -> String {
        self.normalize_utc_value(&self.build_stored_value(), &self.physical.storage)
    }

    /// Equal to [`Self::build_stored_digest_input`] once the staged value is stored.
    pub fn build_staged_digest_input(&self) -> String {
        self.normalize_utc_value(&self.build_expected_value(), &Storage::from_type(self.dialect, self.ty))
    }

    fn normalize_utc_value(&self, value: &str, storage: &Storage) -> String {
        let syntax = get_syntax(self.dialect);
        if self.stores_instants() {
            syntax.normalize_value(&syntax.convert_stored_to_utc(value, storage), DataType::Timestamp)
        } else {
            self.normalize_value(value)
        }
    }

    /// Converts a staged or stored value to one representation. The column's type may be wider than the declared one.
    pub fn normalize_value(&self, value: &str) -> String {
        let stored_type = self.physical.storage.get_natural_type().filter(|_| self.ty.is_exact_number());
        get_syntax(self.dialect).normalize_value(value, stored_type.unwrap_or(self.ty))
    }
}
