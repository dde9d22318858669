//! Prints patterns and replacements in an engine's syntax.

use rulebound_core::Dialect;
use rulebound_plan::logical::{CharacterRanges, Pattern, Replacement, ReplacementPart};

use super::analysis::{negate_class, retain_groups};

/// Only `captured_groups` capture. The pattern must be [portable](super::check_portability).
pub fn format_pattern(pattern: &Pattern, dialect: Dialect, captured_groups: &[u32]) -> String {
    format_node(&retain_groups(pattern, captured_groups), dialect)
}

fn format_node(pattern: &Pattern, dialect: Dialect) -> String {
    let children = pattern.list_children().iter().map(|child| format_node(child, dialect));
    match pattern {
        Pattern::Class(ranges) if *ranges == [('\0', char::MAX)] => get_wildcard(dialect).into(),
        Pattern::Class(ranges) => format_class(ranges),
        Pattern::Sequence(sequence) if sequence.is_empty() => "(?:)".into(),
        Pattern::Sequence(_) => children.collect(),
        Pattern::Alternatives(_) => format!("(?:{})", children.collect::<Vec<_>>().join("|")),
        Pattern::Repeat { min, max, of: child, .. } => {
            let quantifier = match (min, max) {
                (0, None) => "*".into(),
                (1, None) => "+".into(),
                (0, Some(1)) => "?".into(),
                (_, None) => format!("{{{min},}}"),
                (_, Some(max)) => format!("{{{min},{max}}}"),
            };
            let inner = format_node(child, dialect);
            if matches!(**child, Pattern::Class(_)) { inner + &quantifier } else { format!("(?:{inner}){quantifier}") }
        }
        Pattern::Group(_, child) => format!("({})", format_node(child, dialect)),
        Pattern::Start => "^".into(),
        Pattern::End => get_end_anchor(dialect).into(),
        Pattern::Boundary(boundary) => boundary.to_string(),
    }
}

/// ICU's `$` also matches before a final line break.
pub fn get_end_anchor(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Postgres => "$",
        Dialect::Mysql => "\\z",
    }
}

/// ICU's `.` matches CR LF as one character.
pub fn get_wildcard(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Postgres => ".",
        Dialect::Mysql => "[\\u0000-\\U0010FFFF]",
    }
}

/// Valid on both engines, inside a class and outside.
pub fn escape_character(c: char) -> String {
    match u32::from(c) {
        _ if c.is_ascii_alphanumeric() => c.into(),
        code @ ..=0xffff => format!("\\u{code:04X}"),
        code => format!("\\U{code:08X}"),
    }
}

pub fn format_class(ranges: &CharacterRanges) -> String {
    let format_range = |&(start, end): &(char, char)| {
        if start == end { escape_character(start) } else { escape_character(start) + "-" + &escape_character(end) }
    };
    let format_ranges = |ranges: &CharacterRanges| ranges.iter().map(format_range).collect::<String>();
    match ranges.as_slice() {
        [(start, end)] if start == end => escape_character(*start),
        [.., (start, char::MAX)] if *start > '\0' => format!("[^{}]", format_ranges(&negate_class(ranges))),
        _ => format!("[{}]", format_ranges(ranges)),
    }
}

/// For a pattern in which only the replacement's own groups capture.
pub fn format_replacement(replacement: &Replacement, dialect: Dialect) -> String {
    let groups = replacement.list_groups();
    let format_part = |part: &ReplacementPart| match (*part, dialect) {
        (ReplacementPart::Group(number), _) => {
            format_group_reference(dialect, groups.iter().filter(|group| **group <= number).count())
        }
        (ReplacementPart::Character(c @ '\\'), _)
        | (ReplacementPart::Character(c @ ('$' | '0'..='9')), Dialect::Mysql) => {
            format!("\\{c}")
        }
        (ReplacementPart::Character(c), Dialect::Postgres | Dialect::Mysql) => c.into(),
    };
    replacement.0.iter().map(format_part).collect()
}

fn format_group_reference(dialect: Dialect, number: usize) -> String {
    match dialect {
        Dialect::Postgres if number == 0 => "\\&".into(),
        Dialect::Postgres => format!("\\{number}"),
        Dialect::Mysql => format!("${number}"),
    }
}
