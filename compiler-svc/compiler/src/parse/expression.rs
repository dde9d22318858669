//! Parses expressions with sqlparser, and converts its AST to the language's subset.

use rulebound_core::{
    limits::{MAX_EXPRESSION_BYTES, MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_TOKENS, MAX_MAPPINGS},
    types::DataType,
};
use rulebound_plan::logical::Direction;
use sqlparser::{
    ast::{self, BinaryOperator as Binary, Expr, UnaryOperator as Unary},
    dialect::Dialect,
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{Token, Tokenizer, Whitespace},
};

use crate::diagnostics::{Problem, bail_problem};

#[derive(Clone, Debug, PartialEq)]
pub enum UntypedExpression {
    Column(String),
    Parameter(String),
    Number(String),
    Text(String),
    Boolean(bool),
    Null,
    Cast(Box<UntypedExpression>, DataType),
    /// A function or operator, by name. The operands of `case` are alternating conditions and results, then the `else`.
    Call(String, Vec<UntypedExpression>),
}

pub fn parse_expression(text: &str) -> Result<UntypedExpression, Problem> {
    parse_tokens(tokenize(text)?)
}

/// Parses `EXPRESSION [asc | desc] [nulls first | nulls last]`.
pub fn parse_ordering(text: &str) -> Result<(UntypedExpression, Direction), Problem> {
    let mut tokens = tokenize(text)?;
    let mut strip_suffix = |words: &[&str]| {
        let is_word = |(token, word): (&Token, &&str)| token.to_string().eq_ignore_ascii_case(word);
        let is_present = tokens.len() > words.len() && tokens.iter().rev().zip(words.iter().rev()).all(is_word);
        tokens.truncate(tokens.len() - if is_present { words.len() } else { 0 });
        is_present
    };
    let nulls_first = !strip_suffix(&["nulls", "last"]) && strip_suffix(&["nulls", "first"]);
    let descending = !strip_suffix(&["asc"]) && strip_suffix(&["desc"]);
    Ok((parse_tokens(tokens)?, Direction { descending, nulls_first }))
}

#[derive(Debug)]
struct RuleDialect;

impl Dialect for RuleDialect {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_'
    }

    fn is_delimited_identifier_start(&self, c: char) -> bool {
        c == '"'
    }

    /// Otherwise the parser retries each failed `case` or `cast` as a name, which takes exponential time.
    fn is_reserved_for_identifier(&self, _: Keyword) -> bool {
        true
    }
}

/// Every other SQL keyword is an identifier here, so that a column can be named `user` or `year`.
const KEYWORDS: [Keyword; 18] = {
    use Keyword::*;
    [AND, OR, NOT, IN, BETWEEN, IS, NULL, DISTINCT, FROM, CASE, WHEN, THEN, ELSE, END, CAST, AS, TRUE, FALSE]
};

fn tokenize(text: &str) -> Result<Vec<Token>, Problem> {
    if text.len() > MAX_EXPRESSION_BYTES {
        bail_problem!(
            "the expression is longer than the limit of {MAX_EXPRESSION_BYTES} bytes",
            "split it over several steps"
        );
    }
    let raw_tokens =
        Tokenizer::new(&RuleDialect, text).tokenize().map_err(|error| build_syntax_error(&error.message))?;
    if let Some(date) = raw_tokens.windows(5).find_map(find_unquoted_date) {
        bail_problem!(
            "without quotes, {date} is a subtraction",
            "write '{date}' for the date, or put spaces around each `-`"
        );
    }
    let (mut tokens, mut token_count) = (Vec::new(), 0);
    for token in raw_tokens {
        let token = match (token, tokens.last()) {
            (Token::Whitespace(Whitespace::Space | Whitespace::Newline | Whitespace::Tab), _) => continue,
            (Token::Whitespace(_), _) => {
                bail_problem!(
                    "an expression cannot contain an SQL comment",
                    "write a YAML comment, with `#`, on a line before the step"
                )
            }
            (Token::Char('‘' | '’' | '“' | '”'), _) => {
                bail_problem!("the expression contains a curly quote", "type ' for text")
            }
            (Token::Word(word), Some(Token::Colon)) => {
                tokens.pop();
                Token::Placeholder(word.value)
            }
            (Token::Word(word), _) if matches!(word.keyword, Keyword::LIKE | Keyword::ILIKE) => {
                bail_problem!("the language has no `like`", "use `starts_with`, `ends_with` or `matches`")
            }
            (Token::Word(mut word), _) if !KEYWORDS.contains(&word.keyword) => {
                word.keyword = Keyword::NoKeyword;
                Token::Word(word)
            }
            (other, _) => other,
        };
        token_count += usize::from(!matches!(token, Token::Comma | Token::Number(..) | Token::SingleQuotedString(_)));
        tokens.push(token);
    }
    if token_count > MAX_EXPRESSION_TOKENS || tokens.len() > 2 * MAX_MAPPINGS + MAX_EXPRESSION_TOKENS {
        bail_problem!(
            "the expression exceeds the limit of {MAX_EXPRESSION_TOKENS} tokens, or {MAX_MAPPINGS} values",
            "split it over several steps"
        );
    }
    Ok(tokens)
}

fn find_unquoted_date(tokens: &[Token]) -> Option<String> {
    use Token::{Minus, Number};
    let [Number(a, _), Minus, Number(b, _), Minus, Number(c, _)] = tokens else { return None };
    matches!([a.len(), b.len(), c.len()], [4, 1 | 2, 1 | 2] | [1 | 2, 1 | 2, 4]).then(|| format!("{a}-{b}-{c}"))
}

fn build_syntax_error(cause: &str) -> Problem {
    Problem::new(format!("cannot read this expression: {}", cause.replacen("Expected:", "expected", 1)))
        .with_help("text goes in single quotes, and a name with spaces or a keyword's spelling in double quotes")
}

fn build_depth_error() -> Problem {
    Problem::new(format!("the expression is deeper than the limit of {MAX_EXPRESSION_DEPTH} levels"))
        .with_help("split it over several steps")
}

fn parse_tokens(tokens: Vec<Token>) -> Result<UntypedExpression, Problem> {
    let mut parser = Parser::new(&RuleDialect).with_recursion_limit(MAX_EXPRESSION_DEPTH).with_tokens(tokens);
    let expr = parser.parse_expr().map_err(|error| match error {
        ParserError::RecursionLimitExceeded => build_depth_error(),
        ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => build_syntax_error(&cause),
    })?;
    match parser.peek_token().token {
        Token::EOF => convert_expression(&expr, 0),
        unexpected => {
            Err(build_syntax_error(&format!("unexpected `{unexpected}`")).with_highlight(unexpected.to_string()))
        }
    }
}

fn convert_expression(expr: &Expr, depth: usize) -> Result<UntypedExpression, Problem> {
    if depth > MAX_EXPRESSION_DEPTH {
        return Err(build_depth_error());
    }
    let build_call = |name: &str, operands: Vec<&Expr>| {
        let operands = operands.into_iter().map(|operand| convert_expression(operand, depth + 1));
        Ok::<_, Problem>(UntypedExpression::Call(name.into(), operands.collect::<Result<_, _>>()?))
    };
    let (negated, expression) = match expr {
        Expr::Nested(inner) => return convert_expression(inner, depth + 1),
        Expr::Identifier(name) => return Ok(UntypedExpression::Column(name.value.clone())),
        Expr::Value(value) => return convert_literal(&value.value),
        Expr::Cast { kind: ast::CastKind::Cast | ast::CastKind::DoubleColon, expr, data_type, format: None } => {
            return Ok(UntypedExpression::Cast(
                Box::new(convert_expression(expr, depth + 1)?),
                data_type.to_string().parse()?,
            ));
        }
        Expr::UnaryOp { op: Unary::Minus, expr } => match convert_expression(expr, depth + 1)? {
            UntypedExpression::Number(digits) if !digits.starts_with('-') => {
                (false, UntypedExpression::Number(format!("-{digits}")))
            }
            operand => (false, UntypedExpression::Call("unary -".into(), vec![operand])),
        },
        Expr::UnaryOp { op: Unary::Not, expr } => (true, convert_expression(expr, depth + 1)?),
        Expr::BinaryOp { op: Binary::Divide, .. } => {
            let help = "write `divide(a, b, scale)`, which rounds half away from zero";
            return Err(Problem::new("the engines disagree on `/`").with_help(help).with_highlight("/"));
        }
        Expr::BinaryOp { op: op @ (Binary::And | Binary::Or | Binary::StringConcat), .. } => {
            (false, build_call(&op.to_string().to_lowercase(), flatten_operator_chain(expr, op))?)
        }
        Expr::BinaryOp { left, op, right } => (false, build_call(&op.to_string(), vec![left, right])?),
        Expr::IsNull(x) | Expr::IsNotNull(x) => (matches!(expr, Expr::IsNotNull(_)), build_call("is null", vec![x])?),
        Expr::IsTrue(x) | Expr::IsNotTrue(x) => (matches!(expr, Expr::IsNotTrue(_)), build_call("is true", vec![x])?),
        Expr::IsFalse(x) | Expr::IsNotFalse(x) => (
            matches!(expr, Expr::IsNotFalse(_)),
            UntypedExpression::Call("is true".into(), vec![build_call("not", vec![x])?]),
        ),
        Expr::IsDistinctFrom(a, b) | Expr::IsNotDistinctFrom(a, b) => {
            (matches!(expr, Expr::IsNotDistinctFrom(..)), build_call("is distinct from", vec![a, b])?)
        }
        Expr::In { expr, target: ast::InTarget::List(list), negated, global: false } => {
            (*negated, build_call("in", std::iter::once(&**expr).chain(list).collect())?)
        }
        Expr::Between { expr, negated, low, high } => (*negated, build_call("between", vec![expr, low, high])?),
        Expr::Case { operand, conditions, else_result, .. } => {
            let branches = conditions.iter().flat_map(|when| [&when.condition, &when.result]);
            let operands = operand.as_deref().into_iter().chain(branches).chain(else_result.as_deref());
            (false, build_call(if operand.is_some() { "case of" } else { "case" }, operands.collect())?)
        }
        Expr::Function(function) => {
            let (name, arguments) = split_function_call(function).ok_or_else(|| build_unsupported_error(expr))?;
            (false, build_call(&name, arguments)?)
        }
        _ => return Err(build_unsupported_error(expr)),
    };
    Ok(if negated { UntypedExpression::Call("not".into(), vec![expression]) } else { expression })
}

fn build_unsupported_error(construct: &impl ToString) -> Problem {
    let text: String = construct.to_string().chars().take(60).collect();
    Problem::new(format!("`{text}` is not part of the rule language"))
        .with_help("see the list of operators and functions")
        .with_highlight(text)
}

fn flatten_operator_chain<'a>(mut rest: &'a Expr, op: &Binary) -> Vec<&'a Expr> {
    let mut operands = Vec::new();
    while let Expr::BinaryOp { left, op: next_op, right } = rest
        && next_op == op
    {
        operands.push(&**right);
        rest = left;
    }
    operands.push(rest);
    operands.reverse();
    operands
}

fn convert_literal(value: &ast::Value) -> Result<UntypedExpression, Problem> {
    Ok(match value {
        ast::Value::Number(digits, false) => UntypedExpression::Number(digits.clone()),
        ast::Value::SingleQuotedString(text) => UntypedExpression::Text(text.clone()),
        ast::Value::Boolean(value) => UntypedExpression::Boolean(*value),
        ast::Value::Null => UntypedExpression::Null,
        ast::Value::Placeholder(name) => UntypedExpression::Parameter(name.clone()),
        other => return Err(build_unsupported_error(other)),
    })
}

fn split_function_call(function: &ast::Function) -> Option<(String, Vec<&Expr>)> {
    let ast::Function {
        name,
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        args: ast::FunctionArguments::List(list),
        within_group,
        filter: None,
        null_treatment: None,
        over: None,
    } = function
    else {
        return None;
    };
    let name = name.to_string().to_lowercase();
    let mut arguments = Vec::new();
    for argument in &list.args {
        match argument {
            ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(expr)) => arguments.push(expr),
            ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Wildcard) if name == "count" && list.args.len() == 1 => {}
            _ => return None,
        }
    }
    let name = match list.duplicate_treatment {
        Some(ast::DuplicateTreatment::Distinct) if name == "count" => "count distinct".into(),
        Some(_) => return None,
        None => name,
    };
    (within_group.is_empty() && list.clauses.is_empty()).then_some((name, arguments))
}
