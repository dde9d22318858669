//! Terminal output. Control characters from files, databases and services are never printed raw.

pub mod plans;
pub mod progress;
pub mod rows;
pub mod runs;

use std::io::Write;

use rulebound_core::names::{is_terminal_control, sanitize_for_terminal};

/// Selected by `--json`.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputFormat {
    Json,
    Text,
}

impl OutputFormat {
    pub fn print_result<T: serde::Serialize>(self, result: T, print_text: impl FnOnce(T)) {
        match self {
            Self::Json => print_json(&result),
            Self::Text => print_text(result),
        }
    }
}

/// Ignores a closed pipe, as after `| head`.
pub fn print_stdout(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", sanitize_for_terminal(text.as_ref()));
}

pub fn print_stderr(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "{}", sanitize_for_terminal(text.as_ref()));
}

/// Escapes terminal control characters rather than replacing them, so that the JSON is lossless.
pub fn print_json(value: &impl serde::Serialize) {
    let mut escaped = String::new();
    for c in serde_json::to_string_pretty(value).unwrap_or_default().chars() {
        if is_terminal_control(c) { escaped += &format!("\\u{:04x}", u32::from(c)) } else { escaped.push(c) }
    }
    print_stdout(escaped);
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    print_grid([header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect());
}

pub fn print_grid(mut rows: Vec<Vec<String>>) {
    rows.iter_mut().flatten().for_each(|cell| *cell = cell.replace('\n', "\\n"));
    let get_width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count().min(200)).max();
    let widths: Vec<usize> = (0..).map_while(get_width).collect();
    for row in &rows {
        let line: String = row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        print_stdout(line.trim_end());
    }
}
