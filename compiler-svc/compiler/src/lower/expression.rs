//! Lowers typed expressions.

use std::collections::BTreeMap;

use rulebound_core::{Result, names::Name};
use rulebound_plan::{
    Param,
    logical::{AggregateFunction, ExpressionKind, Operation, TypedExpression, build_invalid_plan_error},
};

use super::{
    casts,
    fallible::FallibleTerm,
    graph::{ExpressionGraph, Term},
    logic, numbers, text, time,
};

/// The columns in scope at one point of a plan.
pub type Columns<'g> = BTreeMap<Name, FallibleTerm<'g>>;

/// Lowers a call of an aggregate function, with its operand if it has one.
pub type AggregateLowering<'a, 'g> = &'a mut dyn FnMut(AggregateFunction, Option<&TypedExpression>) -> Result<Term<'g>>;

pub fn get_column<'a, 'g>(columns: &'a Columns<'g>, name: &Name) -> Result<&'a FallibleTerm<'g>> {
    columns.get(name).ok_or_else(|| build_invalid_plan_error(format!("column `{name}` is not in scope")))
}

pub fn lower_expression<'g>(
    graph: &'g ExpressionGraph,
    expression: &TypedExpression,
    columns: &Columns<'g>,
) -> Result<FallibleTerm<'g>> {
    lower_grouped_expression(graph, expression, columns, &mut |function, _| {
        Err(build_invalid_plan_error(format!("`{function}` is outside a group")))
    })
}

pub fn lower_grouped_expression<'g>(
    graph: &'g ExpressionGraph,
    expression: &TypedExpression,
    columns: &Columns<'g>,
    lower_aggregate: AggregateLowering<'_, 'g>,
) -> Result<FallibleTerm<'g>> {
    let ty = expression.ty;
    let (operation, operands) = match &expression.kind {
        ExpressionKind::Column(name) => return get_column(columns, name).cloned(),
        ExpressionKind::Constant(value) => return Ok(graph.typed_constant(value.as_deref(), ty).into()),
        ExpressionKind::Parameter(name) => {
            return Ok(casts::cast_parameter(graph.param(Param::Named(name.clone())), ty).into());
        }
        ExpressionKind::Call(operation, operands) => (operation, operands.as_slice()),
    };
    let build_operand_error = || {
        build_invalid_plan_error(format!("`{}` does not take these {} operands", operation.get_name(), operands.len()))
    };
    if let Operation::Aggregate(function) = operation {
        return match (function, operands) {
            (AggregateFunction::CountRows, []) => lower_aggregate(*function, None).map(Into::into),
            (AggregateFunction::CountRows, _) | (_, [] | [_, _, ..]) => Err(build_operand_error()),
            (_, [operand]) => lower_aggregate(*function, Some(operand)).map(Into::into),
        };
    }
    let values = operands.iter().map(|operand| lower_grouped_expression(graph, operand, columns, lower_aggregate));
    let values: Vec<FallibleTerm> = values.collect::<Result<_>>()?;
    let terms: Vec<Term> = values.iter().map(|value| value.term).collect();
    let result = match (operation, terms.as_slice(), operands) {
        // It decides which of its operands' failures count.
        (Operation::Logic(function), ..) => {
            return logic::lower_logic_function(graph, function, &values, ty).ok_or_else(build_operand_error);
        }
        (Operation::Number(function), ..) => numbers::lower_number_function(*function, &terms, operands, ty),
        (Operation::Text(function), ..) => text::lower_text_function(function, &terms, operands),
        (Operation::Time(function), ..) => time::lower_time_function(*function, &terms, ty),
        (Operation::Cast(options), [term], [operand]) => Some(casts::lower_cast(*term, operand.ty, ty, options)),
        (Operation::Cast(_) | Operation::Aggregate(_), ..) => None,
    };
    Ok(result.ok_or_else(build_operand_error)?.with_prior_failures(values.into_iter().flat_map(|value| value.failures)))
}

#[cfg(test)]
mod tests {
    use rulebound_core::{Dialect, types::DataType};
    use rulebound_plan::{
        documents::DatasourceProfile,
        logical::{LogicFunction, NumberFunction, TextFunction},
    };

    use super::*;

    #[test]
    fn a_malformed_expression_is_an_error_and_not_null() {
        let name = "shop".parse().unwrap();
        let datasource =
            DatasourceProfile { name, uid: String::new(), dialect: Dialect::Postgres, capabilities: [].into() };
        let graph = ExpressionGraph::new(&datasource);
        let build_call = |operation, operand_count| {
            let operand = TypedExpression::new_constant(Some("1".into()), DataType::Integer);
            TypedExpression::new_call(operation, vec![operand; operand_count], DataType::Bigint)
        };
        let unknown_column =
            TypedExpression { ty: DataType::Text, kind: ExpressionKind::Column(Name::from_internal("x")) };
        for (expression, expected) in [
            (unknown_column, "column `x` is not in scope"),
            (build_call(Operation::Number(NumberFunction::Add), 1), "`add` does not take these 1 operands"),
            (build_call(Operation::Logic(LogicFunction::Between), 2), "`between` does not take these 2 operands"),
            (build_call(Operation::Text(TextFunction::Trim), 2), "`trim` does not take these 2 operands"),
            (build_call(Operation::Aggregate(AggregateFunction::Sum), 1), "`sum` is outside a group"),
        ] {
            let error = lower_expression(&graph, &expression, &Columns::new()).err().unwrap();
            assert!(error.message.ends_with(expected), "{error}");
        }
    }
}
