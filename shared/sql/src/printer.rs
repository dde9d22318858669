//! Prints the AST as SQL. Every operation is parenthesized, so precedence never matters.

use rulebound_core::Dialect;
use rulebound_plan::{Param, Sql};

use super::{Alias, Constant, Expr, Op, Select, Source, stage, syntax::get_syntax};

/// PostgreSQL has no statistics for a stage, and would guess that `= 0` keeps one row in 200.
pub(super) const IS_ACTIVE_ROW: &str = "s.outcome <= 0";

/// A predicate on a relation's rows that contains one parameter.
pub(super) struct Filter {
    pub prefix: String,
    pub param: Param,
    pub suffix: String,
}

impl Select {
    pub fn to_sql(&self, dialect: Dialect) -> Sql {
        self.to_filtered_sql(dialect, None)
    }

    /// `filter` applies to the first relation that the query reads.
    pub(super) fn to_filtered_sql(&self, dialect: Dialect, filter: Option<Filter>) -> Sql {
        let mut printer = Printer { dialect, filter, operand: None, sql: Sql::default() };
        printer.write_select(self);
        printer.sql
    }
}

impl Expr {
    /// Prints an expression that has no parameters, with the SQL text `operand` for each column reference.
    pub fn render_template(&self, dialect: Dialect, operand: &str) -> String {
        let mut printer = Printer { dialect, filter: None, operand: Some(operand), sql: Sql::default() };
        printer.write_expr(self);
        printer.sql.text
    }
}

struct Printer<'a> {
    dialect: Dialect,
    filter: Option<Filter>,
    operand: Option<&'a str>,
    sql: Sql,
}

impl Printer<'_> {
    fn push(&mut self, text: &str) {
        self.sql.text.push_str(text);
    }

    fn write_select(&mut self, select: &Select) {
        self.push("SELECT ");
        for (index, (expr, name)) in select.projection.iter().enumerate() {
            self.push(if index == 0 { "" } else { ", " });
            self.write_expr(expr);
            self.push(" AS ");
            self.push(&self.dialect.quote_identifier(name));
        }
        self.push("\nFROM ");
        self.write_source(&select.from, Alias::From);
        for (index, join) in select.joins.iter().enumerate() {
            self.push("\nLEFT JOIN ");
            self.write_source(&join.source, Alias::Join(index));
            self.push(" ON ");
            self.write_expr(&join.on);
        }
        if let Some(Filter { prefix, param, suffix }) =
            self.filter.take_if(|_| matches!(select.from, Source::Relation(_)))
        {
            self.push("\nWHERE ");
            self.push(&prefix);
            self.write_param(&param);
            self.push(&suffix);
        }
        if select.active_rows_only {
            self.push("\nWHERE ");
            self.push(IS_ACTIVE_ROW);
        }
        if !select.group_by.is_empty() {
            self.push("\nGROUP BY ");
            self.write_list(&select.group_by, ", ");
        }
        if select.is_optimization_fence {
            self.push(get_syntax(self.dialect).get_optimization_fence());
        }
    }

    fn write_source(&mut self, source: &Source, alias: Alias) {
        match source {
            Source::Relation(relation) => self.push(&self.dialect.quote_relation(relation)),
            Source::Stage(index) => self.push(&stage::get_table_name(*index)),
            Source::Query(select) => {
                self.push("(\n");
                self.write_select(select);
                self.push("\n)");
            }
        }
        self.push(" AS ");
        self.write_alias(alias);
    }

    fn write_alias(&mut self, alias: Alias) {
        match alias {
            Alias::From => self.push("s"),
            Alias::Join(index) => self.push(&format!("j{index}")),
        }
    }

    fn write_list(&mut self, exprs: &[Expr], separator: &str) {
        for (index, expr) in exprs.iter().enumerate() {
            self.push(if index == 0 { "" } else { separator });
            self.write_expr(expr);
        }
    }

    fn write_enclosed(&mut self, prefix: &str, exprs: &[Expr], suffix: &str) {
        self.push(prefix);
        self.write_list(exprs, ", ");
        self.push(suffix);
    }

    fn write_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Column(alias, name) => match self.operand {
                Some(operand) => self.push(operand),
                None => {
                    self.write_alias(*alias);
                    self.push(".");
                    self.push(&self.dialect.quote_identifier(name));
                }
            },
            Expr::Constant(Constant::Null) => self.push("NULL"),
            Expr::Constant(Constant::Bool(value)) => self.push(if *value { "TRUE" } else { "FALSE" }),
            Expr::Constant(Constant::Number(digits)) => self.push(digits),
            Expr::Constant(Constant::Literal(text)) => self.push(&format!("'{}'", text.replace('\\', "\\\\"))),
            Expr::Constant(Constant::Param(param)) => self.write_param(param),
            Expr::Apply(op, operands) => self.write_operation(op, operands),
        }
    }

    fn write_param(&mut self, param: &Param) {
        self.sql.params.push(param.clone());
        self.push(&self.dialect.format_placeholder(self.sql.params.len()));
    }

    fn write_operation(&mut self, op: &Op, operands: &[Expr]) {
        let split_operands = |index: usize| operands.split_at(index.min(operands.len()));
        match op {
            Op::Infix(infix) => {
                self.push("(");
                self.write_list(operands, &format!(" {infix} "));
                self.push(")");
            }
            Op::Postfix(postfix) => self.write_enclosed("(", operands, &format!(" {postfix})")),
            Op::Not => self.write_enclosed("(NOT ", operands, ")"),
            Op::Negate => self.write_enclosed("(- ", operands, ")"),
            Op::In => {
                self.write_enclosed("(", split_operands(1).0, " IN ");
                self.write_enclosed("(", split_operands(1).1, "))");
            }
            Op::Case => {
                self.push("CASE");
                for branch in operands.chunks(2) {
                    self.push(if branch.len() == 2 { " WHEN " } else { " ELSE " });
                    self.write_list(branch, " THEN ");
                }
                self.push(" END");
            }
            Op::Cast(ty) => self.write_enclosed("CAST(", operands, &format!(" AS {})", ty.get_name(self.dialect))),
            Op::Collate(collation) => self.write_enclosed("(", operands, &format!(" COLLATE {collation})")),
            Op::ConvertToUtf8 => self.write_enclosed("CONVERT(", operands, " USING utf8mb4)"),
            Op::Call(function) => {
                // Without a name the text does not parse back to this tree, so the verifier rejects it.
                self.push(get_syntax(self.dialect).get_function_name(*function).unwrap_or(""));
                self.write_enclosed("(", operands, ")");
            }
            Op::CountRows => self.push("count(*)"),
            Op::CountDistinct => self.write_enclosed("count(DISTINCT ", operands, ")"),
            Op::CountOverPartition => self.write_enclosed("count(*) OVER (PARTITION BY ", operands, ")"),
            Op::RowNumber { partition, order } => {
                self.write_enclosed("row_number() OVER (PARTITION BY ", split_operands(*partition).0, "");
                for (index, (expr, order)) in split_operands(*partition).1.iter().zip(order).enumerate() {
                    self.push(if index == 0 { " ORDER BY " } else { ", " });
                    self.write_expr(expr);
                    self.push(if order.descending { " DESC" } else { "" });
                    self.push(order.nulls_first.map_or("", |first| if first { " NULLS FIRST" } else { " NULLS LAST" }));
                }
                self.push(")");
            }
        }
    }
}
