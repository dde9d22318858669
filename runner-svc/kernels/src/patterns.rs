//! Regular expressions, with the leftmost-first semantics of Rust's `regex` crate.

use std::ops::Range;

use regex_automata::{
    Input,
    meta::{Cache, Regex},
    util::{iter::Searcher, pool::Pool},
};
use regex_syntax::hir::{Capture, Class, ClassUnicode, ClassUnicodeRange, Hir, Look, Repetition};
use rulebound_core::{Reason, Result};
use rulebound_plan::{
    logical::{Boundary, CharacterRanges, Pattern, Replacement, ReplacementPart, build_invalid_plan_error},
    unicode,
};

use crate::{
    FallibleArray,
    operands::{Kernel, Operands, box_kernel},
    rows::{MissingText, build_text_array, check_text_size},
    text::{append_text, find_unchanged, map_text},
};

/// Enough for a Unicode class such as `\p{L}` at each position that a pattern may have.
const MAX_AUTOMATON_BYTES: usize = 256 << 20;

pub fn compile_matches(pattern: &Pattern) -> Result<Kernel> {
    let regex = CompiledRegex::new(pattern, &[])?;
    Ok(box_kernel(move |operands| {
        let (text, mut cache) = (operands.get_text(0)?, regex.caches.get());
        Ok(operands.get_rows().compute_booleans(|row| Ok(regex.is_match(&mut cache, text.get_value(row)))))
    }))
}

/// A group that takes no part in the match gives NULL, or empty text if it could have been empty.
pub fn compile_extract(pattern: &Pattern, group: u32) -> Result<Kernel> {
    let can_be_empty = require_group(pattern, group)?.can_be_empty();
    let (pattern, whole_groups) = strip_outer_groups(pattern);
    let captured_groups = if whole_groups.contains(&group) { Vec::new() } else { vec![group] };
    let regex = CompiledRegex::new(pattern, &captured_groups)?;
    Ok(box_kernel(move |operands| {
        let (mut cache, mut captures) = (regex.caches.get(), regex.regex.create_captures());
        map_text(operands, |text, output| {
            regex.regex.search_captures_with(&mut cache, &Input::new(text), &mut captures);
            match captures.get_group(captured_groups.len()).and_then(|span| text.get(span.range())) {
                Some(extracted) => append_text(extracted, output),
                None if can_be_empty && captures.is_match() => Ok(()),
                None => Err(MissingText::Null),
            }
        })
    }))
}

pub fn compile_collapse_spaces() -> Result<Kernel> {
    let spaces = Pattern::Class(unicode::get_white_space_ranges());
    let run = Pattern::Repeat { min: 1, max: None, greedy: true, of: spaces.into() };
    compile_replace(&run, &Replacement(vec![ReplacementPart::Character(' ')]))
}

pub fn compile_replace(pattern: &Pattern, replacement: &Replacement) -> Result<Kernel> {
    let mut captured_groups = replacement.list_groups();
    captured_groups.iter().try_for_each(|group| require_group(pattern, *group).map(drop))?;
    let (pattern, whole_groups) = strip_outer_groups(pattern);
    captured_groups.retain(|group| !whole_groups.contains(group));
    let template = Template::new(replacement, &captured_groups);
    if let Some(ranges) = pattern.as_repeated_class() {
        let class = CharacterClass::new(ranges.clone());
        if replacement.0.is_empty() {
            return Ok(box_kernel(move |operands| delete_characters(operands, &class)));
        }
        if matches!(pattern, Pattern::Repeat { max: None, greedy: true, of, .. } if matches!(**of, Pattern::Class(_))) {
            return Ok(box_kernel(move |operands| replace_runs(operands, &class, &template)));
        }
    }
    let regex = CompiledRegex::new(pattern, &captured_groups)?;
    Ok(box_kernel(move |operands| replace_matches(operands, &regex, &template)))
}

fn require_group(pattern: &Pattern, group: u32) -> Result<&Pattern> {
    pattern.find_group(group).ok_or_else(|| build_invalid_plan_error(format!("a pattern has no group {group}")))
}

/// The pattern inside the groups that enclose all of it, and their numbers with 0. They need no capturing.
fn strip_outer_groups(mut pattern: &Pattern) -> (&Pattern, Vec<u32>) {
    let mut numbers = vec![0];
    while let Pattern::Group(number, child) = pattern {
        numbers.push(*number);
        pattern = child;
    }
    (pattern, numbers)
}

struct CompiledRegex {
    regex: Regex,
    /// A batch takes one cache, which keeps the lazy DFA's states for later batches.
    caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>,
}

impl CompiledRegex {
    /// Only `captured_groups`, which is sorted, capture. They are renumbered from 1.
    fn new(pattern: &Pattern, captured_groups: &[u32]) -> Result<Self> {
        let config = Regex::config().nfa_size_limit(Some(MAX_AUTOMATON_BYTES));
        let regex = Regex::builder().configure(config).build_from_hir(&build_hir(pattern, captured_groups));
        let regex = regex.map_err(|error| {
            Reason::InvalidFile.with_message(format!(
                "a pattern cannot be compiled within {MAX_AUTOMATON_BYTES} bytes ({error}): use smaller repetition counts"
            ))
        })?;
        let shared_regex = regex.clone();
        Ok(Self { regex, caches: Pool::new(Box::new(move || shared_regex.create_cache())) })
    }

    #[inline]
    fn is_match(&self, cache: &mut Cache, text: &str) -> bool {
        self.regex.search_half_with(cache, &Input::new(text).earliest(true)).is_some()
    }
}

fn build_hir(pattern: &Pattern, captured_groups: &[u32]) -> Hir {
    let build_child = |child: &Pattern| build_hir(child, captured_groups);
    match pattern {
        Pattern::Class(ranges) => {
            let ranges = ranges.iter().map(|(start, end)| ClassUnicodeRange::new(*start, *end));
            Hir::class(Class::Unicode(ClassUnicode::new(ranges)))
        }
        Pattern::Sequence(children) => Hir::concat(children.iter().map(build_child).collect()),
        Pattern::Alternatives(children) => Hir::alternation(children.iter().map(build_child).collect()),
        &Pattern::Repeat { min, max, greedy, of: ref child } => {
            Hir::repetition(Repetition { min, max, greedy, sub: build_child(child).into() })
        }
        Pattern::Group(number, child) => match captured_groups.iter().zip(1..).find(|(group, _)| *group == number) {
            Some((_, index)) => Hir::capture(Capture { index, name: None, sub: build_child(child).into() }),
            None => build_child(child),
        },
        Pattern::Start => Hir::look(Look::Start),
        Pattern::End => Hir::look(Look::End),
        Pattern::Boundary(boundary) => Hir::look(match boundary {
            Boundary::LineStart => Look::StartLF,
            Boundary::LineEnd => Look::EndLF,
            Boundary::CrlfLineStart => Look::StartCRLF,
            Boundary::CrlfLineEnd => Look::EndCRLF,
            Boundary::Word => Look::WordAscii,
            Boundary::NotWord => Look::WordAsciiNegate,
            Boundary::WordStart => Look::WordStartAscii,
            Boundary::WordEnd => Look::WordEndAscii,
            Boundary::NoWordBefore => Look::WordStartHalfAscii,
            Boundary::NoWordAfter => Look::WordEndHalfAscii,
        }),
    }
}

/// A replacement with its adjacent characters joined.
struct Template(Vec<TemplatePart>);

enum TemplatePart {
    Literal(String),
    /// An index in the compiled regex. 0 is the whole match.
    Group(usize),
}

impl Template {
    /// A group that is not in `captured_groups` is the whole match.
    fn new(replacement: &Replacement, captured_groups: &[u32]) -> Self {
        let mut parts = Vec::new();
        for part in &replacement.0 {
            match (*part, parts.last_mut()) {
                (ReplacementPart::Character(c), Some(TemplatePart::Literal(literal))) => literal.push(c),
                (ReplacementPart::Character(c), _) => parts.push(TemplatePart::Literal(c.into())),
                (ReplacementPart::Group(number), _) => {
                    let index = captured_groups.iter().position(|group| *group == number);
                    parts.push(TemplatePart::Group(index.map_or(0, |index| index + 1)));
                }
            }
        }
        Self(parts)
    }
}

/// Writes one value with its matches replaced.
struct Rewriter<'a> {
    text: &'a [u8],
    output: &'a mut Vec<u8>,
    value_start: usize,
    last_match_end: usize,
}

impl<'a> Rewriter<'a> {
    fn new(text: &'a str, output: &'a mut Vec<u8>) -> Self {
        Self { text: text.as_bytes(), value_start: output.len(), output, last_match_end: 0 }
    }

    #[inline]
    fn append_bytes(&mut self, bytes: Option<&[u8]>) -> Result<(), MissingText> {
        let bytes = bytes.unwrap_or_default();
        check_text_size(self.output, self.value_start, bytes.len())?;
        self.output.extend_from_slice(bytes);
        Ok(())
    }

    /// A group that takes no part in the match is empty.
    #[inline]
    fn replace_match(
        &mut self,
        range: Range<usize>,
        template: &Template,
        get_group: impl Fn(usize) -> Option<Range<usize>>,
    ) -> Result<(), MissingText> {
        let text = self.text;
        self.append_bytes(text.get(self.last_match_end..range.start))?;
        self.last_match_end = range.end;
        template.0.iter().try_for_each(|part| match part {
            TemplatePart::Literal(literal) => self.append_bytes(Some(literal.as_bytes())),
            TemplatePart::Group(index) => self.append_bytes(get_group(*index).and_then(|range| text.get(range))),
        })
    }

    fn finish(mut self) -> Result<(), MissingText> {
        self.append_bytes(self.text.get(self.last_match_end..))
    }
}

fn replace_matches(operands: &Operands, regex: &CompiledRegex, template: &Template) -> Result<FallibleArray> {
    let mut cache = regex.caches.get();
    if let Some(unchanged) = find_unchanged(operands, |text| regex.is_match(&mut cache, text))? {
        return Ok(unchanged);
    }
    let mut captures = regex.regex.create_captures();
    map_text(operands, |text, output| {
        let (mut searcher, mut rewriter) = (Searcher::new(Input::new(text)), Rewriter::new(text, output));
        while let Some(found) = searcher.advance(|input| {
            regex.regex.search_captures_with(&mut cache, input, &mut captures);
            Ok(captures.get_match())
        }) {
            rewriter.replace_match(found.range(), template, |index| Some(captures.get_group(index)?.range()))?;
        }
        rewriter.finish()
    })
}

pub struct CharacterClass {
    /// By code point.
    has_latin1: [bool; 256],
    ranges: CharacterRanges,
}

impl CharacterClass {
    pub fn new(ranges: CharacterRanges) -> Self {
        let has_latin1 = std::array::from_fn(|code| unicode::contains_character(&ranges, char::from(code as u8)));
        Self { has_latin1, ranges }
    }

    #[inline]
    pub fn contains(&self, c: char) -> bool {
        self.has_latin1.get(c as usize).copied().unwrap_or_else(|| unicode::contains_character(&self.ranges, c))
    }
}

/// Replaces each longest run of characters of `class`.
fn replace_runs(operands: &Operands, class: &CharacterClass, template: &Template) -> Result<FallibleArray> {
    if let Some(unchanged) = find_unchanged(operands, |text| text.contains(|c| class.contains(c)))? {
        return Ok(unchanged);
    }
    map_text(operands, |text, output| {
        let (mut characters, mut rewriter) = (text.char_indices(), Rewriter::new(text, output));
        while let Some((start, _)) = characters.find(|(_, c)| class.contains(*c)) {
            let end = characters.find(|(_, c)| !class.contains(*c)).map_or(text.len(), |(end, _)| end);
            rewriter.replace_match(start..end, template, |_| Some(start..end))?;
        }
        rewriter.finish()
    })
}

fn delete_characters(operands: &Operands, class: &CharacterClass) -> Result<FallibleArray> {
    if let Some(unchanged) = find_unchanged(operands, |text| text.contains(|c| class.contains(c)))? {
        return Ok(unchanged);
    }
    let (text, rows) = (operands.get_text(0)?, operands.get_rows());
    let (mut bytes, mut length) = (vec![0; text.get_bytes().len()], 0);
    // Each byte is written, and is overwritten by the next unless it is retained. This avoids a branch on the data.
    let mut write_byte = |length: usize, byte: u8, is_deleted: bool| {
        if let Some(target) = bytes.get_mut(length) {
            *target = byte;
        }
        length + usize::from(!is_deleted)
    };
    let (is_ascii, mut offsets) = (text.get_bytes().is_ascii(), Vec::with_capacity(rows.count + 1));
    offsets.push(0);
    for value in (0..rows.count).map(|row| text.get_value(row)) {
        if is_ascii || value.is_ascii() {
            length = value.bytes().fold(length, |length, byte| write_byte(length, byte, class.contains(byte.into())));
        } else {
            let retained = value.split(|c| class.contains(c)).flat_map(str::bytes);
            length = retained.fold(length, |length, byte| write_byte(length, byte, false));
        }
        offsets.push(length as i64);
    }
    bytes.truncate(length);
    Ok(build_text_array(offsets, bytes, rows.nulls)?.into())
}
