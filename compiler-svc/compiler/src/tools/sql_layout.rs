//! Indents and wraps printed SQL for display.

const MAX_LINE_WIDTH: usize = 110;

/// Changes only whitespace outside quotes.
pub fn format_sql(sql: &str) -> String {
    let mut lines = Vec::new();
    let mut depth = 0;
    // The printer starts a line at each clause and each subquery.
    for line in sql.lines() {
        depth -= usize::from(line.starts_with(')') && depth > 0);
        wrap_line(line.trim(), depth, &mut lines);
        depth += usize::from(line.ends_with('('));
    }
    lines.join("\n")
}

/// Wraps a long line at its outermost commas or keywords.
fn wrap_line(line: &str, indent: usize, lines: &mut Vec<String>) {
    let breaks =
        if 2 * indent + line.len() > MAX_LINE_WIDTH && indent < 20 { find_outermost_breaks(line) } else { Vec::new() };
    if breaks.is_empty() {
        return lines.push("  ".repeat(indent) + line);
    }
    let starts = std::iter::once(0).chain(breaks.iter().copied());
    for (start, end) in starts.zip(breaks.iter().copied().chain([line.len()])) {
        wrap_line(line.get(start..end).unwrap_or_default().trim(), indent + usize::from(start > 0), lines);
    }
}

fn find_outermost_breaks(line: &str) -> Vec<usize> {
    let (mut quote, mut depth, mut candidates) = (None, 0_i32, Vec::new());
    for (offset, c) in line.char_indices() {
        let (before, rest) = line.split_at(offset);
        let starts_with_any = |words: &[&str]| words.iter().any(|word| rest.starts_with(word));
        match (quote, c) {
            (Some(open), _) => quote = Some(open).filter(|open| *open != c),
            (None, '\'' | '"' | '`') => quote = Some(c),
            (None, '(') => depth += 1,
            (None, ')') => depth -= 1,
            _ if starts_with_any(&["CASE "]) => depth += 1,
            _ if starts_with_any(&[" END"]) => depth -= 1,
            _ if starts_with_any(&[" FROM ", " WHERE ", " ORDER BY "]) && !before.ends_with("DISTINCT") => {
                candidates.push((depth, 0, offset))
            }
            _ if starts_with_any(&[" WHEN ", " ELSE "]) || c == ' ' && before.ends_with(',') => {
                candidates.push((depth, 1, offset))
            }
            _ if starts_with_any(&[" THEN "]) => candidates.push((depth, 2, offset)),
            _ if starts_with_any(&[" AND ", " OR "]) => candidates.push((depth, 3, offset)),
            _ => {}
        }
    }
    let outermost = candidates.iter().map(|(depth, priority, _)| (*depth, *priority)).min();
    candidates
        .into_iter()
        .filter(|(depth, priority, _)| Some((*depth, *priority)) == outermost)
        .map(|(.., offset)| offset)
        .collect()
}
