//! Parses the patterns and replacements of a flow.

use std::convert::Infallible;

use regex_syntax::{
    ast,
    hir::{self, Hir, HirKind, Look},
};
use rulebound_core::limits::MAX_PATTERN_BYTES;
use rulebound_plan::logical::{Boundary, MAX_POSITIONS, Pattern, Replacement, ReplacementPart};

use super::analysis::flatten_sequence;
use crate::diagnostics::{Problem, bail_problem};

/// `\d`, `\s`, `\w` and `\b` are ASCII only.
pub fn parse_pattern(text: &str) -> Result<Pattern, Problem> {
    if text.len() > MAX_PATTERN_BYTES {
        bail_problem!(
            "the pattern is longer than the limit of {MAX_PATTERN_BYTES} bytes",
            "use `map_values` or `in` for a long list"
        );
    }
    let build_error = |reason: String| {
        Problem::new(format!("invalid pattern: {reason}")).with_help("write `\\` before a character meant literally")
    };
    let syntax = ast::parse::ParserBuilder::new().nest_limit(40).build().parse(text);
    let syntax = syntax.map_err(|error| build_error(error.kind().to_string()))?;
    let Ok(perl_classes) = ast::visit(&syntax, PerlClassVisitor(Vec::new()));
    let mut expanded = text.to_owned();
    for class in perl_classes.iter().rev() {
        let members = match class.kind {
            ast::ClassPerlKind::Digit => "0-9",
            ast::ClassPerlKind::Space => "\\t-\\r\\x20",
            ast::ClassPerlKind::Word => "0-9A-Z_a-z",
        };
        let negation = if class.negated { "^" } else { "" };
        expanded.replace_range(class.span.start.offset..class.span.end.offset, &format!("[{negation}{members}]"));
    }
    let tree = regex_syntax::ParserBuilder::new().dot_matches_new_line(true).build().parse(&expanded);
    let pattern = convert_hir(&tree.map_err(|error| match error {
        regex_syntax::Error::Translate(error) => build_error(error.kind().to_string()),
        _ => build_error("it cannot be parsed".into()),
    })?)?;
    if pattern.count_positions() > MAX_POSITIONS {
        bail_problem!(
            "with its repetitions expanded, the pattern is past the limit of {MAX_POSITIONS} characters",
            "use `+`, and test the length separately"
        );
    }
    Ok(pattern)
}

fn convert_hir(tree: &Hir) -> Result<Pattern, Problem> {
    let convert_all = |children: &[Hir]| children.iter().map(convert_hir).collect::<Result<Vec<_>, _>>();
    Ok(match tree.kind() {
        HirKind::Empty => Pattern::Sequence(Vec::new()),
        HirKind::Literal(bytes) => {
            Pattern::Sequence(String::from_utf8_lossy(&bytes.0).chars().map(|c| Pattern::Class(vec![(c, c)])).collect())
        }
        HirKind::Class(hir::Class::Unicode(class)) if !class.ranges().is_empty() => {
            Pattern::Class(class.iter().map(|range| (range.start(), range.end())).collect())
        }
        HirKind::Class(_) => {
            bail_problem!("a class in the pattern matches no character", "remove it, or remove `(?-u)`")
        }
        HirKind::Look(look) => convert_look(*look),
        HirKind::Repetition(hir::Repetition { min, max, greedy, sub }) => {
            Pattern::Repeat { min: *min, max: *max, greedy: *greedy, of: Box::new(convert_hir(sub)?) }
        }
        HirKind::Capture(group) => Pattern::Group(group.index, Box::new(convert_hir(&group.sub)?)),
        HirKind::Concat(children) => flatten_sequence(convert_all(children)?),
        HirKind::Alternation(children) => Pattern::Alternatives(convert_all(children)?),
    })
}

fn convert_look(look: Look) -> Pattern {
    Pattern::Boundary(match look {
        Look::Start => return Pattern::Start,
        Look::End => return Pattern::End,
        Look::StartLF => Boundary::LineStart,
        Look::EndLF => Boundary::LineEnd,
        Look::StartCRLF => Boundary::CrlfLineStart,
        Look::EndCRLF => Boundary::CrlfLineEnd,
        Look::WordAscii | Look::WordUnicode => Boundary::Word,
        Look::WordAsciiNegate | Look::WordUnicodeNegate => Boundary::NotWord,
        Look::WordStartAscii | Look::WordStartUnicode => Boundary::WordStart,
        Look::WordEndAscii | Look::WordEndUnicode => Boundary::WordEnd,
        Look::WordStartHalfAscii | Look::WordStartHalfUnicode => Boundary::NoWordBefore,
        Look::WordEndHalfAscii | Look::WordEndHalfUnicode => Boundary::NoWordAfter,
    })
}

pub fn require_groups(pattern: &Pattern, used_groups: &[u32]) -> Result<(), Problem> {
    if let Some(number) = used_groups.iter().find(|number| pattern.find_group(**number).is_none()) {
        bail_problem!("the pattern has no group {number}", "groups are numbered from 1 by their opening brackets");
    }
    Ok(())
}

/// Collects `\d`, `\s` and `\w`, in order.
struct PerlClassVisitor(Vec<ast::ClassPerl>);

impl ast::Visitor for PerlClassVisitor {
    type Output = Vec<ast::ClassPerl>;
    type Err = Infallible;

    fn finish(self) -> Result<Self::Output, Infallible> {
        Ok(self.0)
    }

    fn visit_pre(&mut self, node: &ast::Ast) -> Result<(), Infallible> {
        if let ast::Ast::ClassPerl(class) = node {
            self.0.push((**class).clone());
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ast::ClassSetItem) -> Result<(), Infallible> {
        if let ast::ClassSetItem::Perl(class) = item {
            self.0.push(class.clone());
        }
        Ok(())
    }
}

/// `$1` or `${1}` is a group, `$0` the whole match, and `$$` a dollar sign.
pub fn parse_replacement(text: &str) -> Result<Replacement, Problem> {
    let (mut characters, mut parts) = (text.chars(), Vec::new());
    while let Some(c) = characters.next() {
        let lookahead: Vec<char> = characters.clone().take(3).collect();
        let to_group = |digit: &char| ReplacementPart::Group(u32::from(*digit) - u32::from('0'));
        let (part, consumed_count) = match (c, lookahead.as_slice()) {
            ('$', ['$', ..]) => (ReplacementPart::Character('$'), 1),
            ('$', ['{', digit @ '0'..='9', '}']) => (to_group(digit), 3),
            ('$', [digit @ '0'..='9', '0'..='9', ..]) => {
                bail_problem!(
                    "a digit follows `${digit}`",
                    "write `${{{digit}}}` for the group, or `$$` for a dollar sign"
                )
            }
            ('$', [digit @ '0'..='9', ..]) => (to_group(digit), 1),
            ('$', _) => {
                bail_problem!("`$` starts a group's number here", "write `$1` to `$9`, or `$$` for a dollar sign")
            }
            ('\\', [digit @ '1'..='9', ..]) => bail_problem!("`\\{digit}` is not a group here", "write `${digit}`"),
            ('\0', _) => bail_problem!("text cannot contain a NUL character"),
            _ => (ReplacementPart::Character(c), 0),
        };
        parts.push(part);
        characters.by_ref().take(consumed_count).for_each(drop);
    }
    Ok(Replacement(parts))
}
