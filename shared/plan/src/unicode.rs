//! The Unicode tables that define trimming and case mapping.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, Hir, HirKind};

use crate::logical::{Case, CharacterRanges};

fn get_property_ranges(name: &str) -> CharacterRanges {
    match regex_syntax::parse(&format!("\\p{{{name}}}")).map(Hir::into_kind) {
        Ok(HirKind::Class(Class::Unicode(class))) => class.iter().map(|range| (range.start(), range.end())).collect(),
        _ => CharacterRanges::new(),
    }
}

pub fn contains_character(ranges: &CharacterRanges, c: char) -> bool {
    ranges.get(ranges.partition_point(|(_, end)| *end < c)).is_some_and(|(start, _)| *start <= c)
}

pub fn get_white_space_ranges() -> CharacterRanges {
    static RANGES: LazyLock<CharacterRanges> = LazyLock::new(|| get_property_ranges("White_Space"));
    RANGES.clone()
}

/// The plain space comes first, as an engine searches the text in order.
pub fn list_white_space() -> String {
    let others = get_white_space_ranges().into_iter().flat_map(|(start, end)| start..=end).filter(|c| *c != ' ');
    std::iter::once(' ').chain(others).collect()
}

/// The one-to-one case mapping of Unicode 9, the newest that both engines have. It is sorted.
pub fn get_case_pairs(case: Case) -> &'static [(char, char)] {
    static LOWER: LazyLock<Vec<(char, char)>> =
        LazyLock::new(|| build_case_pairs("Changes_When_Lowercased", |c| c.to_lowercase().next()));
    static UPPER: LazyLock<Vec<(char, char)>> =
        LazyLock::new(|| build_case_pairs("Changes_When_Uppercased", to_simple_uppercase));
    match case {
        Case::Lower => &LOWER,
        Case::Upper => &UPPER,
    }
}

fn build_case_pairs(property: &str, map_case: fn(char) -> Option<char>) -> Vec<(char, char)> {
    let assigned = get_property_ranges("Age=9.0");
    let is_in_unicode_9 = |c: &char| contains_character(&assigned, *c);
    let letters =
        get_property_ranges(property).into_iter().flat_map(|(start, end)| start..=end).filter(is_in_unicode_9);
    letters.filter_map(|from| Some((from, map_case(from).filter(is_in_unicode_9)?))).collect()
}

fn to_simple_uppercase(c: char) -> Option<char> {
    match u32::from(c) {
        // Greek letters with a subscript iota, whose full mapping is two letters.
        code @ (0x1f80..=0x1f87 | 0x1f90..=0x1f97 | 0x1fa0..=0x1fa7) => char::from_u32(code + 8),
        code @ (0x1fb3 | 0x1fc3 | 0x1ff3) => char::from_u32(code + 9),
        _ => Some(c.to_uppercase()).filter(|upper| upper.len() == 1)?.next(),
    }
}
