//! Reads an expression. Its text can come from a model file, so only the graph goes any further.

use std::fmt::Display;

use super::graph::{Graph, Id, Op};
use crate::{Error, Result};

pub const MAX_INPUTS: usize = 8;
const MAX_LENGTH: usize = 4096;
const MAX_NESTING: usize = 64;

#[rustfmt::skip]
const FUNCTIONS: [(&str, Op, usize); 25] = [
    ("abs", Op::Abs, 1), ("sqrt", Op::Sqrt, 1), ("rsqrt", Op::Rsqrt, 1), ("exp", Op::Exp, 1),
    ("expm1", Op::Expm1, 1), ("log", Op::Log, 1), ("log1p", Op::Log1p, 1), ("sin", Op::Sin, 1),
    ("cos", Op::Cos, 1), ("tanh", Op::Tanh, 1), ("sigmoid", Op::Sigmoid, 1), ("erf", Op::Erf, 1),
    ("relu", Op::Relu, 1), ("pow", Op::Pow, 2), ("min", Op::Min, 2), ("max", Op::Max, 2),
    ("where", Op::Where, 3), ("clamp", Op::Clamp, 3), ("floor", Op::Floor, 1), ("round", Op::Round, 1),
    ("sign", Op::Sign, 1), ("softplus", Op::Softplus, 1), ("atan2", Op::Atan2, 2),
    ("silu", Op::Sigmoid, 1), ("gelu", Op::Erf, 1),
];

/// The flag swaps the two sides.
#[rustfmt::skip]
const COMPARISONS: [(&str, (Op, bool)); 6] = [
    ("<=", (Op::AtMost, false)), (">=", (Op::AtMost, true)), ("==", (Op::Equal, false)),
    ("!=", (Op::Unequal, false)), ("<", (Op::Less, false)), (">", (Op::Less, true)),
];

struct Parser<'a> {
    text: &'a str,
    at: usize,
    nesting: usize,
    inputs: usize,
    graph: Graph,
}

/// The graph, and the node of the result.
pub fn parse(text: &str, inputs: usize) -> Result<(Graph, Id)> {
    let mut parser = Parser { text, at: 0, nesting: 0, inputs, graph: Graph::default() };
    if let Some((at, _)) = text.char_indices().nth(MAX_LENGTH) {
        return Err(Parser { at, ..parser }.error(format_args!("at most {MAX_LENGTH} characters")));
    }
    let root = parser.comparison()?;
    if parser.rest().is_empty() {
        Ok((parser.graph, root))
    } else {
        Err(parser.error("an operator or the end"))
    }
}

impl<'a> Parser<'a> {
    /// What follows the next spaces.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_ascii_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    /// A name, a number with whatever sticks to it, or else one character.
    fn token(&self) -> &'a str {
        let rest = &self.text[self.at..];
        let is_number = rest.starts_with(|c: char| c.is_ascii_digit() || c == '.');
        let belongs = |&(i, c): &(usize, char)| {
            let is_exponent_sign = matches!(c, '+' | '-') && rest[..i].ends_with(['e', 'E']);
            c.is_ascii_alphanumeric() || c == '_' || (is_number && (c == '.' || is_exponent_sign))
        };
        let length = rest.char_indices().take_while(belongs).count();
        &rest[..length.max(rest.chars().next().map_or(0, char::len_utf8))]
    }

    fn error(&self, expected: impl Display) -> Error {
        const AROUND: usize = 30;
        let column = self.text[..self.at].chars().count();
        let shown = self.text.chars().skip(column.saturating_sub(AROUND)).take(2 * AROUND);
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        let token: String = self.token().chars().take(AROUND).flat_map(char::escape_debug).collect();
        let got = if token.is_empty() { "the end".into() } else { format!("`{token}`") };
        let pointer = " ".repeat(column.min(AROUND));
        Error::argument(
            "expression",
            expected,
            format_args!("{got} at column {}\n  {shown}\n  {pointer}^", column + 1),
        )
    }

    fn take<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        let rest = self.rest();
        let (symbol, meaning) = choices.iter().find(|(symbol, _)| rest.starts_with(symbol))?;
        self.at += symbol.len();
        Some(*meaning)
    }

    fn expect(&mut self, symbol: &str, why: impl Display) -> Result<()> {
        self.take(&[(symbol, ())]).ok_or_else(|| self.error(format_args!("`{symbol}`{why}")))
    }

    fn nested(&mut self, read: fn(&mut Self) -> Result<Id>) -> Result<Id> {
        if self.nesting == MAX_NESTING {
            self.rest();
            return Err(self.error(format_args!("nesting of at most {MAX_NESTING}")));
        }
        self.nesting += 1;
        let node = read(self);
        self.nesting -= 1;
        node
    }

    fn comparison(&mut self) -> Result<Id> {
        let left = self.sum()?;
        let Some((op, swapped)) = self.take(&COMPARISONS) else { return Ok(left) };
        let right = self.sum()?;
        // `a < b < c` means one thing in Python and another in C.
        if COMPARISONS.iter().any(|(symbol, _)| self.rest().starts_with(symbol)) {
            return Err(self.error("parentheses between two comparisons"));
        }
        Ok(self.graph.add(op, &if swapped { [right, left] } else { [left, right] }))
    }

    fn chain(&mut self, operators: [(&str, Op); 2], operand: fn(&mut Self) -> Result<Id>) -> Result<Id> {
        let mut left = operand(self)?;
        while let Some(op) = self.take(&operators) {
            let right = operand(self)?;
            left = self.graph.add(op, &[left, right]);
        }
        Ok(left)
    }

    fn sum(&mut self) -> Result<Id> {
        self.chain([("+", Op::Add), ("-", Op::Sub)], |parser| {
            parser.chain([("*", Op::Mul), ("/", Op::Div)], Self::operand)
        })
    }

    /// `silu` and `gelu` multiply their argument by a gate that is made from `op`.
    fn call(&mut self, name: &str, op: Op, arguments: &[Id]) -> Id {
        let (graph, x) = (&mut self.graph, arguments[0]);
        let gate = match name {
            "silu" => graph.add(op, &[x]),
            "gelu" => {
                let [scale, one, half] =
                    [std::f64::consts::FRAC_1_SQRT_2, 1.0, 0.5].map(|value| graph.number(value));
                let scaled = graph.add(Op::Mul, &[x, scale]);
                let erf = graph.add(op, &[scaled]);
                let sum = graph.add(Op::Add, &[erf, one]);
                graph.add(Op::Mul, &[sum, half])
            }
            _ => return graph.add(op, arguments),
        };
        graph.add(Op::Mul, &[x, gate])
    }

    fn operand(&mut self) -> Result<Id> {
        if let Some(op) = self.take(&[("-", Op::Neg)]) {
            let operand = self.nested(Self::operand)?;
            return Ok(self.graph.add(op, &[operand]));
        }
        if self.take(&[("(", ())]).is_some() {
            let inner = self.nested(Self::comparison)?;
            return self.expect(")", "").map(|()| inner);
        }
        let token = self.token();
        if let Some(&(name, op, count)) = FUNCTIONS.iter().find(|function| function.0 == token) {
            self.at += token.len();
            let why = format!(", since `{name}` takes {count} argument{}", if count > 1 { "s" } else { "" });
            let mut arguments = vec![];
            for symbol in ["(", ",", ","].into_iter().take(count) {
                self.expect(symbol, &why)?;
                arguments.push(self.nested(Self::comparison)?);
            }
            return self.expect(")", &why).map(|()| self.call(name, op, &arguments));
        }
        let node = match token.as_bytes() {
            &[letter @ b'a'..=b'h'] if usize::from(letter - b'a') < self.inputs => {
                self.graph.add(Op::Input((letter - b'a').into()), &[])
            }
            [b'a'..=b'h'] => {
                return Err(self.error(format_args!("one of the {} inputs that were given", self.inputs)));
            }
            [b'0'..=b'9' | b'.', ..] => {
                let value = token.parse().ok().filter(|value: &f64| value.is_finite());
                self.graph.number(value.ok_or_else(|| self.error("a finite number"))?)
            }
            _ => return Err(self.error("a number, an input from `a` to `h`, a known function or `(`")),
        };
        self.at += token.len();
        Ok(node)
    }
}
