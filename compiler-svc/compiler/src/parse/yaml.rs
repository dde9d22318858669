//! Parses YAML into a tree, with aliases resolved and every scalar kept as its source text.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use granit_parser::{Event, Parser, ScalarStyle};
use rulebound_core::limits::{MAX_FILE_BYTES, MAX_YAML_DEPTH, MAX_YAML_NODES};

use crate::diagnostics::{Problem, Problems, Span, bail_problem};

#[derive(Clone)]
pub struct Node {
    pub span: Span,
    pub value: Rc<Value>,
}

pub enum Value {
    Scalar(String, Style),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain,
    SingleQuoted,
    Other,
}

impl Node {
    pub fn as_scalar(&self) -> Option<&str> {
        if let Value::Scalar(text, _) = &*self.value { Some(text) } else { None }
    }

    /// The text of an unquoted scalar.
    pub fn as_plain_scalar(&self) -> Option<&str> {
        if let Value::Scalar(text, Style::Plain) = &*self.value { Some(text) } else { None }
    }

    pub fn from_json(json: serde_json::Value) -> Self {
        let value = match json {
            serde_json::Value::String(text) => Value::Scalar(text, Style::Other),
            serde_json::Value::Array(items) => Value::List(items.into_iter().map(Self::from_json).collect()),
            serde_json::Value::Object(entries) => Value::Map(
                entries.into_iter().map(|(key, value)| (Self::from_json(key.into()), Self::from_json(value))).collect(),
            ),
            other => Value::Scalar(other.to_string(), Style::Plain),
        };
        Self { span: Span::default(), value: Rc::new(value) }
    }
}

/// The size of a node after alias expansion.
#[derive(Clone, Copy, Default)]
struct ExpandedSize {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

struct OpenCollection {
    start: usize,
    anchor: usize,
    children: Vec<Node>,
    size_before: ExpandedSize,
    depth: usize,
}

pub fn parse_document(text: &str, problems: &mut Problems) -> Result<Node, Problem> {
    if text.len() > MAX_FILE_BYTES {
        bail_problem!("the file is larger than the limit of {MAX_FILE_BYTES} bytes");
    }
    let mut anchors: HashMap<usize, (Node, ExpandedSize)> = HashMap::new();
    let (mut stack, mut root, mut total_size) = (Vec::<OpenCollection>::new(), None, ExpandedSize::default());
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let start = error.marker().byte_offset().unwrap_or(0);
            let help = suggest_syntax_fix(text, start);
            Problem::new(format!("invalid YAML: {}", error.info()))
                .with_help(help)
                .with_span(Span { start, end: start + 1 })
        })?;
        let span = span.byte_range().map_or(Span::default(), |range| Span { start: range.start, end: range.end });
        let is_map = matches!(event, Event::MappingEnd { .. });
        let (node, anchor, size_before, depth) = match event {
            Event::Scalar { tag: Some(_), .. }
            | Event::SequenceStart { tag: Some(_), .. }
            | Event::MappingStart { tag: Some(_), .. } => {
                bail_problem!(span => "YAML reads `!` here as a tag", "put the value in quotes; a negation is written `not`")
            }
            Event::Scalar { value, style, anchor_id, .. } => {
                let size_before = total_size;
                total_size.bytes += value.len();
                let (value, style) = match style {
                    ScalarStyle::Plain { implicit: true, .. } => (String::new(), Style::Plain),
                    ScalarStyle::Plain { .. } => (value.into(), Style::Plain),
                    ScalarStyle::SingleQuoted { .. } => (value.into(), Style::SingleQuoted),
                    _ => (value.into(), Style::Other),
                };
                (Node { span, value: Rc::new(Value::Scalar(value, style)) }, anchor_id, size_before, 0)
            }
            Event::Alias { anchor_id, .. } => {
                let Some((node, size)) = anchors.get(&anchor_id) else {
                    bail_problem!(span => "this alias refers to the value that contains it", "define the anchor before its use")
                };
                (total_size.nodes, total_size.bytes) = (total_size.nodes + size.nodes, total_size.bytes + size.bytes);
                (node.clone(), 0, total_size, size.depth)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                stack.push(OpenCollection {
                    start: span.start,
                    anchor: anchor_id,
                    children: Vec::new(),
                    size_before: total_size,
                    depth: 0,
                });
                check_size_limits(total_size, stack.len(), span)?;
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(OpenCollection { start, anchor, children, size_before, depth }) = stack.pop() else {
                    continue;
                };
                let span = Span { start, end: span.end };
                let is_inline = text.get(start..).is_some_and(|rest| rest.starts_with(['{', '[']));
                if let Some(problem) = find_value_split_at_comma(&children).filter(|_| is_inline) {
                    return Err(problem);
                }
                let value =
                    if is_map { Value::Map(build_map_entries(children, problems)) } else { Value::List(children) };
                (Node { span, value: Rc::new(value) }, anchor, size_before, depth + 1)
            }
            _ => continue,
        };
        total_size.nodes += 1;
        check_size_limits(total_size, stack.len() + depth, span)?;
        if anchor != 0 {
            let size = ExpandedSize {
                nodes: total_size.nodes - size_before.nodes,
                bytes: total_size.bytes - size_before.bytes,
                depth,
            };
            anchors.insert(anchor, (node.clone(), size));
        }
        match stack.last_mut() {
            Some(parent) => {
                parent.depth = parent.depth.max(depth);
                parent.children.push(node);
            }
            None if node.as_plain_scalar() == Some("") => {}
            None if root.is_some() => {
                bail_problem!(node.span => "the file contains a second document", "keep one in each file")
            }
            None => root = Some(node),
        }
    }
    root.ok_or_else(|| Problem::new("the file is empty"))
}

/// The parser often reports an error one line after its cause.
fn suggest_syntax_fix(text: &str, offset: usize) -> &'static str {
    let lines: Vec<&str> =
        text.get(..text.floor_char_boundary(offset + 12)).unwrap_or_default().lines().rev().take(3).collect();
    match () {
        () if lines.iter().any(|line| line.contains('\u{a0}')) => {
            "a line here contains a no-break space: replace it with a normal space"
        }
        () if lines.iter().any(|line| line.trim_start_matches(' ').starts_with('\t')) => "indent with spaces",
        () if lines.iter().any(|line| line.starts_with("```")) => "remove the Markdown fence",
        () => {
            "a value that contains `: `, ` #` or brackets, or that starts with a quote, needs quotes around all of it"
        }
    }
}

fn check_size_limits(total_size: ExpandedSize, depth: usize, span: Span) -> Result<(), Problem> {
    if total_size.nodes > MAX_YAML_NODES || total_size.bytes > 4 * MAX_FILE_BYTES {
        bail_problem!(span => "with its aliases expanded, the file exceeds the limit of {MAX_YAML_NODES} values", "split the flow");
    }
    if depth > MAX_YAML_DEPTH {
        bail_problem!(span => "the file is nested deeper than the limit of {MAX_YAML_DEPTH} levels", "flatten it");
    }
    Ok(())
}

/// Inside `{}` or `[]` a comma ends a value, even between parentheses.
fn find_value_split_at_comma(children: &[Node]) -> Option<Problem> {
    let has_unclosed_parenthesis = |text: &&str| text.matches('(').count() > text.matches(')').count();
    children.iter().find_map(|child| {
        let text = child.as_plain_scalar().filter(has_unclosed_parenthesis)?;
        let help = "put the whole value in quotes, as in `\"decimal(12,2)\"`";
        Some(
            Problem::new(format!("YAML ends this value at the comma, leaving `{text}`"))
                .with_help(help)
                .with_span(child.span),
        )
    })
}

/// Pairs keys with values, and applies `<<` merges.
fn build_map_entries(children: Vec<Node>, problems: &mut Problems) -> Vec<(Node, Node)> {
    let mut children = children.into_iter();
    let pairs: Vec<_> = std::iter::from_fn(|| children.next().zip(children.next())).collect();
    let explicit_keys: HashSet<&str> = pairs.iter().filter_map(|(key, _)| key.as_scalar()).collect();
    let (mut seen, mut entries) = (HashSet::new(), Vec::new());
    for (key, value) in &pairs {
        let Some(name) = key.as_scalar() else {
            problems.add(Problem::new("a key must be text").with_help("put it in quotes").with_span(key.span));
            continue;
        };
        if key.as_plain_scalar() != Some("<<") {
            if seen.insert(name) {
                entries.push((key.clone(), value.clone()));
            } else {
                problems.add(
                    Problem::new(format!("the key `{name}` is repeated")).with_help("remove one").with_span(key.span),
                );
            }
            continue;
        }
        let merged = if let Value::List(maps) = &*value.value { maps.as_slice() } else { std::slice::from_ref(value) };
        for map in merged {
            let Value::Map(inherited) = &*map.value else {
                problems.add(Problem::new("`<<` merges maps only").with_span(key.span));
                continue;
            };
            for entry in inherited {
                if entry.0.as_scalar().is_some_and(|name| !explicit_keys.contains(name) && seen.insert(name)) {
                    entries.push(entry.clone());
                }
            }
        }
    }
    entries
}
