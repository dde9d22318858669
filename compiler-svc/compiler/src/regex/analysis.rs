//! Properties and rewrites of parsed patterns.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use rulebound_plan::logical::{CharacterRanges, Pattern};

pub fn flatten_sequence(children: Vec<Pattern>) -> Pattern {
    let flattened =
        children.into_iter().flat_map(|child| if let Pattern::Sequence(inner) = child { inner } else { vec![child] });
    Pattern::Sequence(flattened.collect())
}

/// Makes every capture group that is not in `groups` non-capturing.
pub fn retain_groups(pattern: &Pattern, groups: &[u32]) -> Pattern {
    let rewrite_all = |children: &[Pattern]| children.iter().map(|child| retain_groups(child, groups)).collect();
    match pattern {
        Pattern::Sequence(children) => flatten_sequence(rewrite_all(children)),
        Pattern::Alternatives(children) => Pattern::Alternatives(rewrite_all(children)),
        &Pattern::Repeat { min, max, greedy, of: ref child } => {
            Pattern::Repeat { min, max, greedy, of: retain_groups(child, groups).into() }
        }
        Pattern::Group(number, child) if groups.contains(number) => {
            Pattern::Group(*number, retain_groups(child, groups).into())
        }
        Pattern::Group(_, child) => retain_groups(child, groups),
        Pattern::Class(_) | Pattern::Start | Pattern::End | Pattern::Boundary(_) => pattern.clone(),
    }
}

/// Whether matching never backtracks: a repeated class, or an anchored sequence in which no repetition overlaps the
/// class that follows it.
pub fn is_one_pass(pattern: &Pattern) -> bool {
    let is_unambiguous = |pair: &[Pattern]| match pair {
        [Pattern::Class(_) | Pattern::Start, _] => true,
        [repetition, Pattern::End] => repetition.as_repeated_class().is_some(),
        [repetition, Pattern::Class(next_class)] => repetition.as_repeated_class().is_some_and(|class| {
            class.iter().all(|left| next_class.iter().all(|right| left.1 < right.0 || right.1 < left.0))
        }),
        _ => false,
    };
    let Pattern::Sequence(children) = pattern else { return pattern.as_repeated_class().is_some() };
    children.first() == Some(&Pattern::Start)
        && children.windows(2).all(is_unambiguous)
        && children.last().is_some_and(|last| last.list_children().is_empty())
}

pub fn negate_class(ranges: &CharacterRanges) -> CharacterRanges {
    let mut class = ClassUnicode::new(ranges.iter().map(|(start, end)| ClassUnicodeRange::new(*start, *end)));
    class.negate();
    class.iter().map(|range| (range.start(), range.end())).collect()
}
