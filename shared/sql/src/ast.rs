//! The AST of a plan's queries. It can express only the allowed subset of SQL.

use rulebound_core::{
    Dialect, keywords,
    names::{Name, Relation},
    types::DataType,
};
use rulebound_plan::{Param, StageIndex};

use crate::{Function, stage, syntax::get_syntax};

/// A query. It has no general `WHERE` clause, so it cannot drop a row without counting it.
#[derive(Clone, Debug, PartialEq)]
pub struct Select {
    pub projection: Vec<(Expr, Name)>,
    /// Referenced by [`Alias::From`].
    pub from: Source,
    /// Left joins, referenced by [`Alias::Join`].
    pub joins: Vec<Join>,
    /// Reads only the rows of a stage that no step has removed.
    pub active_rows_only: bool,
    pub group_by: Vec<Expr>,
    /// Keeps the planner from merging it into its parent, which could evaluate its projection twice.
    pub is_optimization_fence: bool,
}

impl Select {
    pub fn new(projection: Vec<(Expr, Name)>, from: Source) -> Self {
        Self {
            projection,
            from,
            joins: Vec::new(),
            active_rows_only: false,
            group_by: Vec::new(),
            is_optimization_fence: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Relation(Relation),
    Stage(StageIndex),
    Query(Box<Select>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    pub source: Source,
    pub on: Expr,
}

impl Join {
    /// The only allowed join: `left_keys` equal the first columns of `source`. Of a stage, only active rows match.
    pub fn from_keys(source: Source, join_index: usize, left_keys: Vec<Expr>) -> Self {
        let build_right_column = |name| Expr::Column(Alias::Join(join_index), name);
        let row_filter = match source {
            Source::Stage(_) => {
                let operands =
                    vec![build_right_column(stage::get_outcome_column()), Expr::Constant(Constant::Number("0".into()))];
                Expr::Apply(Op::Infix(Infix::LessOrEqual), operands)
            }
            Source::Relation(_) | Source::Query(_) => Expr::Constant(Constant::Bool(true)),
        };
        let equalities = left_keys.into_iter().enumerate().map(|(index, left_key)| {
            Expr::Apply(Op::Infix(Infix::Equal), vec![build_right_column(stage::get_value_column(index)), left_key])
        });
        Self { source, on: Expr::Apply(Op::Infix(Infix::And), [row_filter].into_iter().chain(equalities).collect()) }
    }

    /// Returns none unless the join is one that [`Self::from_keys`] builds.
    pub fn get_left_keys(&self, join_index: usize) -> Option<Vec<&Expr>> {
        let Expr::Apply(_, conjuncts) = &self.on else { return None };
        let left_keys = conjuncts.iter().skip(1).map(|conjunct| match conjunct {
            Expr::Apply(_, operands) => operands.get(1),
            Expr::Column(..) | Expr::Constant(_) => None,
        });
        let left_keys: Vec<&Expr> = left_keys.collect::<Option<_>>()?;
        let expected = Self::from_keys(self.source.clone(), join_index, left_keys.iter().copied().cloned().collect());
        (expected == *self && !left_keys.is_empty()).then_some(left_keys)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Alias {
    From,
    Join(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    Column(Alias, Name),
    Constant(Constant),
    Apply(Op, Vec<Expr>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Null,
    Bool(bool),
    /// Digits, with an optional point and exponent. A value from a rule is always a parameter instead.
    Number(String),
    /// Compiler-generated text that satisfies [`is_safe_literal`].
    Literal(String),
    Param(Param),
}

/// Whether `text` may be a string literal. Without quotes in it, no server setting can change where it ends.
pub fn is_safe_literal(text: &str, dialect: Dialect) -> bool {
    text.bytes().all(|b| {
        (b' '..=b'~').contains(&b) && b != b'\'' && (b != b'\\' || get_syntax(dialect).allows_backslash_in_literal())
    })
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Takes two or more operands.
    Infix(Infix),
    Postfix(Postfix),
    Not,
    Negate,
    /// Whether the first operand equals one of the others.
    In,
    /// Alternating conditions and results, then an optional `ELSE`.
    Case,
    Cast(SqlType),
    Collate(Collate),
    /// MySQL's `CONVERT(x USING utf8mb4)`.
    ConvertToUtf8,
    Call(Function),
    CountRows,
    CountDistinct,
    /// `row_number()`, partitioned by the first `partition` operands and ordered by the others.
    RowNumber {
        partition: usize,
        order: Vec<Order>,
    },
    /// `count(*)`, partitioned by all operands.
    CountOverPartition,
}

impl Op {
    pub fn is_window(&self) -> bool {
        matches!(self, Self::RowNumber { .. } | Self::CountOverPartition)
    }

    pub fn is_aggregate(&self) -> bool {
        matches!(self, Self::CountRows | Self::CountDistinct) || matches!(self, Self::Call(f) if f.is_aggregate())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Order {
    pub descending: bool,
    /// PostgreSQL only.
    pub nulls_first: Option<bool>,
}

keywords! {
    pub enum Infix {
        And = "AND",
        Or = "OR",
        Equal = "=",
        NotEqual = "<>",
        Less = "<",
        LessOrEqual = "<=",
        Greater = ">",
        GreaterOrEqual = ">=",
        Add = "+",
        Subtract = "-",
        Multiply = "*",
        Divide = "/",
        /// PostgreSQL only.
        Concat = "||",
        /// PostgreSQL only.
        Matches = "~",
    }
}

keywords! {
    pub enum Postfix {
        IsNull = "IS NULL",
        IsNotNull = "IS NOT NULL",
        IsTrue = "IS TRUE",
        IsNotTrue = "IS NOT TRUE",
        IsNotFalse = "IS NOT FALSE",
    }
}

keywords! {
    pub enum Collate {
        C = "\"C\"",
        Default = "\"default\"",
        CUtf8 = "\"pg_c_utf8\"",
        Utf8Bin = "utf8mb4_0900_bin",
    }
}

/// The target of a `CAST`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SqlType {
    Of(DataType),
    /// PostgreSQL's unbounded `NUMERIC`.
    Numeric,
    /// A 4-byte float.
    Real,
}

impl SqlType {
    pub fn get_name(self, dialect: Dialect) -> String {
        get_syntax(dialect).get_cast_type(self)
    }
}
