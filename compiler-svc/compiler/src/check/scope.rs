//! The columns in scope at a step, with their types and origins.

use rulebound_core::{
    limits::MAX_COLUMNS,
    names::{Label, Name},
    types::DataType,
};
use rulebound_plan::{
    documents::Parameter,
    logical::{ExpressionKind, Origins, TypedExpression},
};

use crate::{
    diagnostics::{Problem, bail_problem},
    parse::{Spanned, syntax},
};

#[derive(Clone)]
pub struct ScopeColumn {
    pub name: Name,
    /// None after a reported problem, which suppresses follow-on problems.
    pub ty: Option<DataType>,
    pub origins: Origins,
}

#[derive(Clone)]
pub struct ColumnScope<'a> {
    pub columns: Vec<ScopeColumn>,
    pub parameters: &'a [Parameter],
    /// An earlier step failed to parse, so its output columns are unknown.
    pub is_incomplete: bool,
}

impl<'a> ColumnScope<'a> {
    pub fn from_dataset(name: &Label, dataset: Option<&syntax::Dataset>, parameters: &'a [Parameter]) -> Self {
        let columns = dataset.iter().flat_map(|dataset| &dataset.columns.0).map(|(column, declared)| ScopeColumn {
            name: column.value.clone(),
            ty: declared.0.map(|declared| declared.ty.without_length()),
            origins: Origins::from([(name.clone(), column.value.clone())]),
        });
        Self { columns: columns.collect(), parameters, is_incomplete: dataset.is_none() }
    }

    pub fn find_column(&self, name: &str) -> Option<&ScopeColumn> {
        self.columns.iter().find(|column| &*column.name == name)
    }

    pub fn resolve_name(&self, name: &str) -> Result<TypedExpression, Problem> {
        match self.find_column(name) {
            Some(ScopeColumn { name, ty: Some(ty), .. }) => {
                Ok(TypedExpression { ty: *ty, kind: ExpressionKind::Column(name.clone()) })
            }
            Some(_) => Err(Problem::already_reported()),
            None => {
                let problem = Problem::unknown_name("column", name, self.columns.iter().map(|column| &*column.name));
                Err(if self.is_incomplete && !problem.help.ends_with('?') {
                    Problem::already_reported()
                } else {
                    problem
                })
            }
        }
    }

    pub fn resolve_column(&self, name: &Spanned<Name>) -> Result<TypedExpression, Problem> {
        self.resolve_name(name).map_err(|problem| problem.with_span(name.span))
    }

    /// A column that can be compared and sorted.
    pub fn resolve_ordered_column(&self, name: &Spanned<Name>) -> Result<TypedExpression, Problem> {
        let column = self.resolve_column(name)?;
        let (ty, column_name) = (column.ty, &name.value);
        if !ty.is_ordered() {
            bail_problem!(name.span => "`{column_name}` is {ty}, which cannot be compared", "use another column");
        }
        Ok(column)
    }

    pub fn list_origins(&self, value: &TypedExpression) -> Origins {
        value
            .list_columns()
            .into_iter()
            .filter_map(|name| self.find_column(name))
            .flat_map(|column| column.origins.clone())
            .collect()
    }

    pub fn set_column(&mut self, name: &Spanned<Name>, ty: Option<DataType>, origins: Origins) -> Result<(), Problem> {
        let column = ScopeColumn { name: name.value.clone(), ty, origins };
        let is_full = self.columns.len() >= MAX_COLUMNS;
        match self.columns.iter_mut().find(|existing| existing.name == column.name) {
            Some(existing) => *existing = column,
            None if is_full => {
                bail_problem!(name.span => "the rule is past the limit of {MAX_COLUMNS} columns", "split it")
            }
            None => self.columns.push(column),
        }
        Ok(())
    }
}
