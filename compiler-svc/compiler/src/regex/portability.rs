//! Proves that the engines find the same match and the same groups.
//!
//! PostgreSQL takes the longest match, and gives each subexpression, from the left, the longest text that it can.
//! MySQL takes the first match that backtracking finds. They agree if, for the whole pattern and for each such
//! subexpression, backtracking always tries a longer match before a shorter one.

use std::collections::{BTreeSet, HashSet};

use rulebound_plan::{
    logical::{CharacterRanges, ExpressionKind, Operation, Pattern, TextFunction, TypedExpression},
    unicode::contains_character,
};

use super::analysis::retain_groups;
use crate::diagnostics::{Problem, bail_problem};

/// Bounds the search to a fraction of a second.
const MAX_SEARCH_STEPS: usize = 3_000_000;
/// PostgreSQL's limit on the count of a repetition.
const MAX_REPEAT: u32 = 255;

/// Rejects an expression if the result of one of its patterns could depend on the engine. The message has a hint.
pub fn check_portability(expression: &TypedExpression) -> Result<(), String> {
    let ExpressionKind::Call(operation, operands) = &expression.kind else { return Ok(()) };
    operands.iter().try_for_each(check_portability)?;
    let result = match operation {
        Operation::Text(TextFunction::Matches(pattern)) => check_syntax(pattern),
        Operation::Text(TextFunction::Extract(pattern, group)) => check_match_choice(pattern, &[*group]),
        Operation::Text(TextFunction::ReplaceMatches(pattern, replacement)) => {
            check_not_empty(pattern).and_then(|()| check_match_choice(pattern, &replacement.list_groups()))
        }
        _ => Ok(()),
    };
    result.map_err(|problem| format!("{}: {}", problem.message, problem.help))
}

/// Rejects the constructs on which the engines disagree even about whether there is a match.
fn check_syntax(pattern: &Pattern) -> Result<(), Problem> {
    pattern.list_children().iter().try_for_each(check_syntax)?;
    match pattern {
        Pattern::Boundary(_) => bail_problem!(
            "the engines disagree on word and line boundaries",
            "write `(^|\\W)` before a word and `(\\W|$)` after it"
        ),
        Pattern::Repeat { min, max, .. } if max.unwrap_or(*min) > MAX_REPEAT => {
            bail_problem!("a repetition count is at most {MAX_REPEAT}", "use `+`, and test the length separately")
        }
        Pattern::Repeat { max, of: child, .. } if child.can_be_empty() && *max != Some(1) => bail_problem!(
            "the pattern repeats something that can be empty",
            "make the inside match at least one character: `(a+)*` for `(a*)*`"
        ),
        _ => Ok(()),
    }
}

fn check_not_empty(pattern: &Pattern) -> Result<(), Problem> {
    if pattern.can_be_empty() {
        bail_problem!(
            "the engines disagree on replacing an empty match",
            "make the pattern match at least one character: `+` for `*`"
        );
    }
    Ok(())
}

/// Rejects a pattern if its match, or one of `used_groups`, could depend on the engine.
fn check_match_choice(pattern: &Pattern, used_groups: &[u32]) -> Result<(), Problem> {
    check_syntax(pattern)?;
    check_greedy(pattern)?;
    let mut step_count = 0;
    check_longest_match_first(pattern, &mut step_count)?;
    check_subexpressions(&retain_groups(pattern, used_groups), used_groups, &mut step_count)
}

fn check_greedy(pattern: &Pattern) -> Result<(), Problem> {
    if matches!(pattern, Pattern::Repeat { greedy: false, .. }) {
        bail_problem!("the engines disagree on lazy repeats", "use a negated class instead: `[^,]*,` for `.*?,`");
    }
    pattern.list_children().iter().try_for_each(check_greedy)
}

fn check_subexpressions(pattern: &Pattern, used_groups: &[u32], step_count: &mut usize) -> Result<(), Problem> {
    let has_used_group =
        |pattern: &Pattern| used_groups.iter().any(|number| *number > 0 && pattern.find_group(*number).is_some());
    match pattern {
        _ if !has_used_group(pattern) => return Ok(()),
        Pattern::Repeat { max, .. } if *max != Some(1) => bail_problem!(
            "the engines disagree on a group inside a repeat",
            "put the group around the repeat: `((?:ab)+)` for `(ab)+`"
        ),
        Pattern::Sequence(children) => {
            // Adjacent children that capture nothing are one subexpression.
            for chunk in children.chunk_by(|left, right| !has_used_group(left) && !has_used_group(right)) {
                check_longest_match_first(&Pattern::Sequence(chunk.to_vec()), step_count)?;
            }
        }
        _ => {}
    }
    pattern.list_children().iter().try_for_each(|child| check_subexpressions(child, used_groups, step_count))
}

enum State<'a> {
    Accept,
    Consume(&'a CharacterRanges, usize),
    /// In priority order.
    Split(Vec<usize>),
    AssertStart(usize),
    AssertEnd(usize),
}

const ACCEPT: usize = 0;

/// A Thompson NFA.
struct Automaton<'a>(Vec<State<'a>>);

/// A backtracking path's state, and whether a path of higher priority has already matched.
type Thread = (usize, bool);

impl<'a> Automaton<'a> {
    fn add_state(&mut self, state: State<'a>) -> usize {
        self.0.push(state);
        self.0.len() - 1
    }

    /// Returns the state that matches `pattern` and continues at `next`.
    fn compile_pattern(&mut self, pattern: &'a Pattern, next: usize) -> usize {
        match pattern {
            Pattern::Class(ranges) => self.add_state(State::Consume(ranges, next)),
            Pattern::Start => self.add_state(State::AssertStart(next)),
            Pattern::End => self.add_state(State::AssertEnd(next)),
            // `check_syntax` has rejected it.
            Pattern::Boundary(_) => next,
            Pattern::Group(_, child) => self.compile_pattern(child, next),
            Pattern::Sequence(children) => {
                children.iter().rev().fold(next, |next, child| self.compile_pattern(child, next))
            }
            Pattern::Alternatives(children) => {
                let entries = children.iter().map(|child| self.compile_pattern(child, next)).collect();
                self.add_state(State::Split(entries))
            }
            Pattern::Repeat { min, max, of: child, .. } => {
                let optional_entry = match max {
                    Some(max) => (*min..*max).fold(next, |later_entry, _| {
                        let child_entry = self.compile_pattern(child, later_entry);
                        self.add_state(State::Split(vec![child_entry, next]))
                    }),
                    None => {
                        let loop_entry = self.add_state(State::Accept);
                        let child_entry = self.compile_pattern(child, loop_entry);
                        if let Some(state) = self.0.get_mut(loop_entry) {
                            *state = State::Split(vec![child_entry, next]);
                        }
                        loop_entry
                    }
                };
                (0..*min).fold(optional_entry, |next, _| self.compile_pattern(child, next))
            }
        }
    }

    /// None if a match is reached only after a shorter one.
    fn compute_epsilon_closure(
        &self,
        threads: &[Thread],
        is_at_start: bool,
        is_at_end: bool,
        step_count: &mut usize,
    ) -> Option<Vec<Thread>> {
        let mut stack: Vec<Thread> = threads.iter().rev().copied().collect();
        let (mut visited, mut closure, mut has_matched) = (HashSet::new(), Vec::new(), false);
        while let Some((state, is_preempted)) = stack.pop() {
            *step_count += 1;
            match self.0.get(state).filter(|_| visited.insert(state)) {
                Some(State::Accept) if is_preempted => return None,
                Some(State::Accept) => has_matched = true,
                Some(State::Consume(..)) => closure.push((state, is_preempted || has_matched)),
                Some(State::Split(targets)) => stack.extend(targets.iter().rev().map(|target| (*target, is_preempted))),
                Some(State::AssertStart(next)) if is_at_start => stack.push((*next, is_preempted)),
                Some(State::AssertEnd(next)) if is_at_end => stack.push((*next, is_preempted)),
                Some(State::AssertStart(_) | State::AssertEnd(_)) | None => {}
            }
        }
        Some(closure)
    }

    fn advance_threads(&self, threads: &[Thread], c: char) -> Vec<Thread> {
        let advanced = threads.iter().filter_map(|(state, is_preempted)| match self.0.get(*state) {
            Some(State::Consume(ranges, next)) if contains_character(ranges, c) => Some((*next, *is_preempted)),
            _ => None,
        });
        advanced.collect()
    }

    /// One representative of each set of characters that no class of the pattern separates.
    fn list_equivalence_classes(&self) -> Vec<char> {
        let classes: BTreeSet<&CharacterRanges> = self
            .0
            .iter()
            .filter_map(|state| if let State::Consume(ranges, _) = state { Some(*ranges) } else { None })
            .collect();
        let get_successor = |c: char| char::from_u32(u32::from(c) + 1).unwrap_or('\u{e000}');
        let boundaries: BTreeSet<char> =
            classes.iter().copied().flatten().flat_map(|(start, end)| [*start, get_successor(*end)]).collect();
        let mut signatures = HashSet::new();
        let get_signature = |c: char| classes.iter().map(|class| contains_character(class, c)).collect::<Vec<_>>();
        boundaries.into_iter().filter(|c| signatures.insert(get_signature(*c))).collect()
    }
}

fn check_longest_match_first(pattern: &Pattern, step_count: &mut usize) -> Result<(), Problem> {
    let mut automaton = Automaton(vec![State::Accept]);
    let initial_threads = vec![(automaton.compile_pattern(pattern, ACCEPT), false)];
    let alphabet = automaton.list_equivalence_classes();
    let mut stack = vec![(initial_threads.clone(), true), (initial_threads, false)];
    let mut visited = HashSet::new();
    while let Some((threads, is_at_start)) = stack.pop() {
        let closure_at_end = automaton.compute_epsilon_closure(&threads, is_at_start, true, step_count);
        let Some(closure) =
            closure_at_end.and(automaton.compute_epsilon_closure(&threads, is_at_start, false, step_count))
        else {
            bail_problem!(
                "the engines could choose different matches of this pattern",
                "put a longer alternative before one that begins it (`ounces|ounce`), and do not let an optional part take the start of the next (`a?(ab)?`)"
            )
        };
        *step_count += closure.len() * alphabet.len();
        if *step_count > MAX_SEARCH_STEPS {
            bail_problem!(
                "the pattern is too complex to prove that the engines agree on it",
                "split it over several steps"
            );
        }
        let successors = alphabet.iter().map(|c| automaton.advance_threads(&closure, *c));
        stack.extend(successors.filter(|threads| visited.insert(threads.clone())).map(|threads| (threads, false)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_match_choice;
    use crate::regex::parse_pattern;

    #[test]
    fn accepts_only_what_the_engines_agree_on() {
        for (pattern, groups, is_portable) in [
            (r"^(\d+(\.\d+)?).*$", &[1][..], true),
            (r"^(.*) ([A-Z]{2})$", &[1, 2], true),
            (r"(?i)\s*(ounces|ounce|oz\.?)", &[], true),
            (r"^\(?(\d{3})\)?[ -]?(\d{3})-?(\d{4})$", &[1, 2, 3], true),
            (r"([\w.+-]+)@([\w-]+(\.[\w-]+)+)", &[2], true),
            (r"([A-Z]{1,2}\d[A-Z\d]?) ?(\d[A-Z]{2})", &[1, 2], true),
            ("a|ab", &[], false),
            ("a?(ab)?c?", &[], false),
            ("a*?[0-9]+", &[], false),
            ("(ab)+", &[1], false),
            ("^(a|ab)(bc|c)$", &[1], false),
            ("^a?((ab)?(b*))$", &[3], false),
        ] {
            assert_eq!(check_match_choice(&parse_pattern(pattern).unwrap(), groups).is_ok(), is_portable, "{pattern}");
        }
    }
}
