//! Conversions between `double` and the columns with [`Storage::Float`](rulebound_plan::documents::Storage::Float).
//!
//! They are expression templates over one operand, so that queries, profiles and generated statements agree.

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::documents::Column;

use super::{Alias, Constant, Expr, Function, Infix, Op, SqlType, stage, syntax::get_syntax};

/// The shortest decimals of the smallest and the largest positive 4-byte float.
pub const REAL_RANGE: [&str; 2] = ["1e-45", "3.4028235e38"];
/// The exact value of the largest. MySQL raises an error on anything above it, including its shortest decimal.
const REAL_MAX: &str = "3.4028234663852886e38";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FloatFormat {
    dialect: Dialect,
    /// 4 bytes. Otherwise MySQL's `DOUBLE(m,d)` or `DOUBLE UNSIGNED`.
    pub is_single_precision: bool,
    /// MySQL's `(m,d)`, which rounds on assignment.
    pub has_scale: bool,
    pub is_unsigned: bool,
}

impl FloatFormat {
    /// Derived from `native`, because released snapshots have one storage kind for all of these formats.
    pub fn from_column(column: &Column, dialect: Dialect) -> Option<Self> {
        let native = get_syntax(dialect).get_float_type(column);
        (column.storage == rulebound_plan::documents::Storage::Float).then(|| Self {
            dialect,
            is_single_precision: !native.starts_with("double"),
            has_scale: native.contains('('),
            is_unsigned: native.contains("unsigned"),
        })
    }

    /// Converts a stored value to the double that its shortest decimal denotes.
    pub fn build_read_template(self) -> Expr {
        let (stored, printed) = (build_operand(), cast_through_text(build_operand()));
        if !self.is_single_precision {
            // DOUBLE(5,2) stores 1.14 as 1.1400000000000001, and prints 1.14.
            return if self.has_scale { printed } else { cast_to(stored, DataType::Double) };
        }
        let magnitude = build_call(Function::Abs, [cast_to(stored.clone(), DataType::Double)]);
        let shortest = build_shortest_decimal(&magnitude, self.dialect);
        let signed = build_infix(Infix::Multiply, [build_call(Function::Sign, [stored]), shortest]);
        if !get_syntax(self.dialect).prints_shortest_float() {
            return signed;
        }
        let is_large = build_infix(Infix::GreaterOrEqual, [magnitude.clone(), build_number("16777216")]);
        let is_finite = build_infix(Infix::LessOrEqual, [magnitude, build_number(REAL_RANGE[1])]);
        Expr::Apply(Op::Case, vec![build_infix(Infix::And, [is_large, is_finite]), signed, printed])
    }

    /// Converts a double that is 0 or within [`REAL_RANGE`] to the value that the column stores.
    pub fn build_write_template(self) -> Expr {
        let value = build_operand();
        if !self.is_single_precision {
            return value;
        }
        let magnitude =
            build_call(Function::Least, [build_call(Function::Abs, [value.clone()]), build_number(REAL_MAX)]);
        cast_to_real(build_infix(Infix::Multiply, [build_call(Function::Sign, [value]), magnitude]))
    }
}

/// Rounds `magnitude` to 6, 7, 8 and 9 significant digits, and selects the first result that converts back to it.
fn build_shortest_decimal(magnitude: &Expr, dialect: Dialect) -> Expr {
    // The offset avoids log10(0), and gives all subnormal floats one exponent, as they are evenly spaced.
    let logarithm =
        build_call(Function::Log10, [build_infix(Infix::Add, [magnitude.clone(), build_number("1.1e-39")])]);
    let leading_exponent = build_call(Function::Floor, [logarithm]);
    let build_candidate = |digit_count: u8, rounding: Function| {
        let exponent =
            build_infix(Infix::Subtract, [leading_exponent.clone(), build_number(&(digit_count - 1).to_string())]);
        let factor = build_call(Function::Power, [build_number("10"), Expr::Apply(Op::Negate, vec![exponent.clone()])]);
        let digits = build_call(rounding, [build_infix(Infix::Multiply, [magnitude.clone(), factor])]);
        // Parsing text rounds once. Dividing by `factor` would round twice.
        let separator = Expr::Constant(Constant::Literal("e".into()));
        let parts = [cast_to(digits, DataType::Text), separator, cast_to(exponent, DataType::Text)];
        cast_to(Expr::Apply(get_syntax(dialect).get_concat_op(), parts.into()), DataType::Double)
    };
    // Above a power of two floats are twice as far apart as below it, so the farther decimal may be the only match.
    let attempts = [(6, Function::Round), (7, Function::Round), (8, Function::Round), (8, Function::Ceiling)];
    let branches = attempts.into_iter().flat_map(|(digit_count, rounding)| {
        let candidate = build_candidate(digit_count, rounding);
        let converted = cast_to_real(build_call(Function::Least, [candidate.clone(), build_number(REAL_MAX)]));
        [build_infix(Infix::Equal, [converted, magnitude.clone()]), candidate]
    });
    Expr::Apply(Op::Case, branches.chain([build_candidate(9, Function::Round)]).collect())
}

fn build_operand() -> Expr {
    Expr::Column(Alias::From, stage::get_value_column(0))
}

fn build_number(digits: &str) -> Expr {
    Expr::Constant(Constant::Number(digits.into()))
}

fn build_call<const N: usize>(function: Function, operands: [Expr; N]) -> Expr {
    Expr::Apply(Op::Call(function), operands.into())
}

fn build_infix<const N: usize>(infix: Infix, operands: [Expr; N]) -> Expr {
    Expr::Apply(Op::Infix(infix), operands.into())
}

fn cast_to(value: Expr, ty: DataType) -> Expr {
    Expr::Apply(Op::Cast(SqlType::Of(ty)), vec![value])
}

fn cast_to_real(value: Expr) -> Expr {
    Expr::Apply(Op::Cast(SqlType::Real), vec![value])
}

fn cast_through_text(value: Expr) -> Expr {
    cast_to(cast_to(value, DataType::Text), DataType::Double)
}
