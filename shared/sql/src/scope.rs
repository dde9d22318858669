//! The scope check: what a plan's queries may read. The compiler runs it before it saves a plan, and the runner
//! before it executes one.

use std::collections::HashSet;

use rulebound_core::{
    Error, Reason, Result, ensure,
    names::{Label, Name, Relation},
};
use rulebound_plan::{
    Param, PlanRelations, StageIndex,
    documents::{Backend, Contract, Dataset, Effect, Pipeline, Plan, PlanBody, Snapshot, Stage, StageAccounting},
};

use crate::{Alias, Constant, Expr, Function, Infix, Op, Select, Source, parse_query, program::Program, stage};

/// Verifies that the queries of `plan` are in the allowed subset, and read only what `contract` declares. `snapshots`
/// has one entry for each of the plan's relations. Returns the statements that a run executes.
pub fn verify_queries(plan: &Plan, contract: &Contract, snapshots: &[&Snapshot]) -> Result<Program> {
    let snapshots = PlanRelations::from_stored_order(contract, snapshots.iter().copied())?;
    let (datasources, queries): (Vec<_>, Vec<_>) = parse_queries(plan, contract, &snapshots)?.into_iter().unzip();
    let program = Program::build(plan, contract, &snapshots, &queries)?;
    let pipeline = match &plan.body {
        PlanBody::Write(pipeline) => Some(pipeline),
        PlanBody::Check(_) => None,
    };
    let mut checker = ScopeChecker {
        contract,
        pipeline,
        inputs: snapshots.list_inputs().copied().zip(contract.list_inputs()).collect(),
        plan_datasource: &plan.datasource.name,
        query_datasource: &plan.datasource.name,
        query_index: 0,
        allows_keyed_hash: plan.is_format_1(),
        read_relations: Vec::new(),
        read_stages: Vec::new(),
    };
    for (index, (query, datasource)) in queries.iter().zip(datasources).enumerate() {
        (checker.query_index, checker.query_datasource) = (index, datasource);
        match plan.backend {
            Backend::Arrow => checker.check_scan(query)?,
            Backend::Pushdown => {
                let expected_columns: Vec<Name> = match &plan.body {
                    PlanBody::Check(checks) => (0..=checks.len()).map(stage::get_value_column).collect(),
                    PlanBody::Write(pipeline) => {
                        pipeline.stages.get(index).into_iter().flat_map(list_column_names).collect()
                    }
                };
                let has_expected_columns = checker.check_select(query)? == expected_columns;
                ensure!(has_expected_columns, SqlRefused, "query {index} returns other columns than the plan declares");
            }
        }
    }
    for stage in pipeline.iter().flat_map(|pipeline| &pipeline.stages) {
        if let Some(accounting) = &stage.accounting {
            check_accounting(accounting, &list_column_names(stage), contract)?;
        }
    }
    let counts_result = |pipeline: &Pipeline| {
        let accounting = pipeline.stages.last().and_then(|stage| stage.accounting.as_ref());
        accounting.is_some_and(|accounting| accounting.lookup.is_none())
    };
    ensure!(pipeline.is_none_or(counts_result), SqlRefused, "the plan writes rows that it does not count");
    Ok(program)
}

fn check_accounting(accounting: &StageAccounting, columns: &[Name], contract: &Contract) -> Result<()> {
    let has_window_value = accounting.window_value.as_ref().is_none_or(|name| columns.contains(name));
    ensure!(has_window_value, SqlRefused, "the plan's `window_value` is not a column of its stage");
    let quarantines = accounting.outcomes.iter().any(|outcome| outcome.effect == Effect::Quarantine);
    ensure!(
        !quarantines || contract.output.as_ref().is_some_and(|output| output.quarantines),
        SqlRefused,
        "the plan quarantines rows, and its rule does not"
    );
    Ok(())
}

/// Returns each query with the datasource in which it runs.
fn parse_queries<'a>(
    plan: &'a Plan,
    contract: &Contract,
    snapshots: &PlanRelations<&'a Snapshot>,
) -> Result<Vec<(&'a Label, Select)>> {
    let get_datasource = |(index, Stage { import, accounting, columns }): (usize, &Stage)| {
        let Some(input) = import else { return Ok(&plan.datasource) };
        let is_incremental =
            StageIndex::from_usize(index) == stage::INCREMENTAL_SOURCE && contract.get_incremental().is_some();
        let is_loadable = accounting.is_none() && columns.iter().all(|column| column.ty.is_some());
        let datasource = snapshots.get_input(*input).copied().map(|snapshot| &snapshot.datasource);
        datasource
            .filter(|datasource| is_loadable && (is_incremental || datasource.name != plan.datasource.name))
            .ok_or_else(|| build_rejection(&format!("has an invalid import of input {input} in stage {index}")))
    };
    let datasources = match (plan.backend, &plan.body) {
        (Backend::Arrow, _) => snapshots.list_inputs().map(|snapshot| &snapshot.datasource).collect(),
        (Backend::Pushdown, PlanBody::Check(_)) => vec![&plan.datasource],
        (Backend::Pushdown, PlanBody::Write(pipeline)) => {
            pipeline.stages.iter().enumerate().map(get_datasource).collect::<Result<_>>()?
        }
    };
    let (expected, actual) = (datasources.len(), plan.queries.len());
    ensure!(expected == actual, SqlRefused, "the plan has {actual} queries, expected {expected}");
    let queries = datasources.into_iter().zip(&plan.queries);
    queries.map(|(datasource, sql)| Ok((&datasource.name, parse_query(sql, datasource.dialect)?))).collect()
}

fn build_rejection(violation: &str) -> Error {
    Reason::SqlRefused.with_message(format!("the plan {violation}"))
}

fn list_column_names(stage: &Stage) -> Vec<Name> {
    stage.columns.iter().map(|column| column.name.clone()).collect()
}

struct ScopeChecker<'a> {
    contract: &'a Contract,
    /// None for a quality rule.
    pipeline: Option<&'a Pipeline>,
    /// Each may be read once.
    inputs: Vec<(&'a Snapshot, &'a Dataset)>,
    /// The datasource that has the stages.
    plan_datasource: &'a Label,
    /// The datasource and index of the query being checked.
    query_datasource: &'a Label,
    query_index: usize,
    allows_keyed_hash: bool,
    read_relations: Vec<(&'a Label, Relation)>,
    read_stages: Vec<StageIndex>,
}

impl ScopeChecker<'_> {
    /// A scan returns one row for each row of its own input. Its program checks the names of its columns.
    fn check_scan(&self, select: &Select) -> Result<()> {
        let is_row_by_row = select.joins.is_empty() && select.group_by.is_empty() && !select.active_rows_only;
        ensure!(is_row_by_row, SqlRefused, "the plan's scan of input {} joins or drops rows", self.query_index);
        let columns = match (&select.from, self.inputs.get(self.query_index)) {
            (Source::Query(inner), _) => {
                self.check_scan(inner)?;
                inner.projection.iter().map(|(_, name)| name.clone()).collect()
            }
            (Source::Relation(relation), Some((snapshot, dataset))) if snapshot.relation == *relation => {
                dataset.columns.iter().map(|field| field.name.clone()).collect()
            }
            (Source::Relation(relation), _) => {
                return Err(build_rejection(&format!("reads `{relation}`, which it does not attest")));
            }
            (Source::Stage(index), _) => return Err(build_rejection(&format!("reads stage {index} in a scan"))),
        };
        let tables = [columns];
        select.projection.iter().try_for_each(|(expr, _)| self.check_expr(expr, &tables, false))
    }

    /// Returns the names of the query's columns.
    fn check_select(&mut self, select: &Select) -> Result<Vec<Name>> {
        let mut tables = vec![HashSet::from_iter(self.check_source(&select.from)?)];
        for (index, join) in select.joins.iter().enumerate() {
            let keys = join.get_left_keys(index).ok_or_else(|| build_rejection("has a join that is not on keys"))?;
            // A join must not duplicate rows. The runner counts the duplicate keys of a lookup's stage, and grouping
            // keys are unique.
            let has_unique_keys = match (&join.source, self.pipeline) {
                (Source::Stage(stage), Some(pipeline)) => pipeline
                    .stages
                    .get(stage.as_usize())
                    .and_then(|stage| stage.accounting.as_ref())
                    .is_some_and(|accounting| accounting.lookup.is_some()),
                (Source::Query(right), None) => {
                    right.group_by.len() == keys.len() && right.projection.len() == keys.len()
                }
                (Source::Relation(_), _) | (Source::Stage(_), None) | (Source::Query(_), Some(_)) => false,
            };
            ensure!(has_unique_keys, SqlRefused, "the plan joins something other than a lookup");
            tables.push(HashSet::from_iter(self.check_source(&join.source)?));
            self.check_expr(&join.on, &tables, false)?;
        }
        let is_grouped = !select.group_by.is_empty();
        let counts_groups = self.pipeline.is_none_or(|pipeline| {
            let next_accounting =
                pipeline.stages.iter().skip(self.query_index).find_map(|stage| stage.accounting.as_ref());
            matches!(select.from, Source::Stage(_))
                && select.active_rows_only
                && next_accounting.is_some_and(|accounting| accounting.grouped_by.is_some())
        });
        ensure!(
            if is_grouped { counts_groups } else { !select.active_rows_only },
            SqlRefused,
            "the plan drops rows without counting them"
        );
        for expr in select.projection.iter().map(|(expr, _)| expr).chain(&select.group_by) {
            self.check_expr(expr, &tables, is_grouped || self.pipeline.is_none())?;
        }
        Ok(select.projection.iter().map(|(_, name)| name.clone()).collect())
    }

    /// Returns the names of the columns that the query may read from `source`.
    fn check_source(&mut self, source: &Source) -> Result<Vec<Name>> {
        match source {
            Source::Query(select) => self.check_select(select),
            Source::Stage(index) => {
                let earlier_stage =
                    self.pipeline.and_then(|pipeline| pipeline.stages.get(..self.query_index)?.get(index.as_usize()));
                let stage = earlier_stage
                    .filter(|_| self.query_datasource == self.plan_datasource && !self.read_stages.contains(index))
                    .ok_or_else(|| {
                        build_rejection(&format!("reads stage {index} twice, or where it does not exist"))
                    })?;
                self.read_stages.push(*index);
                Ok(list_column_names(stage))
            }
            Source::Relation(relation) => {
                let table = (self.query_datasource, relation.clone());
                let is_bound = |(snapshot, _): &&(&Snapshot, _)| {
                    snapshot.datasource.name == *self.query_datasource && snapshot.relation == *relation
                };
                let datasets: Vec<&Dataset> =
                    self.inputs.iter().filter(is_bound).map(|(_, dataset)| *dataset).collect();
                ensure!(
                    self.read_relations.iter().filter(|earlier| **earlier == table).count() < datasets.len(),
                    SqlRefused,
                    "the plan reads `{relation}`, which it does not attest or has read already"
                );
                self.read_relations.push(table);
                Ok(datasets.iter().flat_map(|dataset| &dataset.columns).map(|field| field.name.clone()).collect())
            }
        }
    }

    /// `tables` has the columns of the `FROM` source, then those of each join.
    fn check_expr(&self, expr: &Expr, tables: &[HashSet<Name>], allows_aggregates: bool) -> Result<()> {
        match expr {
            Expr::Column(alias, name) => {
                let columns = match alias {
                    Alias::From => tables.first(),
                    Alias::Join(index) => tables.iter().skip(1).nth(*index),
                };
                ensure!(
                    columns.is_some_and(|columns| columns.contains(name)),
                    SqlRefused,
                    "the plan reads `{name}`, which its rule does not declare"
                );
            }
            Expr::Constant(Constant::Param(Param::Named(name))) => {
                ensure!(
                    self.contract.parameters.iter().any(|parameter| parameter.name == *name),
                    SqlRefused,
                    "the plan uses the parameter `{name}`, which its rule does not declare"
                );
            }
            // Only format 1 has the padded keys, and only inside a keyed hash in the target's datasource.
            Expr::Constant(Constant::Param(Param::MaskInnerKey | Param::MaskOuterKey)) => {
                return Err(build_rejection("exposes the masking key"));
            }
            Expr::Constant(_) => {}
            Expr::Apply(op, operands) => {
                ensure!(
                    allows_aggregates || !op.is_aggregate(),
                    SqlRefused,
                    "the plan merges rows without counting them"
                );
                let message = match_keyed_hash(op, operands)
                    .filter(|_| self.allows_keyed_hash && self.query_datasource == self.plan_datasource);
                for operand in message.unwrap_or(operands) {
                    self.check_expr(operand, tables, allows_aggregates)?;
                }
            }
        }
        Ok(())
    }
}

/// Matches the SHA-256 of a masking key followed by a message, and returns the parts of the message.
fn match_keyed_hash<'a>(op: &Op, operands: &'a [Expr]) -> Option<&'a [Expr]> {
    let is_constant = |expr: &Expr| matches!(expr, Expr::Constant(Constant::Literal(_) | Constant::Number(_)));
    let (
        Op::Call(Function::Sha256),
        [Expr::Apply(Op::Infix(Infix::Concat) | Op::Call(Function::Concat), parts), hash_options @ ..],
    ) = (op, operands)
    else {
        return None;
    };
    let (Expr::Apply(Op::Call(Function::Unhex), unhex_operands), message) = parts.split_first()? else { return None };
    let (mut key, unhex_options) = unhex_operands.split_first()?;
    if let Expr::Apply(Op::Cast(_), cast_operands) = key {
        key = cast_operands.first()?;
    }
    let is_key = matches!(key, Expr::Constant(Constant::Param(Param::MaskInnerKey | Param::MaskOuterKey)));
    (is_key && hash_options.iter().chain(unhex_options).all(is_constant)).then_some(message)
}
