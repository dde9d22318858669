//! The columns at one point of a plan, each with its type and lineage.

use std::collections::BTreeMap;

use rulebound_core::{Result, limits::MAX_COLUMNS, names::Name, types::DataType};

use super::require;
use crate::{
    documents::{Dataset, Lineage},
    logical::{ExpressionKind, Origins, TypedExpression, build_invalid_plan_error},
};

#[derive(Clone, Default)]
pub struct Schema(BTreeMap<Name, (DataType, Lineage)>);

impl Schema {
    pub fn from_dataset(dataset: &Dataset) -> Self {
        let columns = dataset.columns.iter().map(|field| {
            let inputs = [(dataset.name.clone(), field.name.clone())].into();
            (field.name.clone(), (field.ty.without_length(), Lineage { inputs, is_copy: true, masked: [].into() }))
        });
        Self(columns.collect())
    }

    pub fn list_names(&self) -> impl Iterator<Item = &Name> {
        self.0.keys()
    }

    pub fn get_column(&self, name: &Name) -> Result<&(DataType, Lineage)> {
        self.0.get(name).ok_or_else(|| build_invalid_plan_error(format!("column `{name}` is not in scope")))
    }

    /// Returns the column's lineage.
    pub fn require_column(&self, name: &Name, expected: DataType) -> Result<&Lineage> {
        let (actual, lineage) = self.get_column(name)?;
        require!(*actual == expected, "column `{name}` is {actual}, and is used as {expected}");
        Ok(lineage)
    }

    pub fn set_column(&mut self, name: &Name, ty: DataType, lineage: Lineage) -> Result<()> {
        self.0.insert(name.clone(), (ty, lineage));
        require!(self.0.len() <= MAX_COLUMNS, "a node has more than {MAX_COLUMNS} columns");
        Ok(())
    }

    /// The lineage of an expression's value, before any mask at its root.
    pub fn trace_lineage(&self, expression: &TypedExpression) -> Result<Lineage> {
        let mut lineage =
            Lineage { is_copy: matches!(expression.kind, ExpressionKind::Column(_)), ..Lineage::default() };
        let mut unmasked = Origins::new();
        for name in expression.list_columns() {
            let (_, input) = self.get_column(name)?;
            lineage.is_copy &= input.is_copy;
            lineage.inputs.extend(input.inputs.iter().cloned());
            unmasked.extend(list_unmasked_inputs(input));
        }
        lineage.masked = lineage.inputs.difference(&unmasked).cloned().collect();
        Ok(lineage)
    }
}

pub fn list_unmasked_inputs(lineage: &Lineage) -> Origins {
    lineage.inputs.difference(&lineage.masked).cloned().collect()
}
