//! Compiles a typed expression to a tree of kernels, and evaluates it on a batch of rows.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, new_empty_array};
use rulebound_core::{
    Result, ensure,
    names::{Label, Name},
    types::DataType,
};
use rulebound_plan::logical::{ExpressionKind, LogicFunction, Operation, TypedExpression, build_invalid_plan_error};

use crate::{
    FallibleArray, MaskingKey, Representation, build_array, casts,
    conditionals::Conditional,
    failures::FailureBuilder,
    logic::{self, CompiledLogic},
    numbers,
    operands::{Kernel, Operands, broadcast_array},
    text, time,
};

/// Deliberately not `Debug`: it holds the masking key.
#[derive(Clone, Default)]
pub struct Arguments {
    /// In canonical form. A missing parameter is NULL.
    pub parameters: BTreeMap<Label, String>,
    pub masking_key: Option<MaskingKey>,
}

pub struct Expression {
    representation: Representation,
    node: Node,
}

enum Node {
    Column(Name),
    Scalar(ArrayRef),
    Call(Kernel, Vec<Expression>),
    Conditional(Conditional, Vec<Expression>),
}

type ColumnSource<'a> = &'a dyn Fn(&Name) -> Result<FallibleArray>;

impl Expression {
    pub fn compile(expression: &TypedExpression, arguments: &Arguments) -> Result<Self> {
        let ty = expression.ty;
        let node = match &expression.kind {
            ExpressionKind::Column(name) => Node::Column(name.clone()),
            ExpressionKind::Constant(value) => Node::Scalar(build_array(ty, &[value.as_deref()])?),
            ExpressionKind::Parameter(name) => {
                Node::Scalar(build_array(ty, &[arguments.parameters.get(name).map(String::as_str)])?)
            }
            ExpressionKind::Call(operation, operands) => compile_call(operation, operands, ty, arguments)?,
        };
        Ok(Self { representation: Representation::from_type(ty), node })
    }

    /// The failures of a column count only in the rows whose result depends on it.
    pub fn evaluate(
        &self,
        row_count: usize,
        get_column: &dyn Fn(&Name) -> Result<FallibleArray>,
    ) -> Result<FallibleArray> {
        if row_count == 0 && !matches!(self.node, Node::Column(_)) {
            return Ok(new_empty_array(&self.representation.get_arrow_type()).into());
        }
        let result = self.evaluate_node(row_count, get_column)?;
        if result.values.len() == row_count {
            return Ok(result);
        }
        let mut failures = FailureBuilder::new(row_count);
        failures.add_failures_if(&result.failures, |_| true);
        Ok(FallibleArray { values: broadcast_array(result.values, row_count)?, failures: failures.finish() })
    }

    /// The result may be a scalar.
    fn evaluate_node(&self, row_count: usize, get_column: ColumnSource) -> Result<FallibleArray> {
        match &self.node {
            Node::Column(name) => self.check_column(name, get_column(name)?, row_count),
            Node::Scalar(value) => Ok(value.clone().into()),
            Node::Call(kernel, operands) => {
                let operands = operands.iter().map(|operand| operand.evaluate_node(row_count, get_column));
                apply_kernel(kernel, &operands.collect::<Result<Vec<_>>>()?, row_count)
            }
            Node::Conditional(conditional, operands) => {
                conditional.evaluate(operands, row_count, &|operand| operand.evaluate_node(row_count, get_column))
            }
        }
    }

    fn check_column(&self, name: &Name, column: FallibleArray, row_count: usize) -> Result<FallibleArray> {
        let (length, actual, expected) =
            (column.values.len(), column.values.data_type(), self.representation.get_arrow_type());
        ensure!(
            length == row_count && *actual == expected && column.failures.iter().all(|causes| causes.len() == length),
            Internal,
            "column `{name}` has {length} values of type {actual}; expected {row_count} of type {expected}, and as \
             many entries in its failures"
        );
        Ok(column)
    }
}

fn compile_call(
    operation: &Operation,
    operands: &[TypedExpression],
    ty: DataType,
    arguments: &Arguments,
) -> Result<Node> {
    let compile_operand = |operand| Expression::compile(operand, arguments);
    let compile_operands = || operands.iter().map(compile_operand).collect::<Result<Vec<_>>>();
    let kernel = match (operation, operands) {
        (Operation::Logic(function), _) => match logic::compile_logic_function(function, operands, ty)? {
            CompiledLogic::Conditional(conditional) => return Ok(Node::Conditional(conditional, compile_operands()?)),
            // The kernel of `in` has the constants of its list in a hash table.
            CompiledLogic::Kernel(kernel) if *function == LogicFunction::In => {
                let list = operands.iter().skip(1).filter(|item| !matches!(item.kind, ExpressionKind::Constant(_)));
                let remaining = operands.first().into_iter().chain(list).map(compile_operand);
                return Ok(Node::Call(kernel, remaining.collect::<Result<_>>()?));
            }
            CompiledLogic::Kernel(kernel) => kernel,
        },
        (Operation::Number(function), _) => numbers::compile_number_function(*function, operands, ty)?,
        (Operation::Text(function), _) => text::compile_text_function(function, arguments)?,
        (Operation::Time(function), _) => time::compile_time_function(*function, operands)?,
        (Operation::Cast(options), [operand]) => casts::compile_cast(operand.ty, ty, options)?,
        (Operation::Cast(_), _) => return Err(build_invalid_plan_error("`cast` takes one operand")),
        (Operation::Aggregate(function), _) => {
            return Err(build_invalid_plan_error(format!("`{function}` is outside a group")));
        }
    };
    Ok(Node::Call(kernel, compile_operands()?))
}

/// A row's cause is that of its first failed operand, or else the kernel's own.
fn apply_kernel(kernel: &Kernel, operands: &[FallibleArray], row_count: usize) -> Result<FallibleArray> {
    let row_count = if operands.iter().all(|operand| operand.values.len() == 1) { 1 } else { row_count };
    let arrays = operands.iter().map(|operand| operand.values.clone()).collect();
    let result = kernel(&Operands { arrays, row_count })?;
    let mut failures = FailureBuilder::new(row_count);
    for array in operands.iter().chain([&result]) {
        failures.add_failures_if(&array.failures, |_| true);
    }
    failures.finish_array(result.values)
}
