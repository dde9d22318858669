//! Column types for a stage of partial results. MySQL would infer `VARCHAR` for text, and exceed its row size limit.

use std::collections::BTreeSet;

use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::{
    Param,
    documents::{Stage, StageColumn, Storage},
};
use rulebound_sql::{Alias, Constant, Expr, Function::*, Op, Select, Source, SqlType, mysql_row};

use crate::bind::BoundRule;

/// `stages` are those before this one. A column has no type unless it is proven to be text.
pub fn infer_partial_stage_columns(query: &Select, bound: &BoundRule, stages: &[Stage]) -> Vec<StageColumn> {
    let text_columns = match bound.datasource.dialect {
        Dialect::Mysql => find_text_outputs(query, bound, stages),
        Dialect::Postgres => BTreeSet::new(),
    };
    let names = query.projection.iter().map(|(_, name)| name);
    names
        .map(|name| StageColumn { name: name.clone(), ty: text_columns.contains(name).then_some(DataType::Text) })
        .collect()
}

fn find_text_outputs(query: &Select, bound: &BoundRule, stages: &[Stage]) -> BTreeSet<Name> {
    let text_inputs = match &query.from {
        Source::Query(inner) => find_text_outputs(inner, bound, stages),
        Source::Stage(index) => {
            let columns = stages.get(index.as_usize()).into_iter().flat_map(|stage| &stage.columns);
            columns.filter(|column| column.ty == Some(DataType::Text)).map(|column| column.name.clone()).collect()
        }
        Source::Relation(relation) => {
            let tables = bound.tables.list_inputs();
            let tables = tables.filter(|table| table.relation == *relation && table.datasource == bound.datasource);
            let columns = tables.flat_map(|table| &table.columns).map(|(_, column)| column).filter(|column| {
                let is_short = matches!(
                    column.storage,
                    Storage::Text { max_chars: Some(..=mysql_row::MAX_COMPACT_VARCHAR_LENGTH), .. }
                );
                // Other character sets are validated later, in their original encoding.
                let is_lossless = |charset: &str| super::mysql::LOSSLESS_CHARSETS.contains(&charset);
                !is_short && column.collation.as_ref().is_some_and(|collation| is_lossless(&collation.charset))
            });
            columns.map(|column| column.name.clone()).collect()
        }
    };
    query.projection.iter().filter(|(expr, _)| is_text(expr, &text_inputs)).map(|(_, name)| name.clone()).collect()
}

fn is_text(expr: &Expr, text_inputs: &BTreeSet<Name>) -> bool {
    let is_text = |operand: &Expr| is_text(operand, text_inputs);
    match expr {
        Expr::Column(alias, name) => *alias == Alias::From && text_inputs.contains(name),
        Expr::Constant(constant) => matches!(constant, Constant::Literal(_) | Constant::Param(Param::Value(_))),
        Expr::Apply(op, operands) => match op {
            Op::ConvertToUtf8 | Op::Cast(SqlType::Of(DataType::Text)) => true,
            Op::Case => operands.chunks(2).filter_map(<[Expr]>::last).all(is_text),
            Op::Call(Coalesce | Concat) => operands.iter().all(is_text),
            Op::Collate(_)
            | Op::Call(
                NullIf | Left | Right | Substr | Lpad | Rpad | Repeat | Reverse | Replace | Lower | Upper | Trim
                | SubstringIndex | RegexpReplace,
            ) => operands.first().is_some_and(is_text),
            _ => false,
        },
    }
}
