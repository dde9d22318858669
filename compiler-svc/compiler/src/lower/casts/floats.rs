//! Reading and writing `real` and `FLOAT` columns, whose values are doubles between steps.

use rulebound_sql::{
    Expr,
    Function::Abs,
    floats::{FloatFormat, REAL_RANGE},
};

use crate::lower::graph::{GraphNode, Term};

pub fn read_float(stored: Term, format: FloatFormat) -> Term {
    // Marked as cold, so that its common subexpressions do not each add a nested query.
    instantiate_template(&format.build_read_template(), stored).mark_cold()
}

/// The conditions under which `value` would not be read back unchanged from a 4-byte column of this `format`.
pub fn list_single_precision_violations(value: Term, format: FloatFormat) -> [Term; 2] {
    let [min, max] = REAL_RANGE.map(|bound| value.graph.number(bound));
    let is_in_range = value.call(Abs, ()).between(min, max).or(value.eq(0));
    let stored = instantiate_template(&format.build_write_template(), value.null_unless(is_in_range));
    [is_in_range.logical_not(), read_float(stored, format).not_eq(value)]
}

fn instantiate_template<'g>(template: &Expr, operand: Term<'g>) -> Term<'g> {
    match template {
        Expr::Column(..) => operand,
        Expr::Constant(constant) => operand.graph.intern(GraphNode::Constant(constant.clone())),
        Expr::Apply(op, operands) => {
            operand.graph.apply(op.clone(), operands.iter().map(|inner| instantiate_template(inner, operand)))
        }
    }
}
