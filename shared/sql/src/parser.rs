//! Parses SQL text into the AST.
//!
//! The conversion may skip a clause. The tree then prints other text than the input, which rejects the query.

use rulebound_core::{
    Dialect, Error, Reason, Result,
    names::{Name, Relation},
    types::DataType,
};
use rulebound_plan::{Param, Sql, StageIndex};
use sqlparser::{
    ast,
    parser::Parser,
    tokenizer::{Token, Tokenizer},
};

use super::{
    Alias, Collate, Constant, Expr, Function, Infix, Join, Op, Order, Postfix, Select, Source, SqlType,
    is_safe_literal, syntax::get_syntax,
};

/// More than the compiler generates, and within a thread's stack size.
const MAX_DEPTH: usize = 200;
/// A chain of operators is a tree as deep as it is long.
const MAX_CHAIN: usize = 200;

pub fn parse_query(sql: &Sql, dialect: Dialect) -> Result<Select> {
    let parser_dialect = get_syntax(dialect).get_parser_dialect();
    let tokens =
        Tokenizer::new(parser_dialect, &sql.text).tokenize().map_err(|_| build_rejection("text that is not SQL"))?;
    check_nesting(&tokens)?;
    let mut parser = Parser::new(parser_dialect).with_recursion_limit(2 * MAX_DEPTH).with_tokens(tokens);
    let query = parser.parse_query().map_err(|_| build_rejection("something other than a query"))?;
    let select = AstConverter { dialect, params: sql.params.iter() }.convert_query(&query)?;
    if select.to_sql(dialect) != *sql {
        return Err(build_rejection("a clause, comment, spelling or parameter that the compiler does not generate"));
    }
    Ok(select)
}

fn build_rejection(construct: &str) -> Error {
    Reason::SqlRefused.with_message(format!("the plan's SQL contains {construct}"))
}

/// Bounds the depth of the parser's tree before it is built, as even dropping a deep one overflows the stack.
fn check_nesting(tokens: &[Token]) -> Result<()> {
    use sqlparser::keywords::Keyword::{CASE, ELSE, END, LEFT, THEN, WHEN};
    let mut outer_chain_lengths = Vec::new();
    let (mut chain_length, mut outer_length) = (0, 0);
    for token in tokens {
        let keyword = if let Token::Word(word) = token { Some(word.keyword) } else { None };
        match (token, keyword) {
            (Token::LParen, _) | (_, Some(CASE)) => {
                outer_chain_lengths.push(chain_length + 1);
                outer_length += chain_length + 1;
                chain_length = 0;
            }
            (Token::RParen, _) | (_, Some(END)) => {
                chain_length = outer_chain_lengths.pop().ok_or_else(|| build_rejection("unbalanced parentheses"))?;
                outer_length -= chain_length;
            }
            (Token::Comma, _) | (_, Some(WHEN | THEN | ELSE | LEFT)) => chain_length = 0,
            (Token::Whitespace(_), _) => {}
            _ => chain_length += 1,
        }
        if outer_chain_lengths.len() > MAX_DEPTH || chain_length > MAX_CHAIN || outer_length > 10 * MAX_DEPTH {
            return Err(build_rejection("deeper nesting than the compiler generates"));
        }
    }
    Ok(())
}

struct AstConverter<'a> {
    dialect: Dialect,
    params: std::slice::Iter<'a, Param>,
}

fn convert_name(ident: &ast::Ident) -> Result<Name> {
    ident.value.parse().map_err(|_| build_rejection("an invalid name"))
}

fn list_identifiers(name: &ast::ObjectName) -> Vec<&ast::Ident> {
    name.0.iter().filter_map(ast::ObjectNamePart::as_ident).collect()
}

impl AstConverter<'_> {
    fn convert_query(&mut self, query: &ast::Query) -> Result<Select> {
        let ast::SetExpr::Select(select) = &*query.body else {
            return Err(build_rejection("a set operation or a write"));
        };
        let mut projection = Vec::new();
        for item in &select.projection {
            let ast::SelectItem::ExprWithAlias { expr, alias } = item else {
                return Err(build_rejection("an unnamed column"));
            };
            projection.push((self.convert_expr(expr)?, convert_name(alias)?));
        }
        let [from] = select.from.as_slice() else {
            return Err(build_rejection("a query that does not read one relation"));
        };
        let mut converted = Select::new(projection, self.convert_source(&from.relation)?);
        for join in &from.joins {
            let ast::JoinOperator::Left(ast::JoinConstraint::On(on)) = &join.join_operator else {
                return Err(build_rejection("a join other than LEFT JOIN"));
            };
            converted.joins.push(Join { source: self.convert_source(&join.relation)?, on: self.convert_expr(on)? });
        }
        if let ast::GroupByExpr::Expressions(keys, _) = &select.group_by {
            converted.group_by = self.convert_exprs(keys)?;
        }
        converted.active_rows_only = select.selection.is_some();
        converted.is_optimization_fence = query.limit_clause.is_some();
        Ok(converted)
    }

    fn convert_source(&mut self, factor: &ast::TableFactor) -> Result<Source> {
        match factor {
            ast::TableFactor::Derived { subquery, .. } => Ok(Source::Query(Box::new(self.convert_query(subquery)?))),
            ast::TableFactor::Table { name: table, .. } => match list_identifiers(table).as_slice() {
                [schema, table] => {
                    Ok(Source::Relation(Relation { schema: convert_name(schema)?, name: convert_name(table)? }))
                }
                [stage] => {
                    let index = stage.value.strip_prefix("rb_stage_").and_then(|digits| digits.parse().ok());
                    index
                        .map(StageIndex)
                        .map(Source::Stage)
                        .ok_or_else(|| build_rejection("a relation without a schema"))
                }
                _ => Err(build_rejection("a relation in another database")),
            },
            _ => Err(build_rejection("a source that is not a relation")),
        }
    }

    fn convert_exprs<'e>(&mut self, exprs: impl IntoIterator<Item = &'e ast::Expr>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.convert_expr(expr)).collect()
    }

    fn convert_expr(&mut self, mut expr: &ast::Expr) -> Result<Expr> {
        while let ast::Expr::Nested(inner) = expr {
            expr = inner;
        }
        match expr {
            ast::Expr::CompoundIdentifier(parts) => convert_column(parts),
            ast::Expr::Value(value) => self.convert_constant(&value.value).map(Expr::Constant),
            _ => {
                let (op, operands) = convert_operation(expr, self.dialect)
                    .ok_or_else(|| build_rejection("an unlisted function, type or operator"))?;
                Ok(Expr::Apply(op, self.convert_exprs(operands)?))
            }
        }
    }

    fn convert_constant(&mut self, value: &ast::Value) -> Result<Constant> {
        match value {
            ast::Value::Null => Ok(Constant::Null),
            ast::Value::Boolean(value) => Ok(Constant::Bool(*value)),
            ast::Value::Number(digits, false) if digits.bytes().all(|b| b.is_ascii_digit() || b".e-".contains(&b)) => {
                Ok(Constant::Number(digits.clone()))
            }
            ast::Value::SingleQuotedString(text) if is_safe_literal(text, self.dialect) => {
                Ok(Constant::Literal(text.clone()))
            }
            ast::Value::Placeholder(_) => self
                .params
                .next()
                .cloned()
                .map(Constant::Param)
                .ok_or_else(|| build_rejection("more placeholders than parameters")),
            _ => Err(build_rejection("a constant that should be a parameter")),
        }
    }
}

fn convert_column(parts: &[ast::Ident]) -> Result<Expr> {
    let [table, column] = parts else { return Err(build_rejection("a column of an unknown relation")) };
    let join = table.value.strip_prefix('j').and_then(|digits| digits.parse().ok());
    Ok(Expr::Column(join.map_or(Alias::From, Alias::Join), convert_name(column)?))
}

/// An operator and its operands, in the order in which they are written.
fn convert_operation(expr: &ast::Expr, dialect: Dialect) -> Option<(Op, Vec<&ast::Expr>)> {
    use ast::Expr as E;
    let syntax = get_syntax(dialect);
    Some(match expr {
        E::BinaryOp { op, .. } => {
            let infix = Infix::from_keyword(&op.to_string())?;
            let mut operands = Vec::new();
            let mut rest = expr;
            while let E::BinaryOp { left, op: same, right } = rest
                && same == op
            {
                operands.push(&**right);
                rest = left;
            }
            operands.push(rest);
            operands.reverse();
            (syntax.has_text_operators() || !matches!(infix, Infix::Concat | Infix::Matches))
                .then_some((Op::Infix(infix), operands))?
        }
        E::IsNull(x) => (Op::Postfix(Postfix::IsNull), vec![x]),
        E::IsNotNull(x) => (Op::Postfix(Postfix::IsNotNull), vec![x]),
        E::IsTrue(x) => (Op::Postfix(Postfix::IsTrue), vec![x]),
        E::IsNotTrue(x) => (Op::Postfix(Postfix::IsNotTrue), vec![x]),
        E::IsNotFalse(x) => (Op::Postfix(Postfix::IsNotFalse), vec![x]),
        E::UnaryOp { op: ast::UnaryOperator::Not, expr } => (Op::Not, vec![expr]),
        E::UnaryOp { op: ast::UnaryOperator::Minus, expr } => (Op::Negate, vec![expr]),
        E::In { expr, target: ast::InTarget::List(list), .. } => {
            (Op::In, std::iter::once(&**expr).chain(list).collect())
        }
        E::Case { conditions, else_result, .. } => {
            let branches = conditions.iter().flat_map(|when| [&when.condition, &when.result]);
            (Op::Case, branches.chain(else_result.as_deref()).collect())
        }
        E::Cast { expr, data_type, .. } => (Op::Cast(convert_type(&data_type.to_string(), dialect)?), vec![expr]),
        E::Collate { expr, collation } => (Op::Collate(Collate::from_keyword(&collation.to_string())?), vec![expr]),
        E::Convert { expr, .. } if syntax.has_charset_conversion() => (Op::ConvertToUtf8, vec![expr]),
        E::Floor { expr, .. } => (Op::Call(Function::Floor), vec![expr]),
        E::Trim { expr, .. } => (Op::Call(Function::Trim), vec![expr]),
        E::Substring { expr, substring_from, substring_for, .. } => {
            let operands = [Some(expr), substring_from.as_ref(), substring_for.as_ref()];
            (Op::Call(Function::Substr), operands.into_iter().flatten().map(|operand| &**operand).collect())
        }
        E::Function(function) => convert_call(function, dialect)?,
        _ => return None,
    })
}

fn convert_call(function: &ast::Function, dialect: Dialect) -> Option<(Op, Vec<&ast::Expr>)> {
    let ast::FunctionArguments::List(list) = &function.args else { return None };
    let name = function.name.to_string();
    if let Some(ast::WindowType::WindowSpec(window)) = &function.over {
        let order = window.order_by.iter().map(|by| Order {
            descending: by.options.sort == Some(ast::OrderBySort::Desc),
            nulls_first: by.options.nulls_first,
        });
        let op = match name.as_str() {
            "row_number" => Op::RowNumber { partition: window.partition_by.len(), order: order.collect() },
            _ => Op::CountOverPartition,
        };
        return Some((op, window.partition_by.iter().chain(window.order_by.iter().map(|by| &by.expr)).collect()));
    }
    let operands: Vec<&ast::Expr> = list
        .args
        .iter()
        .filter_map(|arg| match arg {
            ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(expr)) => Some(expr),
            _ => None,
        })
        .collect();
    let op = match Function::from_name(&name, dialect)? {
        Function::Count if operands.is_empty() => Op::CountRows,
        Function::Count if list.duplicate_treatment.is_some() => Op::CountDistinct,
        function => Op::Call(function),
    };
    Some((op, operands))
}

fn convert_type(name: &str, dialect: Dialect) -> Option<SqlType> {
    use DataType::*;
    if name.starts_with("DECIMAL") {
        return name.parse().ok().map(SqlType::Of);
    }
    let simple_types =
        [Bigint, Integer, Smallint, Boolean, Double, Text, Date, Time, Timestamp, Timestamptz, Uuid, Json, Binary];
    simple_types
        .into_iter()
        .map(SqlType::Of)
        .chain([SqlType::Numeric, SqlType::Real])
        .find(|ty| ty.get_name(dialect) == name)
}
