//! Errors in a flow or deployment file, and their rendering.

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use rulebound_core::{
    Error, Reason,
    names::{find_closest_name, format_names, sanitize_for_terminal},
};

/// Keeps a response under the message size limit.
const MAX_PROBLEMS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFile {
    pub name: String,
    pub text: String,
}

/// A [`Problem`] located in its file. `line` and `column` count from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub file: String,
    pub line: u32,
    pub column: u32,
    pub message: String,
    pub help: String,
    /// The message with an annotated excerpt, for a terminal.
    pub rendered: String,
}

/// A range of bytes in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problem {
    pub span: Span,
    /// If this text occurs in the span, only it is underlined.
    pub highlight: String,
    pub message: String,
    pub help: String,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// An error caused by one that is already recorded. [`Problems::add`] ignores it.
    pub fn already_reported() -> Self {
        Self::default()
    }

    pub fn unknown_name<'a>(kind: &str, name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        let candidates: Vec<&str> = candidates.into_iter().collect();
        let help = match find_closest_name(name, candidates.iter().copied()) {
            Some(suggestion) => format!("did you mean `{suggestion}`?"),
            None if candidates.is_empty() => format!("no {kind} is declared"),
            None => format!("use one of {}", format_names(candidates.iter().take(50))),
        };
        Self::new(format!("unknown {kind} `{name}`")).with_help(help).with_highlight(name)
    }

    pub fn with_help(self, help: impl Into<String>) -> Self {
        Self { help: help.into(), ..self }
    }

    pub fn with_highlight(self, highlight: impl Into<String>) -> Self {
        Self { highlight: highlight.into(), ..self }
    }

    /// Sets the span, unless one is already set.
    pub fn with_span(self, span: Span) -> Self {
        if self.span == Span::default() { Self { span, ..self } } else { self }
    }
}

impl From<String> for Problem {
    fn from(message: String) -> Self {
        match message.rsplit_once("; ") {
            Some((message, help)) => Self::new(message).with_help(help),
            None => Self::new(message),
        }
    }
}

/// Returns a [`Problem`] with a formatted message and help.
macro_rules! bail_problem {
    ($message:literal) => {
        return Err($crate::diagnostics::Problem::new(format!($message)))
    };
    ($message:literal, $help:literal) => {
        return Err($crate::diagnostics::Problem::new(format!($message)).with_help(format!($help)))
    };
    ($span:expr => $message:literal, $help:literal) => {
        return Err($crate::diagnostics::Problem::new(format!($message)).with_help(format!($help)).with_span($span))
    };
}
pub(crate) use bail_problem;

/// Every problem found in one file.
#[derive(Debug, Default)]
pub struct Problems(Vec<Problem>);

impl Problems {
    pub fn add(&mut self, problem: Problem) {
        if !problem.message.is_empty() && self.0.len() < MAX_PROBLEMS && !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    /// Records the error of `result`, or returns its value.
    pub fn record_result<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.add(problem)).ok()
    }

    /// Returns `value` if no problem was recorded.
    pub fn into_result<T>(self, value: Option<T>) -> Result<T, Self> {
        value.filter(|_| self.0.is_empty()).ok_or(self)
    }

    pub fn into_diagnostics(mut self, file: &SourceFile) -> Vec<Diagnostic> {
        self.0.sort_by_key(|problem| problem.span);
        self.0.iter().map(|problem| build_diagnostic(problem, file)).collect()
    }

    pub fn into_error(self, file: &SourceFile) -> Error {
        let lines = self.into_diagnostics(file).into_iter().map(|diagnostic| {
            let help = if diagnostic.help.is_empty() { diagnostic.help } else { format!("; {}", diagnostic.help) };
            format!("{}:{}:{}: {}{help}", diagnostic.file, diagnostic.line, diagnostic.column, diagnostic.message)
        });
        Reason::InvalidFile.with_message(lines.collect::<Vec<_>>().join("\n"))
    }
}

fn build_diagnostic(problem: &Problem, file: &SourceFile) -> Diagnostic {
    let text = file.text.as_str();
    let (mut start, mut end) =
        (text.floor_char_boundary(problem.span.start), text.floor_char_boundary(problem.span.end));
    let span_text = text.get(start..end).unwrap_or_default();
    if let Some(offset) = find_whole_word(span_text, &problem.highlight) {
        (start, end) = (start + offset, start + offset + problem.highlight.len());
    }
    let line_start = text.get(..start).and_then(|before| before.rfind('\n')).map_or(0, |offset| offset + 1);
    let line_end =
        text.get(start..).and_then(|after| after.find(['\r', '\n'])).map_or(text.len(), |offset| start + offset);
    let line = text.get(..line_start).unwrap_or_default().matches('\n').count() + 1;
    let get_excerpt =
        |from: usize, to: usize| sanitize_for_terminal(&text.get(from..to).unwrap_or_default().replace('\t', " "));
    let before = get_excerpt(line_start, start);
    let underlined = before.len()..before.len() + get_excerpt(start, end.min(line_end)).len();
    let truncate = |text: &str| sanitize_for_terminal(&text.chars().take(1_000).collect::<String>());
    let (name, message, help) = (truncate(&file.name), truncate(&problem.message), truncate(&problem.help));
    let snippet = Snippet::source(get_excerpt(line_start, line_end)).line_start(line).path(&name);
    let mut report =
        Level::ERROR.primary_title(&message).element(snippet.annotation(AnnotationKind::Primary.span(underlined)));
    if !help.is_empty() {
        report = report.element(Level::HELP.message(&help));
    }
    let rendered = Renderer::plain().render(&[report]);
    let to_u32 = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
    Diagnostic { file: name, line: to_u32(line), column: to_u32(before.chars().count() + 1), message, help, rendered }
}

fn find_whole_word(text: &str, word: &str) -> Option<usize> {
    let is_word_char = |c: char| c.is_alphanumeric() || c == '_';
    let is_whole_word = |offset: &usize| {
        let touches_word = |context: Option<&str>, get_adjacent_char: fn(&str) -> Option<char>| {
            context.and_then(get_adjacent_char).is_some_and(is_word_char)
        };
        !word.starts_with(is_word_char)
            || !touches_word(text.get(..*offset), |s| s.chars().last())
                && !touches_word(text.get(offset + word.len()..), |s| s.chars().next())
    };
    text.match_indices(word).map(|(offset, _)| offset).filter(|_| !word.is_empty()).find(is_whole_word)
}
