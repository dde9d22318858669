//! Parsed regular expressions. Classes are explicit ranges, so a plan's meaning depends on no Unicode version.

use std::borrow::Cow;

use rulebound_core::keywords;
use serde::{Deserialize, Serialize, Serializer};

use super::postfix::TreeBuilder;

/// Inclusive, sorted and disjoint.
pub type CharacterRanges = Vec<(char, char)>;

/// The limit on [`Pattern::count_positions`].
pub const MAX_POSITIONS: usize = 2_000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<StoredNode<'static>>")]
pub enum Pattern {
    Class(CharacterRanges),
    Sequence(Vec<Pattern>),
    Alternatives(Vec<Pattern>),
    Repeat { min: u32, max: Option<u32>, greedy: bool, of: Box<Pattern> },
    Group(u32, Box<Pattern>),
    Start,
    End,
    Boundary(Boundary),
}

keywords! {
    /// A position that matches without a character, stored in the syntax of a pattern. Word characters are ASCII.
    pub enum Boundary {
        LineStart = "(?m:^)",
        LineEnd = "(?m:$)",
        CrlfLineStart = "(?mR:^)",
        CrlfLineEnd = "(?mR:$)",
        Word = "\\b",
        NotWord = "\\B",
        WordStart = "\\b{start}",
        WordEnd = "\\b{end}",
        NoWordBefore = "\\b{start-half}",
        NoWordAfter = "\\b{end-half}",
    }
}

impl Pattern {
    pub fn list_children(&self) -> &[Self] {
        match self {
            Self::Sequence(children) | Self::Alternatives(children) => children,
            Self::Repeat { of: child, .. } | Self::Group(_, child) => std::slice::from_ref(child),
            Self::Class(_) | Self::Start | Self::End | Self::Boundary(_) => &[],
        }
    }

    /// The number of character positions after counted repetitions are expanded.
    pub fn count_positions(&self) -> usize {
        let repeat_count = match self {
            Self::Repeat { min, max, .. } => max.unwrap_or(min.saturating_add(1)) as usize,
            Self::Class(_)
            | Self::Sequence(_)
            | Self::Alternatives(_)
            | Self::Group(..)
            | Self::Start
            | Self::End
            | Self::Boundary(_) => 1,
        };
        let child_positions = self.list_children().iter().map(Self::count_positions).fold(0, usize::saturating_add);
        child_positions.max(1).saturating_mul(repeat_count)
    }

    pub fn can_be_empty(&self) -> bool {
        match self {
            Self::Class(_) => false,
            Self::Repeat { min: 0, .. } | Self::Start | Self::End | Self::Boundary(_) => true,
            Self::Alternatives(children) => children.iter().any(Self::can_be_empty),
            Self::Sequence(_) | Self::Repeat { .. } | Self::Group(..) => {
                self.list_children().iter().all(Self::can_be_empty)
            }
        }
    }

    /// The class, if the pattern is one character of a class or a repetition of it.
    pub fn as_repeated_class(&self) -> Option<&CharacterRanges> {
        match self {
            Self::Class(ranges) => Some(ranges),
            Self::Repeat { min: 1, of: child, .. } => child.as_repeated_class(),
            _ => None,
        }
    }

    /// Group 0 is the whole pattern.
    pub fn find_group(&self, number: u32) -> Option<&Self> {
        if number == 0 || matches!(self, Self::Group(own_number, _) if *own_number == number) {
            return Some(self);
        }
        self.list_children().iter().find_map(|child| child.find_group(number))
    }
}

/// The text that replaces a match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Replacement(pub Vec<ReplacementPart>);

/// Stored as a string of one character, or as a number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ReplacementPart {
    Character(char),
    Group(u32),
}

impl Replacement {
    /// The capture groups that it uses, in ascending order, without group 0.
    pub fn list_groups(&self) -> Vec<u32> {
        let numbers = self.0.iter().filter_map(|part| match part {
            ReplacementPart::Group(number @ 1..) => Some(*number),
            ReplacementPart::Group(0) | ReplacementPart::Character(_) => None,
        });
        std::collections::BTreeSet::from_iter(numbers).into_iter().collect()
    }

    /// The first `group_count` groups, with `separator` between them.
    pub fn join_groups(group_count: usize, separator: char) -> Self {
        let build_parts = |number| [ReplacementPart::Character(separator), ReplacementPart::Group(number)];
        Self((1..).take(group_count).flat_map(build_parts).skip(1).collect())
    }
}

/// One node of a pattern in its stored, postfix form. A `usize` is a child count.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
enum StoredNode<'a> {
    #[serde(rename = "class")]
    Class(Cow<'a, CharacterRanges>),
    #[serde(rename = "sequence")]
    Sequence(usize),
    #[serde(rename = "alternatives")]
    Alternatives(usize),
    #[serde(rename = "repeat")]
    Repeat { min: u32, max: Option<u32>, greedy: bool },
    #[serde(rename = "group")]
    Group(u32),
    #[serde(rename = "start")]
    Start,
    #[serde(rename = "end")]
    End,
    #[serde(rename = "boundary")]
    Boundary(Boundary),
}

fn flatten_pattern<'a>(pattern: &'a Pattern, nodes: &mut Vec<StoredNode<'a>>) {
    pattern.list_children().iter().for_each(|child| flatten_pattern(child, nodes));
    nodes.push(match pattern {
        Pattern::Class(ranges) => StoredNode::Class(Cow::Borrowed(ranges)),
        Pattern::Sequence(children) => StoredNode::Sequence(children.len()),
        Pattern::Alternatives(children) => StoredNode::Alternatives(children.len()),
        &Pattern::Repeat { min, max, greedy, .. } => StoredNode::Repeat { min, max, greedy },
        Pattern::Group(number, _) => StoredNode::Group(*number),
        Pattern::Start => StoredNode::Start,
        Pattern::End => StoredNode::End,
        Pattern::Boundary(boundary) => StoredNode::Boundary(*boundary),
    });
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut nodes = Vec::new();
        flatten_pattern(self, &mut nodes);
        nodes.serialize(serializer)
    }
}

impl TryFrom<Vec<StoredNode<'_>>> for Pattern {
    type Error = String;

    fn try_from(nodes: Vec<StoredNode>) -> Result<Self, String> {
        let mut builder = TreeBuilder::new();
        for node in nodes {
            match node {
                StoredNode::Class(ranges) => builder.push(0, |_| Some(Self::Class(ranges.into_owned()))),
                StoredNode::Sequence(count) => builder.push(count, |children| Some(Self::Sequence(children))),
                StoredNode::Alternatives(count) => builder.push(count, |children| Some(Self::Alternatives(children))),
                StoredNode::Repeat { min, max, greedy } => {
                    builder.push(1, |mut children| Some(Self::Repeat { min, max, greedy, of: children.pop()?.into() }))
                }
                StoredNode::Group(number) => {
                    builder.push(1, |mut children| Some(Self::Group(number, children.pop()?.into())))
                }
                StoredNode::Start => builder.push(0, |_| Some(Self::Start)),
                StoredNode::End => builder.push(0, |_| Some(Self::End)),
                StoredNode::Boundary(boundary) => builder.push(0, |_| Some(Self::Boundary(boundary))),
            }?;
        }
        builder.finish()
    }
}
