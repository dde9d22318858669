//! A term together with the conditions under which a row has no value for it.

use rulebound_plan::documents::Cause;

use super::graph::Term;

#[derive(Clone)]
pub struct FallibleTerm<'g> {
    /// Unspecified in a row that fails.
    pub term: Term<'g>,
    /// In order. The first true condition gives the row's cause.
    pub failures: Vec<(Term<'g>, Cause)>,
}

impl<'g> From<Term<'g>> for FallibleTerm<'g> {
    fn from(term: Term<'g>) -> Self {
        Self { term, failures: Vec::new() }
    }
}

impl<'g> FallibleTerm<'g> {
    /// Fails where `term` is NULL although no input is.
    pub fn failing_on_null(term: Term<'g>, inputs: &[Term<'g>], cause: Cause) -> Self {
        let failed =
            term.graph.conjunction([term.is_null()].into_iter().chain(inputs.iter().map(|input| input.is_not_null())));
        Self::from(term).with_failure(failed, cause)
    }

    pub fn with_failure(mut self, condition: Term<'g>, cause: Cause) -> Self {
        self.failures.push((condition, cause));
        self
    }

    /// Prepends the failures of its operands.
    pub fn with_prior_failures(mut self, earlier: impl IntoIterator<Item = (Term<'g>, Cause)>) -> Self {
        self.failures = earlier.into_iter().chain(self.failures).collect();
        self
    }

    pub fn and_then(self, next: impl FnOnce(Term<'g>) -> Self) -> Self {
        next(self.term).with_prior_failures(self.failures)
    }

    /// Its failures, restricted to the rows in which `is_needed` is true.
    pub fn list_failures_if(&self, is_needed: impl Fn() -> Term<'g>) -> Vec<(Term<'g>, Cause)> {
        let same_cause_chunks = self.failures.chunk_by(|left, right| left.1 == right.1);
        same_cause_chunks
            .filter_map(|chunk| {
                Some((
                    self.term.graph.disjunction(chunk.iter().map(|(failed, _)| *failed)).and(is_needed()),
                    chunk.first()?.1,
                ))
            })
            .collect()
    }

    pub fn build_failure_condition(&self) -> Option<Term<'g>> {
        (!self.failures.is_empty())
            .then(|| self.term.graph.disjunction(self.failures.iter().map(|(failed, _)| *failed)))
    }

    pub fn null_on_failure(&self) -> Term<'g> {
        self.build_failure_condition().map_or(self.term, |failed| self.term.null_unless(failed.is_not_true()))
    }
}
