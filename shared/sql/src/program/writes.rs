//! The statements that make the target agree with the result, by writing only the difference.
//!
//! There is no `ON CONFLICT` or `ON DUPLICATE KEY`. Rows are matched on the exact key and the others are inserted, so a
//! conflict on another index, or under a case-insensitive collation, fails the run and never merges two rows.

use rulebound_core::{Dialect, Reason, Result, names::Name, types::DataType};
use rulebound_plan::{
    Param, StageIndex,
    documents::{Output, Partition, Snapshot, Strategy},
};

use super::{
    ListedStatement, Precondition, Purpose, Statement, build_row_count,
    columns::{TargetColumn, join_columns},
    statement::StatementBuilder,
    tables::{CHANGES_TABLE, PARTITIONS_TABLE, REMOVED_TABLE},
};
use crate::{
    printer::IS_ACTIVE_ROW,
    stage,
    syntax::{JoinedUpdate, get_syntax, join_sql},
};

pub struct WriteProgram {
    /// Selects 0 if the target is empty, and otherwise 1.
    pub probe_target: Statement,
    /// Collects the partitions of the result, which the other statements of `partition: {by}` read.
    pub find_partitions: Option<Statement>,
    /// The only write to an empty target.
    pub insert_all: Statement,
    /// Affects one row for each row to insert or update. None for a target without a key.
    pub find_changes: Option<Statement>,
    /// Affects no row if there is nothing to delete. None unless the strategy deletes.
    pub find_removed: Option<Statement>,
    /// Counts the target rows that the strategy may delete. None unless it deletes.
    pub count_scope: Option<Statement>,
    pub delete: Option<Statement>,
    /// Delete the rows with a NULL in their key, which `find_removed` does not find. Only a rebuild can have any.
    pub delete_null_keys: Vec<Statement>,
    pub update: Option<Statement>,
    pub insert: Statement,
    pub read_back: ReadBack,
}

/// Statements that count the target rows which differ from the result after the writes.
pub enum ReadBack {
    WholeResult(Vec<Statement>),
    /// For `deduplication_key`, where existing rows may differ from the result.
    InsertedRows {
        after_insert_all: Statement,
        after_insert: Statement,
    },
}

impl WriteProgram {
    pub(super) fn list_statements(&self) -> Vec<ListedStatement> {
        let mut statements = Vec::new();
        let mut add = |precondition, added: Vec<&Statement>| {
            statements.extend(added.into_iter().map(|statement| ListedStatement::new(statement, precondition)));
        };
        add(Precondition::Always, [&self.probe_target].into_iter().chain(&self.find_partitions).collect());
        add(Precondition::TargetEmpty, vec![&self.insert_all]);
        let diff = self.find_changes.iter().chain(&self.find_removed).chain(&self.count_scope);
        let writes = self.delete.iter().chain(&self.delete_null_keys).chain(&self.update).chain([&self.insert]);
        add(Precondition::TargetNotEmpty, diff.chain(writes).collect());
        match &self.read_back {
            ReadBack::WholeResult(counts) => add(Precondition::TargetMayAlterRows, counts.iter().collect()),
            ReadBack::InsertedRows { after_insert_all, after_insert } => {
                add(Precondition::TargetEmpty, vec![after_insert_all]);
                add(Precondition::TargetNotEmpty, vec![after_insert]);
            }
        }
        statements
    }
}

/// The target rows that a strategy may delete.
#[derive(Clone)]
pub(super) enum DeleteScope {
    WholeTable,
    /// Rows that agree with some row of the result in these columns.
    Partitions(Vec<TargetColumn>),
    Window {
        column: Box<TargetColumn>,
        bounds: [Param; 2],
    },
}

impl DeleteScope {
    pub(super) fn list_columns(&self) -> &[TargetColumn] {
        match self {
            Self::WholeTable => &[],
            Self::Partitions(columns) => columns,
            Self::Window { column, .. } => std::slice::from_ref(column),
        }
    }
}

/// Builds the statements that compare the result (`s`) with the target (`t`).
#[derive(Clone)]
pub struct TargetWriter {
    pub(super) dialect: Dialect,
    pub(super) strategy: Strategy,
    pub(super) columns: Vec<TargetColumn>,
    pub(super) key: Vec<TargetColumn>,
    pub(super) scope: DeleteScope,
    /// Quoted.
    pub(super) target_table: String,
    pub(super) result_table: String,
}

impl TargetWriter {
    pub(super) fn new(result_stage: StageIndex, output: &Output, target: &Snapshot) -> Result<Self> {
        let (dialect, dataset) = (target.datasource.dialect, &output.dataset);
        let build_error =
            |name: &Name| Reason::AttestationMismatch.with_message(format!("the target has no column `{name}`"));
        let columns = dataset.columns.iter().enumerate().map(|(index, field)| {
            let physical = target.schema.find_column(&field.name).ok_or_else(|| build_error(&field.name))?;
            Ok(TargetColumn { dialect, index, ty: field.ty.without_length(), physical: physical.clone() })
        });
        let columns: Vec<TargetColumn> = columns.collect::<Result<_>>()?;
        let find_column = |name: &Name| {
            columns.iter().find(|column| column.physical.name == *name).cloned().ok_or_else(|| build_error(name))
        };
        let scope = match &output.partition {
            None => DeleteScope::WholeTable,
            Some(Partition::InBatch(names)) => {
                DeleteScope::Partitions(names.iter().map(find_column).collect::<Result<_>>()?)
            }
            Some(Partition::Window { column, from, to }) => DeleteScope::Window {
                column: Box::new(find_column(column)?),
                bounds: [from, to].map(|name| Param::Named(name.clone())),
            },
        };
        Ok(Self {
            dialect,
            strategy: output.strategy,
            key: dataset.key.iter().map(find_column).collect::<Result<_>>()?,
            columns,
            scope,
            target_table: dialect.quote_relation(&target.relation),
            result_table: stage::get_table_name(result_stage),
        })
    }

    /// Returns a writer that makes the whole target equal to the result, whatever the rule's strategy.
    pub fn to_rebuild(&self) -> Self {
        Self { strategy: Strategy::Replace, scope: DeleteScope::WholeTable, ..self.clone() }
    }

    pub fn get_strategy(&self) -> Strategy {
        self.strategy
    }

    pub fn writes_instants(&self) -> bool {
        self.columns.iter().any(TargetColumn::stores_instants)
    }

    pub fn build_program(&self) -> WriteProgram {
        let probe = format!("SELECT count(*) FROM (SELECT 1 FROM {} LIMIT 1) AS probe", self.target_table);
        let count_result_mismatches = self.build_count_mismatches(&self.result_table, IS_ACTIVE_ROW);
        let upsert = WriteProgram {
            probe_target: Statement::from_text(Purpose::ProbeTarget, probe),
            find_partitions: self.build_find_partitions(),
            insert_all: self.build_insert(&self.result_table, IS_ACTIVE_ROW),
            find_changes: Some(self.build_find_changes(&self.build_is_new_or_changed())),
            find_removed: None,
            count_scope: None,
            delete: None,
            delete_null_keys: Vec::new(),
            update: self.build_update(),
            insert: self.build_insert(CHANGES_TABLE, "s.is_new"),
            read_back: ReadBack::WholeResult(vec![count_result_mismatches.clone()]),
        };
        match self.strategy {
            Strategy::Upsert => upsert,
            Strategy::DeduplicationKey => WriteProgram {
                find_changes: Some(self.build_find_changes(&self.build_is_new())),
                update: None,
                read_back: ReadBack::InsertedRows {
                    after_insert_all: count_result_mismatches,
                    after_insert: self.build_count_mismatches(CHANGES_TABLE, "s.is_new"),
                },
                ..upsert
            },
            Strategy::Replace | Strategy::PartitionReplace if self.key.is_empty() => self.build_keyless_replace(upsert),
            Strategy::Replace | Strategy::PartitionReplace => self.build_keyed_replace(upsert, count_result_mismatches),
        }
    }

    /// The delete takes two statements, because only a query can hash-join the unindexed stage on MySQL.
    fn build_keyed_replace(&self, upsert: WriteProgram, count_result_mismatches: Statement) -> WriteProgram {
        let (syntax, target) = (get_syntax(self.dialect), &self.target_table);
        // Without `coalesce`, MySQL would copy the column's default, which may name other columns.
        let keys = join_columns(&self.key, ", ", |column| {
            format!("coalesce({}) AS {}", column.build_indexed_value(), column.get_stage_name())
        });
        let find_removed = self.build_statement(Purpose::FindRemoved, |builder| {
            format!(
                "{}SELECT {keys} {}",
                self.build_create_table_as(REMOVED_TABLE, &[]),
                self.build_removed_rows_clause(builder)
            )
        });
        let join_condition = join_columns(&self.key, " AND ", |column| {
            format!("{} = {}", column.build_indexed_value(), column.build_staged_value("s"))
        });
        let delete_null_keys = self.key.iter().filter(|column| column.physical.nullable).map(|column| {
            Statement::from_text(Purpose::Delete, format!("DELETE FROM {target} WHERE {} IS NULL", column.quote_name()))
        });
        let count_removed = self.build_statement(Purpose::CountMismatches, |builder| {
            format!("SELECT {} {}", build_row_count(self.dialect), self.build_removed_rows_clause(builder))
        });
        WriteProgram {
            find_removed: Some(find_removed),
            count_scope: Some(self.build_count_scope()),
            delete: Some(Statement::from_text(
                Purpose::Delete,
                syntax.build_joined_delete(target, REMOVED_TABLE, &join_condition),
            )),
            delete_null_keys: delete_null_keys.collect(),
            read_back: ReadBack::WholeResult(vec![count_result_mismatches, count_removed]),
            ..upsert
        }
    }

    /// Compares the rows as multisets. If the target has another number of copies of a row, all copies are replaced.
    fn build_keyless_replace(&self, upsert: WriteProgram) -> WriteProgram {
        let (syntax, result, target) = (get_syntax(self.dialect), &self.result_table, &self.target_table);
        let staged_digest = self.hash_columns(TargetColumn::build_staged_digest_input);
        let stored_digest = self.hash_columns(TargetColumn::build_stored_digest_input);
        let select_differences = |builder: &mut StatementBuilder| {
            format!(
                "SELECT digest FROM (SELECT {staged_digest} AS digest, 1 AS copies FROM {result} AS s WHERE {IS_ACTIVE_ROW}\n\
                 UNION ALL SELECT {stored_digest}, -1 FROM {target} AS t WHERE {}) AS sides GROUP BY digest HAVING sum(copies) <> 0",
                self.build_is_in_scope(builder)
            )
        };
        let create =
            syntax.build_create_table_as(CHANGES_TABLE, &[("digest".into(), DataType::Varchar(64))], Some("digest"));
        let is_changed = format!("IN (SELECT digest FROM {CHANGES_TABLE})");
        let delete = self.build_statement(Purpose::Delete, |builder| {
            syntax
                .build_delete(target, &format!("{} AND {stored_digest} {is_changed}", self.build_is_in_scope(builder)))
        });
        let count_differences = self.build_statement(Purpose::CountMismatches, |builder| {
            format!("SELECT {} FROM ({}) AS uneven", build_row_count(self.dialect), select_differences(builder))
        });
        WriteProgram {
            find_changes: None,
            find_removed: Some(
                self.build_statement(Purpose::FindRemoved, |builder| create + &select_differences(builder)),
            ),
            count_scope: Some(self.build_count_scope()),
            delete: Some(delete),
            update: None,
            insert: self.build_insert(result, &format!("{IS_ACTIVE_ROW} AND {staged_digest} {is_changed}")),
            read_back: ReadBack::WholeResult(vec![count_differences]),
            ..upsert
        }
    }

    /// For `partition: {by}`, selects the net removed rows and the stored rows of each partition that loses more than
    /// `min_row_count` rows.
    pub fn build_find_shrinking_partitions(&self, min_row_count: u64) -> Option<Statement> {
        let DeleteScope::Partitions(columns) = &self.scope else { return None };
        let list_values = |build_value: fn(&TargetColumn) -> String| {
            join_columns(columns, ", ", |column| {
                format!("{} AS {}", column.normalize_value(&build_value(column)), column.get_stage_name())
            })
        };
        Some(self.build_statement(Purpose::CountScope, |builder| {
            format!(
                "SELECT sum(removed), sum(existing) FROM (SELECT {}, 1 AS removed, 1 AS existing FROM {} AS t WHERE {}\n\
                 UNION ALL SELECT {}, -1, 0 FROM {} AS s WHERE {IS_ACTIVE_ROW}) AS sides \
                 GROUP BY {} HAVING sum(removed) > {min_row_count}",
                list_values(TargetColumn::build_stored_value),
                self.target_table,
                self.build_is_in_scope(builder),
                list_values(TargetColumn::build_expected_value),
                self.result_table,
                join_columns(columns, ", ", |column| column.get_stage_name().to_string()),
            )
        }))
    }

    /// Counts the target rows that have a value in one of `column_names`, and that the run would not rewrite.
    pub fn build_count_stale_masks(&self, column_names: &[Name]) -> Statement {
        let columns = || self.columns.iter().filter(|column| column_names.contains(&column.physical.name));
        let has_value = join_columns(columns(), " OR ", |column| format!("t.{} IS NOT NULL", column.quote_name()));
        let (mut conditions, mut join) = (vec![format!("({has_value})")], String::new());
        if !self.key.is_empty() {
            join = format!(
                " LEFT JOIN {} AS s ON {IS_ACTIVE_ROW} AND {}",
                self.result_table,
                self.build_hash_join_condition()
            );
            conditions.push(match self.strategy {
                Strategy::DeduplicationKey => {
                    format!(
                        "(s.outcome IS NULL OR {})",
                        join_columns(columns(), " OR ", TargetColumn::build_is_changed)
                    )
                }
                Strategy::Upsert | Strategy::Replace | Strategy::PartitionReplace => "s.outcome IS NULL".into(),
            });
        }
        self.build_statement(Purpose::CountStaleMasks, |builder| {
            if self.strategy.can_delete() {
                conditions.push(format!("({}) IS NOT TRUE", self.build_is_in_scope(builder)));
            }
            let (row_count, target) = (build_row_count(self.dialect), &self.target_table);
            format!("SELECT {row_count} FROM {target} AS t{join} WHERE {}", conditions.join(" AND "))
        })
    }

    pub(super) fn build_statement(
        &self,
        purpose: Purpose,
        build_text: impl FnOnce(&mut StatementBuilder) -> String,
    ) -> Statement {
        let mut builder = StatementBuilder::new(self.dialect);
        let text = build_text(&mut builder);
        builder.finish(purpose, text)
    }

    fn build_find_partitions(&self) -> Option<Statement> {
        let DeleteScope::Partitions(columns) = &self.scope else { return None };
        let text = format!(
            "{}SELECT DISTINCT {} FROM {} AS s WHERE {IS_ACTIVE_ROW}",
            self.build_create_table_as(PARTITIONS_TABLE, columns),
            join_columns(columns, ", ", |column| column.build_staged_value("s")),
            self.result_table
        );
        Some(Statement::from_text(Purpose::FindRemoved, text))
    }

    fn build_count_scope(&self) -> Statement {
        self.build_statement(Purpose::CountScope, |builder| {
            let (row_count, target) = (build_row_count(self.dialect), &self.target_table);
            format!("SELECT {row_count} FROM {target} AS t WHERE {}", self.build_is_in_scope(builder))
        })
    }

    fn build_find_changes(&self, needs_write: &str) -> Statement {
        let text = format!(
            "{}SELECT {}, ({}) AS is_new\nFROM {} AS s LEFT JOIN {} AS t ON {}\nWHERE {IS_ACTIVE_ROW} AND ({needs_write})",
            self.build_create_table_as(CHANGES_TABLE, &self.columns),
            join_columns(&self.columns, ", ", |column| column.build_staged_value("s")),
            self.build_is_new(),
            self.result_table,
            self.target_table,
            self.build_index_join_condition(),
        );
        Statement::from_text(Purpose::FindChanges, text)
    }

    /// Returns none if every column is in the key.
    fn build_update(&self) -> Option<Statement> {
        let assignments: Vec<_> =
            self.list_value_columns().map(|column| (column.quote_name(), column.build_written_value("s"))).collect();
        let update = JoinedUpdate {
            table: &self.target_table,
            table_alias: "t",
            source: &format!("{CHANGES_TABLE} AS s"),
            join_condition: &self.build_index_join_condition(),
            source_filter: "NOT s.is_new",
            assignments: &assignments,
        };
        (!assignments.is_empty())
            .then(|| Statement::from_text(Purpose::Update, get_syntax(self.dialect).build_joined_update(&update)))
    }

    fn build_insert(&self, table: &str, condition: &str) -> Statement {
        let has_identity = self.key.iter().any(|column| column.physical.is_always_identity);
        let overriding = if has_identity { " OVERRIDING SYSTEM VALUE" } else { "" };
        let text = format!(
            "INSERT INTO {} ({}){overriding}\nSELECT {} FROM {table} AS s WHERE {condition}",
            self.target_table,
            join_columns(&self.columns, ", ", TargetColumn::quote_name),
            join_columns(&self.columns, ", ", |column| column.build_written_value("s")),
        );
        Statement::from_text(Purpose::Insert, text)
    }

    fn build_count_mismatches(&self, table: &str, condition: &str) -> Statement {
        let text = format!(
            "SELECT count(*) FROM {table} AS s LEFT JOIN {} AS t ON {}\nWHERE {condition} AND ({})",
            self.target_table,
            self.build_index_join_condition(),
            self.build_is_new_or_changed(),
        );
        Statement::from_text(Purpose::CountMismatches, text)
    }

    fn build_create_table_as(&self, table: &str, columns: &[TargetColumn]) -> String {
        let definitions: Vec<_> = columns.iter().map(TargetColumn::get_temporary_definition).collect();
        get_syntax(self.dialect).build_create_table_as(table, &definitions, None)
    }

    fn list_value_columns(&self) -> impl Iterator<Item = &TargetColumn> {
        self.columns.iter().filter(|column| self.key.iter().all(|key| key.index != column.index))
    }

    /// Key equality in a form that can use the target's index.
    pub(super) fn build_index_join_condition(&self) -> String {
        join_columns(&self.key, " AND ", |column| column.build_indexed_equality("s"))
    }

    /// Key equality in a form that allows a hash join.
    fn build_hash_join_condition(&self) -> String {
        join_columns(&self.key, " AND ", |column| {
            format!("{} = {}", column.build_stored_value(), column.build_staged_value("s"))
        })
    }

    /// After a left join with the target, whether the row has no match.
    pub(super) fn build_is_new(&self) -> String {
        join_columns(self.key.first(), "", |column| format!("t.{} IS NULL", column.quote_name()))
    }

    pub(super) fn build_is_new_or_changed(&self) -> String {
        let is_changed = self.list_value_columns().map(TargetColumn::build_is_changed);
        join_sql([self.build_is_new()].into_iter().chain(is_changed), " OR ")
    }

    pub(super) fn build_is_in_scope(&self, builder: &mut StatementBuilder) -> String {
        match &self.scope {
            DeleteScope::WholeTable => "TRUE".into(),
            DeleteScope::Partitions(columns) => {
                let is_same_partition = join_columns(columns, " AND ", |column| column.build_indexed_equality("p"));
                format!("EXISTS (SELECT 1 FROM {PARTITIONS_TABLE} AS p WHERE {is_same_partition})")
            }
            DeleteScope::Window { column, bounds } => {
                let [from, to] = bounds.clone().map(|bound| {
                    if column.stores_instants() {
                        get_syntax(self.dialect).convert_bound_from_utc(&builder.bind_typed(bound, DataType::Timestamp))
                    } else {
                        builder.bind_typed(bound, column.ty)
                    }
                });
                format!("{0} >= {from} AND {0} < {to}", column.build_stored_value())
            }
        }
    }

    /// The `FROM` and `WHERE` clauses for the target rows in scope whose key is not in the result.
    pub(super) fn build_removed_rows_clause(&self, builder: &mut StatementBuilder) -> String {
        format!(
            "FROM {} AS t LEFT JOIN {} AS s ON {IS_ACTIVE_ROW} AND {}\nWHERE s.outcome IS NULL AND {}",
            self.target_table,
            self.result_table,
            self.build_hash_join_condition(),
            self.build_is_in_scope(builder),
        )
    }

    pub(super) fn build_row_digest(&self, build_value: fn(&TargetColumn) -> String) -> String {
        self.hash_columns(|column| column.normalize_value(&build_value(column)))
    }

    fn hash_columns(&self, build_value: impl Fn(&TargetColumn) -> String) -> String {
        let syntax = get_syntax(self.dialect);
        syntax.build_sha256(&syntax.build_row_text(&join_columns(&self.columns, ", ", build_value)))
    }
}
