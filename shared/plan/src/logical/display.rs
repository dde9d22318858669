//! A logical plan as text, with one line for each node and an indented line for each of its parts.
//!
//! Values from a flow are quoted and escaped, so none can start a line or control a terminal.

use std::fmt::{self, Display, Formatter};

use rulebound_core::{names::Name, types::DataType};

use super::*;

fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Quotes a name unless it is a plain identifier.
fn format_name(name: &Name) -> String {
    let is_plain = name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    if is_plain { name.to_string() } else { format!("\"{}\"", name.escape_debug()) }
}

fn format_constant(value: Option<&str>, ty: DataType) -> String {
    match value {
        None => "null".into(),
        Some(text) if ty.is_number() || ty == DataType::Boolean => text.escape_debug().to_string(),
        Some(text) => format!("'{}'", text.escape_debug()),
    }
}

fn format_assignment((name, value): &(Name, TypedExpression)) -> String {
    format!("{}: {} = {value}", format_name(name), value.ty)
}

fn format_key(columns: &[(Name, DataType)]) -> String {
    join(columns.iter().map(|(name, _)| format_name(name)), ", ")
}

impl Display for LogicalPlan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, node) in self.nodes.iter().enumerate() {
            let step = node.get_step().and_then(|step| self.get_step(step).ok());
            let (operator, parts) = describe_node(node, step.map(|step| step.on_failure));
            write!(f, "#{index} {operator}")?;
            if let Some(input) = node.get_input() {
                write!(f, " <- #{input}")?;
            }
            if let Some(step) = step {
                write!(f, "  (step {}, on failure {})", step.name.escape_debug(), step.on_failure)?;
            }
            writeln!(f)?;
            parts.iter().try_for_each(|part| writeln!(f, "    {part}"))?;
        }
        if let Some(GroupKey { assignments, by }) = &self.group_key {
            writeln!(f, "incremental groups by {}", format_key(by))?;
            for (name, value, _) in assignments {
                writeln!(f, "    {}: {} = {value}", format_name(name), value.ty)?;
            }
        }
        Ok(())
    }
}

fn describe_node(node: &Node, step_policy: Option<OnFailure>) -> (String, Vec<String>) {
    match node {
        Node::Scan(Scan { relation, columns }) => {
            let columns = columns.iter().map(|(name, ty)| format!("{}: {ty}", format_name(name)));
            (format!("scan input {relation}"), columns.collect())
        }
        Node::Validate { columns, .. } => {
            let columns = columns.iter().filter(|column| !column.constraints.is_empty());
            let describe = |column: &ValidatedColumn| {
                format!("{}: {}", format_name(&column.name), join(&column.constraints, ", "))
            };
            ("validate".into(), columns.map(describe).collect())
        }
        Node::Filter { condition, .. } => ("filter".into(), vec![condition.to_string()]),
        Node::Assert { condition, .. } => ("assert".into(), vec![condition.to_string()]),
        Node::Project { assignments, .. } => ("project".into(), assignments.iter().map(format_assignment).collect()),
        Node::Deduplicate { by, order, .. } => {
            let order = order.iter().map(|(value, Direction { descending, nulls_first })| {
                format!(
                    "{value}{}{}",
                    if *descending { " desc" } else { "" },
                    if *nulls_first { " nulls first" } else { "" }
                )
            });
            let order = (order.len() > 0).then(|| format!("order by {}", join(order, ", ")));
            ("deduplicate".into(), [format!("by {}", format_key(by))].into_iter().chain(order).collect())
        }
        Node::Aggregate(Aggregate { by, measures, .. }) => {
            let key = format!("by {}", format_key(by));
            ("aggregate".into(), [key].into_iter().chain(measures.iter().map(format_assignment)).collect())
        }
        Node::LookupTable(LookupTable { keys, values, .. }) => {
            let key = format!("unique key {}", join(keys, ", "));
            ("lookup table".into(), [key].into_iter().chain(values.iter().map(format_assignment)).collect())
        }
        Node::Lookup(Lookup { table, keys, is_optional, .. }) => {
            let operator = if *is_optional { "optional lookup" } else { "lookup" };
            (operator.into(), vec![format!("match {} in #{table}", join(keys, ", "))])
        }
        Node::WindowFilter { column, from, to, .. } => {
            ("window filter".into(), vec![format!(":{from} <= {} < :{to}", format_name(column))])
        }
        Node::Write { columns, .. } => {
            let describe = |column: &TargetColumn| {
                let mut properties = vec![column.ty.to_string()];
                properties.extend(column.is_key.then(|| "key".into()));
                properties.extend(column.constraints.iter().map(Constraint::to_string));
                properties.extend(
                    (Some(column.on_failure) != step_policy).then(|| format!("on failure {}", column.on_failure)),
                );
                format!("{}: {}", format_name(&column.name), properties.join(", "))
            };
            ("write".into(), columns.iter().map(describe).collect())
        }
        Node::Measure { measurements, .. } => {
            ("measure".into(), measurements.iter().map(describe_measurement).collect())
        }
    }
}

fn describe_measurement(Measurement { when, metric }: &Measurement<NodeIndex>) -> String {
    let description = match metric {
        Metric::RowCount => "row count".into(),
        Metric::Violations(condition) => format!("violations of {condition}"),
        Metric::Duplicates(key) => format!("duplicates of {}", join(key.iter().map(format_name), ", ")),
        Metric::Orphans { input, key_pairs } => {
            let (left, right): (Vec<_>, Vec<_>) = key_pairs.iter().map(|(left, right)| (left, right)).unzip();
            format!("orphans of {} against {} in #{input}", join(left, ", "), join(right, ", "))
        }
        Metric::Freshness(value) => format!("freshness of {value}"),
        Metric::Value(value) => value.to_string(),
    };
    when.iter().fold(description, |description, condition| format!("{description} when {condition}"))
}

impl Display for Constraint {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotNull => write!(f, "not null"),
            Self::MaxChars(count) => write!(f, "at most {count} characters"),
            Self::MaxBytes(count) => write!(f, "at most {count} bytes"),
            Self::MinBytes(count) => write!(f, "at least {count} bytes"),
            Self::NoTrailingSpace => write!(f, "no trailing space"),
            Self::OneOf(labels) => write!(f, "one of ({})", format_texts(labels)),
            Self::IntegerRange { bytes, unsigned } => {
                let (min, max) = get_storage_range(*bytes, *unsigned);
                write!(f, "from {min} to {max}")
            }
            Self::NonNegative => write!(f, "not negative"),
            Self::SinglePrecision => write!(f, "exact as a 4-byte float"),
            Self::MaxFractionDigits(count) => write!(f, "at most {count} decimal places"),
            Self::UnixTimeRange => write!(f, "from 1970 to 2038"),
            Self::ValidJsonEscapes => write!(f, "no escaped NUL or unpaired surrogate"),
            Self::MaxIndexBytes { columns, limit } => {
                let names = columns.iter().map(|column| format_name(&column.name));
                write!(f, "at most {limit} index bytes in ({})", join(names, ", "))
            }
        }
    }
}

fn format_texts(texts: &[String]) -> String {
    join(texts.iter().map(|text| format_constant(Some(text), DataType::Text)), ", ")
}

impl Display for TypedExpression {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (operation, operands) = match &self.kind {
            ExpressionKind::Column(name) => return f.write_str(&format_name(name)),
            ExpressionKind::Constant(value) => return f.write_str(&format_constant(value.as_deref(), self.ty)),
            ExpressionKind::Parameter(name) => return write!(f, ":{name}"),
            ExpressionKind::Call(operation, operands) => (operation, operands),
        };
        match operation {
            Operation::Logic(LogicFunction::Compare(_) | LogicFunction::And | LogicFunction::Or) => {
                write!(f, "({})", join(operands, &format!(" {} ", operation.get_name())))
            }
            Operation::Logic(_)
            | Operation::Number(_)
            | Operation::Text(_)
            | Operation::Time(_)
            | Operation::Cast(_)
            | Operation::Aggregate(_) => {
                let arguments = operands.iter().map(Self::to_string).chain(list_options(operation, self.ty));
                write!(f, "{}({})", operation.get_name(), join(arguments, ", "))
            }
        }
    }
}

impl Operation {
    pub fn get_name(&self) -> &'static str {
        match self {
            Self::Logic(function) => match function {
                LogicFunction::And => "and",
                LogicFunction::Or => "or",
                LogicFunction::Not => "not",
                LogicFunction::IsNull => "is_null",
                LogicFunction::IsTrue => "is_true",
                LogicFunction::Compare(comparison) => comparison.as_str(),
                LogicFunction::IsDistinctFrom => "is_distinct_from",
                LogicFunction::In => "in",
                LogicFunction::Between => "between",
                LogicFunction::Case => "case",
                LogicFunction::SimpleCase => "simple_case",
                LogicFunction::Coalesce => "coalesce",
                LogicFunction::NullIf => "nullif",
                LogicFunction::Least => "least",
                LogicFunction::Greatest => "greatest",
                LogicFunction::Map { .. } => "map",
            },
            Self::Number(function) => function.as_str(),
            Self::Text(function) => match function {
                TextFunction::Concat => "concat",
                TextFunction::ChangeCase(case) => case.as_str(),
                TextFunction::Trim => "trim",
                TextFunction::CollapseSpaces => "collapse_spaces",
                TextFunction::Length => "length",
                TextFunction::Substring => "substring",
                TextFunction::SplitPart => "split_part",
                TextFunction::Replace => "replace",
                TextFunction::StartsWith => "starts_with",
                TextFunction::EndsWith => "ends_with",
                TextFunction::Matches(_) => "matches",
                TextFunction::Extract(..) => "regex_extract",
                TextFunction::ReplaceMatches(..) => "regex_replace",
                TextFunction::KeyHash => "key_hash",
                TextFunction::Redact => "mask_redact",
                TextFunction::PartialMask { .. } => "mask_partial",
                TextFunction::KeyedHash => "mask_hash",
            },
            Self::Time(function) => match function {
                TimeFunction::MakeDate => "make_date",
                TimeFunction::MakeTime => "make_time",
                TimeFunction::Part(unit) => unit.as_str(),
                TimeFunction::Truncate(_) => "date_trunc",
                TimeFunction::AddDays => "add_days",
                TimeFunction::DaysBetween => "days_between",
            },
            Self::Cast(_) => "cast",
            Self::Aggregate(function) => function.as_str(),
        }
    }
}

/// The arguments that are part of the operation, and not operands. `ty` is the result's type.
fn list_options(operation: &Operation, ty: DataType) -> Vec<String> {
    match operation {
        Operation::Logic(LogicFunction::Map { entries, default }) => {
            let format_value = |value: &Option<String>| format_constant(value.as_deref(), ty);
            let mut options: Vec<_> = entries
                .iter()
                .map(|(from, to)| format!("{} -> {}", format_constant(Some(from), ty), format_value(to)))
                .collect();
            if let MapDefault::Constant(value) = default {
                options.push(format!("else {}", format_value(value)));
            }
            options
        }
        Operation::Number(NumberFunction::Round | NumberFunction::Divide) => vec![format!("as {ty}")],
        Operation::Text(TextFunction::Matches(pattern)) => vec![format!("/{pattern}/")],
        Operation::Text(TextFunction::Extract(pattern, group)) => vec![format!("/{pattern}/"), group.to_string()],
        Operation::Text(TextFunction::ReplaceMatches(pattern, Replacement(parts))) => {
            let parts = parts.iter().map(|part| match part {
                ReplacementPart::Character('$') => "$$".into(),
                ReplacementPart::Character(c) => c.to_string(),
                ReplacementPart::Group(number) => format!("${{{number}}}"),
            });
            vec![format!("/{pattern}/"), format_texts(&[parts.collect()])]
        }
        Operation::Text(TextFunction::PartialMask { first, last }) => vec![first.to_string(), last.to_string()],
        Operation::Time(TimeFunction::Truncate(unit)) => vec![unit.to_string()],
        Operation::Cast(options) => list_cast_options(options, ty),
        Operation::Logic(_)
        | Operation::Number(_)
        | Operation::Text(_)
        | Operation::Time(_)
        | Operation::Aggregate(_) => Vec::new(),
    }
}

fn list_cast_options(options: &CastOptions, ty: DataType) -> Vec<String> {
    let CastOptions { null_values, formats, round, thousands, decimal_mark, boolean_words, max_chars } = options;
    let format_item = |item: &FormatItem| match item {
        FormatItem::Character('%') => "%%".into(),
        FormatItem::Character(c) => c.to_string(),
        FormatItem::Field(field) => field.to_string(),
    };
    let [true_values, false_values] = boolean_words.clone().unwrap_or_default();
    let lists: [(_, Vec<String>); 6] = [
        ("null_values", null_values.clone()),
        ("formats", formats.iter().map(|format| format.0.iter().map(format_item).collect()).collect()),
        ("thousands", thousands.iter().map(char::to_string).collect()),
        ("decimal_mark", decimal_mark.iter().map(char::to_string).collect()),
        ("true_values", true_values),
        ("false_values", false_values),
    ];
    let lists = lists.into_iter().filter(|(_, values)| !values.is_empty());
    let lists = lists.map(|(option, values)| format!("{option} ({})", format_texts(&values)));
    let target = format!("as {}", max_chars.map_or(ty, DataType::Varchar));
    [target].into_iter().chain(round.then(|| "round".into())).chain(lists).collect()
}

impl Display for Pattern {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let escape = |c: char| match c {
            _ if c.is_ascii_alphanumeric() || matches!(c, ' ' | '@' | '_' | ',' | ':') => c.to_string(),
            _ if c.is_ascii_punctuation() && !matches!(c, '<' | '>') => format!("\\{c}"),
            _ => c.escape_unicode().to_string(),
        };
        let format_range = |&(start, end): &(char, char)| {
            if start == end { escape(start) } else { escape(start) + "-" + &escape(end) }
        };
        match self {
            Self::Class(ranges) => match ranges.as_slice() {
                [(start, end)] if start == end => f.write_str(&escape(*start)),
                [('\0', char::MAX)] => f.write_str("."),
                _ => write!(f, "[{}]", join(ranges.iter().map(format_range), "")),
            },
            Self::Sequence(children) => f.write_str(&join(children, "")),
            Self::Alternatives(children) => write!(f, "(?:{})", join(children, "|")),
            Self::Repeat { min, max, greedy, of: child } => {
                let count = format!("{{{min},{}}}{}", join(max, ""), if *greedy { "" } else { "?" });
                if matches!(**child, Self::Class(_)) {
                    write!(f, "{child}{count}")
                } else {
                    write!(f, "(?:{child}){count}")
                }
            }
            Self::Group(_, child) => write!(f, "({child})"),
            Self::Start => f.write_str("^"),
            Self::End => f.write_str("$"),
            Self::Boundary(boundary) => f.write_str(boundary.as_str()),
        }
    }
}
