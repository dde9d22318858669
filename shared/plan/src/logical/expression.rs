//! Typed expressions. Evaluating one gives a value or a failure [cause](crate::documents::Cause).

use std::borrow::Cow;

use rulebound_core::{
    keywords,
    names::{Label, Name},
    types::DataType,
};
use serde::{Deserialize, Serialize, Serializer};

use super::{DateFormat, Pattern, Replacement, postfix::TreeBuilder};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<StoredNode<'static>>")]
pub struct TypedExpression {
    pub ty: DataType,
    pub kind: ExpressionKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ExpressionKind {
    Column(Name),
    /// In canonical form.
    Constant(Option<String>),
    Parameter(Label),
    Call(Operation, Vec<TypedExpression>),
}

impl TypedExpression {
    pub fn new_call(operation: Operation, operands: Vec<Self>, ty: DataType) -> Self {
        Self { ty, kind: ExpressionKind::Call(operation, operands) }
    }

    pub fn new_constant(value: Option<String>, ty: DataType) -> Self {
        Self { ty, kind: ExpressionKind::Constant(value) }
    }

    /// Every column reference, including repeats.
    pub fn list_columns(&self) -> Vec<&Name> {
        self.list_typed_columns().into_iter().map(|(name, _)| name).collect()
    }

    /// The one column that it reads, under which a failed assertion is reported.
    pub fn get_only_column(&self) -> Option<&Name> {
        let columns = self.list_columns();
        columns.first().copied().filter(|first| columns.iter().all(|column| column == first))
    }

    pub fn list_typed_columns(&self) -> Vec<(&Name, DataType)> {
        match &self.kind {
            ExpressionKind::Column(name) => vec![(name, self.ty)],
            ExpressionKind::Call(_, operands) => operands.iter().flat_map(Self::list_typed_columns).collect(),
            ExpressionKind::Constant(_) | ExpressionKind::Parameter(_) => Vec::new(),
        }
    }

    pub fn uses_parameter(&self) -> bool {
        match &self.kind {
            ExpressionKind::Parameter(_) => true,
            ExpressionKind::Call(_, operands) => operands.iter().any(Self::uses_parameter),
            ExpressionKind::Column(_) | ExpressionKind::Constant(_) => false,
        }
    }

    /// Whether its outermost operation is a mask.
    pub fn is_mask(&self) -> bool {
        use TextFunction::{KeyedHash, PartialMask, Redact};
        matches!(self.kind, ExpressionKind::Call(Operation::Text(Redact | PartialMask { .. } | KeyedHash), _))
    }

    /// The digits before and after the point of an exact number, and none otherwise. A constant has only those
    /// integer digits that it shows.
    pub fn get_significant_digits(&self) -> (u32, u32) {
        let (integer_digits, scale) = self.ty.get_digits().unwrap_or_default();
        let ExpressionKind::Constant(Some(text)) = &self.kind else { return (integer_digits, scale) };
        let digit_count = text.trim_start_matches(['-', '0']).chars().take_while(char::is_ascii_digit).count();
        (u32::try_from(digit_count).unwrap_or(integer_digits), scale)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Operation {
    #[serde(rename = "logic")]
    Logic(LogicFunction),
    #[serde(rename = "number")]
    Number(NumberFunction),
    #[serde(rename = "text")]
    Text(TextFunction),
    #[serde(rename = "time")]
    Time(TimeFunction),
    #[serde(rename = "cast")]
    Cast(Box<CastOptions>),
    #[serde(rename = "aggregate")]
    Aggregate(AggregateFunction),
}

/// An operand that the result does not depend on cannot fail the row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum LogicFunction {
    #[serde(rename = "and")]
    And,
    #[serde(rename = "or")]
    Or,
    #[serde(rename = "not")]
    Not,
    #[serde(rename = "is_null")]
    IsNull,
    #[serde(rename = "is_true")]
    IsTrue,
    #[serde(rename = "compare")]
    Compare(Comparison),
    #[serde(rename = "is_distinct_from")]
    IsDistinctFrom,
    #[serde(rename = "in")]
    In,
    #[serde(rename = "between")]
    Between,
    /// Pairs of a condition and a result, then the `else` result.
    #[serde(rename = "case")]
    Case,
    /// An operand, pairs of a value and a result, then the `else` result.
    #[serde(rename = "simple_case")]
    SimpleCase,
    #[serde(rename = "coalesce")]
    Coalesce,
    #[serde(rename = "nullif")]
    NullIf,
    #[serde(rename = "least")]
    Least,
    #[serde(rename = "greatest")]
    Greatest,
    /// Values are canonical. NULL maps to NULL.
    #[serde(rename = "map")]
    Map { entries: Vec<(String, Option<String>)>, default: MapDefault },
}

/// The result for a value that has no entry.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MapDefault {
    #[serde(rename = "unchanged")]
    Unchanged,
    #[serde(rename = "constant")]
    Constant(Option<String>),
}

keywords! {
    pub enum Comparison {
        Equal = "=",
        NotEqual = "<>",
        Less = "<",
        LessOrEqual = "<=",
        Greater = ">",
        GreaterOrEqual = ">=",
    }
}

keywords! {
    /// An exact result is rounded, half away from zero, to the scale of its type.
    pub enum NumberFunction {
        Add = "add",
        Subtract = "subtract",
        Multiply = "multiply",
        Modulo = "modulo",
        Divide = "divide",
        Negate = "negate",
        Abs = "abs",
        Round = "round",
        Floor = "floor",
        Ceil = "ceil",
    }
}

impl NumberFunction {
    pub fn get_operand_count(self) -> usize {
        match self {
            Self::Add | Self::Subtract | Self::Multiply | Self::Modulo | Self::Divide => 2,
            Self::Negate | Self::Abs | Self::Round | Self::Floor | Self::Ceil => 1,
        }
    }
}

keywords! {
    pub enum Case {
        Lower = "lower",
        Upper = "upper",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum TextFunction {
    #[serde(rename = "concat")]
    Concat,
    #[serde(rename = "change_case")]
    ChangeCase(Case),
    #[serde(rename = "trim")]
    Trim,
    #[serde(rename = "collapse_spaces")]
    CollapseSpaces,
    #[serde(rename = "length")]
    Length,
    #[serde(rename = "substring")]
    Substring,
    #[serde(rename = "split_part")]
    SplitPart,
    #[serde(rename = "replace")]
    Replace,
    #[serde(rename = "starts_with")]
    StartsWith,
    #[serde(rename = "ends_with")]
    EndsWith,
    #[serde(rename = "matches")]
    Matches(Pattern),
    /// With the number of a capture group.
    #[serde(rename = "regex_extract")]
    Extract(Pattern, u32),
    #[serde(rename = "regex_replace")]
    ReplaceMatches(Pattern, Replacement),
    #[serde(rename = "key_hash")]
    KeyHash,
    #[serde(rename = "mask_redact")]
    Redact,
    /// Keeps the `first` and `last` characters.
    #[serde(rename = "mask_partial")]
    PartialMask { first: u32, last: u32 },
    /// HMAC-SHA-256 under the runner's masking key.
    #[serde(rename = "mask_hash")]
    KeyedHash,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TimeFunction {
    #[serde(rename = "make_date")]
    MakeDate,
    #[serde(rename = "make_time")]
    MakeTime,
    #[serde(rename = "date_part")]
    Part(TimeUnit),
    #[serde(rename = "date_trunc")]
    Truncate(TimeUnit),
    #[serde(rename = "add_days")]
    AddDays,
    #[serde(rename = "days_between")]
    DaysBetween,
}

keywords! {
    pub enum TimeUnit {
        Year = "year",
        Quarter = "quarter",
        Month = "month",
        Week = "week",
        Day = "day",
        Hour = "hour",
        Minute = "minute",
    }
}

keywords! {
    pub enum AggregateFunction {
        CountRows = "count_rows",
        Count = "count",
        CountDistinct = "count_distinct",
        CountIf = "count_if",
        Sum = "sum",
        Min = "min",
        Max = "max",
    }
}

/// The limit on each count of a [`TextFunction::PartialMask`]. It is longer than any text.
pub const MAX_UNMASKED_CHARS: u32 = 1 << 29;
/// The limit on [`CastOptions::formats`].
pub const MAX_FORMATS: usize = 20;
/// The integer digits that a sum gains, enough for 10^12 rows.
pub const SUM_DIGITS: u32 = 12;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CastOptions {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub null_values: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub formats: Vec<DateFormat>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub round: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub thousands: Option<char>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decimal_mark: Option<char>,
    /// The words for true, then those for false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boolean_words: Option<[Vec<String>; 2]>,
    /// For a cast to `varchar(n)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_chars: Option<u32>,
}

pub fn can_cast(from: DataType, to: DataType) -> bool {
    use DataType::{Boolean, Date, Double, Text, Time, Timestamp, Timestamptz};
    match (from, to) {
        _ if !from.is_ordered() || !to.is_ordered() => false,
        (Double, Text) => false,
        (Text, _)
        | (_, Text)
        | (Date | Timestamp | Timestamptz, Date | Timestamp | Timestamptz)
        | (Timestamp | Timestamptz, Time) => true,
        _ => {
            from.is_number() && to.is_number()
                || from == Boolean && to.is_integer()
                || from.is_integer() && to == Boolean
        }
    }
}

/// Whether a cast is valid only with [`CastOptions::round`].
pub fn requires_rounding(from: DataType, to: DataType) -> bool {
    from == DataType::Double && to.is_exact_number()
}

/// One node of an expression in its stored, postfix form.
#[derive(Serialize, Deserialize)]
enum StoredNode<'a> {
    #[serde(rename = "column")]
    Column(Cow<'a, Name>, DataType),
    #[serde(rename = "constant")]
    Constant(Cow<'a, Option<String>>, DataType),
    #[serde(rename = "parameter")]
    Parameter(Cow<'a, Label>, DataType),
    /// With its operand count.
    #[serde(rename = "call")]
    Call(Cow<'a, Operation>, usize, DataType),
}

fn flatten_expression<'a>(TypedExpression { ty, kind }: &'a TypedExpression, nodes: &mut Vec<StoredNode<'a>>) {
    let node = match kind {
        ExpressionKind::Column(name) => StoredNode::Column(Cow::Borrowed(name), *ty),
        ExpressionKind::Constant(value) => StoredNode::Constant(Cow::Borrowed(value), *ty),
        ExpressionKind::Parameter(name) => StoredNode::Parameter(Cow::Borrowed(name), *ty),
        ExpressionKind::Call(operation, operands) => {
            operands.iter().for_each(|operand| flatten_expression(operand, nodes));
            StoredNode::Call(Cow::Borrowed(operation), operands.len(), *ty)
        }
    };
    nodes.push(node);
}

impl Serialize for TypedExpression {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut nodes = Vec::new();
        flatten_expression(self, &mut nodes);
        nodes.serialize(serializer)
    }
}

impl TryFrom<Vec<StoredNode<'_>>> for TypedExpression {
    type Error = String;

    fn try_from(nodes: Vec<StoredNode>) -> Result<Self, String> {
        let mut builder = TreeBuilder::new();
        for node in nodes {
            let (kind, ty) = match node {
                StoredNode::Column(name, ty) => (ExpressionKind::Column(name.into_owned()), ty),
                StoredNode::Constant(value, ty) => (ExpressionKind::Constant(value.into_owned()), ty),
                StoredNode::Parameter(name, ty) => (ExpressionKind::Parameter(name.into_owned()), ty),
                StoredNode::Call(operation, operand_count, ty) => {
                    builder
                        .push(operand_count, |operands| Some(Self::new_call(operation.into_owned(), operands, ty)))?;
                    continue;
                }
            };
            builder.push(0, |_| Some(Self { ty, kind }))?;
        }
        builder.finish()
    }
}
