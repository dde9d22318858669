//! The target of one run.

use rulebound_core::names::Relation;
use rulebound_sql::program::{TargetWriter, WriteProgram};

use super::arguments::RunArguments;
use crate::verify::WriteRule;

pub struct WriteTarget<'a> {
    pub rule: WriteRule<'a>,
    pub relation: &'a Relation,
    /// Its strategy is `replace` in a rebuild, and otherwise the rule's.
    pub writer: TargetWriter,
    pub program: WriteProgram,
}

impl<'a> WriteTarget<'a> {
    pub fn new(rule: WriteRule<'a>, arguments: &RunArguments) -> Self {
        let writer = if arguments.rebuild { rule.program.target.to_rebuild() } else { rule.program.target.clone() };
        Self { rule, relation: &rule.target.relation, program: writer.build_program(), writer }
    }
}
