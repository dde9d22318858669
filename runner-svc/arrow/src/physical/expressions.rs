//! Expressions over slots, and the ones that planning adds.

use std::collections::BTreeMap;

use rulebound_core::{
    Result,
    names::{Label, Name},
    types::DataType,
};
use rulebound_kernels::{Arguments, Expression};
use rulebound_plan::logical::{
    AggregateFunction, Comparison, ExpressionKind, LogicFunction, Operation, TypedExpression, build_invalid_plan_error,
};

use super::Slot;
use crate::operators::aggregate::Reduction;

pub struct BoundExpression {
    pub expression: Expression,
    pub slots: BTreeMap<Name, Slot>,
}

impl BoundExpression {
    /// The columns of `resolved` are [slot references](Slot::to_expression).
    pub fn compile(resolved: &TypedExpression, arguments: &Arguments) -> Result<Self> {
        let slots = resolved.list_columns().into_iter().map(|name| Ok((name.clone(), Slot::from_name(name)?)));
        Ok(Self { expression: Expression::compile(resolved, arguments)?, slots: slots.collect::<Result<_>>()? })
    }
}

impl Slot {
    pub fn to_expression(self, ty: DataType) -> TypedExpression {
        build_column(Name::from_internal(self.0.to_string()), ty)
    }

    pub fn from_name(name: &Name) -> Result<Self> {
        name.parse().map(Self).map_err(|_| build_invalid_plan_error(format!("column `{name}` is not in scope")))
    }
}

pub fn build_column(name: Name, ty: DataType) -> TypedExpression {
    TypedExpression { ty: ty.without_length(), kind: ExpressionKind::Column(name) }
}

/// Replaces each column, and each aggregate in order, by what `replace_leaf` returns for it.
pub fn replace_leaves(
    expression: &TypedExpression,
    replace_leaf: &mut dyn FnMut(&TypedExpression) -> Result<TypedExpression>,
) -> Result<TypedExpression> {
    match &expression.kind {
        ExpressionKind::Column(_) | ExpressionKind::Call(Operation::Aggregate(_), _) => replace_leaf(expression),
        ExpressionKind::Constant(_) | ExpressionKind::Parameter(_) => Ok(expression.clone()),
        ExpressionKind::Call(operation, operands) => {
            let operands =
                operands.iter().map(|operand| replace_leaves(operand, replace_leaf)).collect::<Result<_>>()?;
            Ok(TypedExpression::new_call(operation.clone(), operands, expression.ty))
        }
    }
}

pub fn build_condition(
    function: LogicFunction,
    operands: impl IntoIterator<Item = TypedExpression>,
) -> TypedExpression {
    TypedExpression::new_call(Operation::Logic(function), operands.into_iter().collect(), DataType::Boolean)
}

pub fn build_true() -> TypedExpression {
    TypedExpression::new_constant(Some("true".into()), DataType::Boolean)
}

/// NULL unless `condition` is true.
pub fn build_value_if(condition: TypedExpression, value: TypedExpression) -> TypedExpression {
    let ty = value.ty;
    let operands = vec![condition, value, TypedExpression::new_constant(None, ty)];
    TypedExpression::new_call(Operation::Logic(LogicFunction::Case), operands, ty)
}

/// False for a NULL `value`.
pub fn build_is_outside_window(value: TypedExpression, [from, to]: [&Label; 2]) -> TypedExpression {
    let comparisons = [(Comparison::Less, from), (Comparison::GreaterOrEqual, to)].map(|(comparison, bound)| {
        let bound = TypedExpression { ty: value.ty, kind: ExpressionKind::Parameter(bound.clone()) };
        build_condition(LogicFunction::Compare(comparison), [value.clone(), bound])
    });
    build_condition(LogicFunction::IsTrue, [build_condition(LogicFunction::Or, comparisons)])
}

/// How an aggregate is computed.
pub enum AggregateMethod {
    /// Over the values of this expression.
    Reduce(Reduction, TypedExpression),
    CountDistinct(TypedExpression),
}

impl AggregateMethod {
    pub fn from_call(call: &TypedExpression) -> Result<Self> {
        let ExpressionKind::Call(Operation::Aggregate(function), operands) = &call.kind else {
            return Err(build_invalid_plan_error("a measure reads a column outside an aggregate"));
        };
        let operand = operands.first().cloned().unwrap_or_else(build_true);
        Ok(match function {
            AggregateFunction::CountRows | AggregateFunction::Count => Self::Reduce(Reduction::Count, operand),
            AggregateFunction::CountIf => Self::Reduce(Reduction::Count, build_value_if(operand, build_true())),
            AggregateFunction::CountDistinct => Self::CountDistinct(operand),
            AggregateFunction::Min => Self::Reduce(Reduction::Min, operand),
            AggregateFunction::Max => Self::Reduce(Reduction::Max, operand),
            AggregateFunction::Sum => Self::Reduce(
                Reduction::Sum,
                TypedExpression::new_call(Operation::Cast(Box::default()), vec![operand], call.ty),
            ),
        })
    }
}
