//! Works out the value of tokens by recursive descent, in one pass.

use std::f64::consts::{E, PI};

use num_complex::Complex64;

use crate::{
    lex::{CLOSE_MATRIX, CLOSE_SET, MODULO, OPEN_MATRIX, OPEN_SET, OR, ROW, Token},
    number::Number,
    samples::Samples,
    value::{Quantity, Value},
    words,
};

const DEEPEST: usize = 24;
/// A decimal with this many places, and as many significant digits, may be a rounded value.
const ROUNDED_PLACES: usize = 6;

/// None if the tokens are not all one value.
pub fn value(tokens: &[Token]) -> Option<Value> {
    let read = |plus_minus| {
        let rest = tokens.iter().rev().cloned().collect();
        let mut parser = Parser { rest, plus_minus, depth: 0, is_in_function: false, is_in_bars: false };
        parser.list().filter(|_| parser.rest.is_empty())
    };
    if !tokens.contains(&Token::Symbol('±')) {
        return read('+');
    }
    let items = |value| match value {
        Value::List(items) | Value::Set(items) => items,
        _ => vec![value],
    };
    Some(Value::set([read('+')?, read('-')?].into_iter().flat_map(items).collect()))
}

struct Parser {
    /// Last token first.
    rest: Vec<Token>,
    /// What `±` stands for.
    plus_minus: char,
    depth: usize,
    /// Where degrees are an angle, and not only a unit.
    is_in_function: bool,
    /// Where `|` closes.
    is_in_bars: bool,
}

impl Parser {
    fn eat_any(&mut self, symbols: &[char]) -> Option<char> {
        let &Token::Symbol(symbol) = self.rest.last()? else { return None };
        self.rest.pop_if(|_| symbols.contains(&symbol)).map(|_| symbol)
    }

    fn eat(&mut self, symbol: char) -> bool {
        self.eat_any(&[symbol]).is_some()
    }

    fn word(&mut self) -> Option<String> {
        match self.rest.pop_if(|token| matches!(token, Token::Word(_)))? {
            Token::Word(word) => Some(word),
            _ => None,
        }
    }

    fn until(&mut self, close: char) -> Option<Value> {
        self.list().filter(|_| self.eat(close))
    }

    fn list(&mut self) -> Option<Value> {
        let (mut items, mut has_alternatives) = (vec![self.relation()?], false);
        while let Some(separator) = self.eat_any(&[',', OR]) {
            has_alternatives |= separator == OR;
            items.push(self.relation()?);
        }
        Some(if has_alternatives || items.len() == 1 { Value::set(items) } else { Value::List(items) })
    }

    fn relation(&mut self) -> Option<Value> {
        let (mut sides, mut signs) = (vec![self.ratio()?], Vec::new());
        while let Some(sign) = self.eat_any(&['=', '≈', '<', '≤', '>', '≥']) {
            let side = self.ratio()?;
            // In `1/3 ≈ 0.33`, the exact value counts.
            if sign != '≈' || !sides.last()?.is_constant() {
                sides.push(side);
                signs.push(if sign == '≈' { '=' } else { sign });
            }
        }
        if signs.iter().all(|&sign| sign == '=') {
            let right = sides.pop()?;
            return Some(if sides.is_empty() { right } else { Value::equation(sides.swap_remove(0), right) });
        }
        if signs.iter().all(|sign| matches!(sign, '>' | '≥')) {
            sides.reverse();
            signs.reverse();
        } else if !signs.iter().all(|sign| matches!(sign, '<' | '≤')) {
            return None;
        }
        inequality(&sides, &signs.iter().map(|sign| matches!(sign, '≤' | '≥')).collect::<Vec<_>>())
    }

    fn ratio(&mut self) -> Option<Value> {
        let mut terms = vec![self.measure()?];
        while self.eat(':') {
            terms.push(self.measure()?);
        }
        if terms.len() == 1 { terms.pop() } else { Some(Value::Tuple([':'; 2], terms)) }
    }

    /// A sum, and the words after it: `3 million`, `5 cm^2`, `18 eggs`.
    fn measure(&mut self) -> Option<Value> {
        let mut value = self.sum()?;
        if let Value::Quantity(quantity) = &mut value {
            if self.eat(MODULO) {
                quantity.unit = Some(format!("mod {}", self.script()?));
            }
            // Only the first word: `5 cm squared` is an area.
            if matches!(&self.rest[..], [.., Token::Word(word)] if words::alters(word)) {
                return None;
            }
            while let Some(word) = self.word() {
                if let Some(exponent) = words::scale(&word) {
                    quantity.samples = quantity.samples.map(|number| number.shifted(exponent));
                }
                quantity.unit = quantity.unit.take().or(words::unit(&word).map(String::from));
                if self.eat('^') {
                    self.argument()?;
                }
                if let [.., Token::Word(_), Token::Symbol('/' | '*' | '-')] = self.rest[..] {
                    self.rest.pop();
                }
            }
        }
        Some(value)
    }

    /// Whether a sign that comes next is a minus.
    fn sign(&mut self) -> Option<bool> {
        Some(match self.eat_any(&['+', '-', '±', '∓'])? {
            '±' => self.plus_minus == '-',
            '∓' => self.plus_minus == '+',
            sign => sign == '-',
        })
    }

    fn sum(&mut self) -> Option<Value> {
        let mut sum = self.signed(Self::product)?;
        while let Some(is_minus) = self.sign() {
            sum = combine(&sum, &self.signed(Self::product)?, if is_minus { Number::sub } else { Number::add })?;
        }
        Some(sum)
    }

    fn signed(&mut self, operand: fn(&mut Self) -> Option<Value>) -> Option<Value> {
        if self.sign() != Some(true) {
            return operand(self);
        }
        let Value::Quantity(mut quantity) = operand(self)? else { return None };
        (quantity.samples, quantity.is_variable) = (quantity.samples.map(Number::neg), false);
        Some(Value::Quantity(quantity))
    }

    fn product(&mut self) -> Option<Value> {
        let mut product = self.power()?;
        loop {
            product = match self.eat_any(&['*', '/']) {
                Some('*') => combine(&product, &self.signed(Self::power)?, Number::mul)?,
                Some(_) => combine(&product, &self.signed(Self::power)?, Number::div)?,
                None if self.is_at_factor() => combine(&product, &self.power()?, Number::mul)?,
                None => return Some(product),
            };
        }
    }

    /// Whether what comes next multiplies without a sign. A number does not: `2 3` is two candidates, and not six.
    fn is_at_factor(&self) -> bool {
        match self.rest.last() {
            Some(Token::Symbol('|')) => !self.is_in_bars,
            next => matches!(next, Some(Token::Letter(_) | Token::Command(_) | Token::Symbol('(' | '{' | '⌊' | '⌈'))),
        }
    }

    fn power(&mut self) -> Option<Value> {
        let mut value = self.nested(Self::atom)?;
        while let Some(mark) = self.eat_any(&['^', '!', '%', '°']) {
            let Value::Quantity(quantity) = &mut value else { return None };
            match mark {
                '^' => value = combine(&value, &self.nested(Self::exponent)?, Number::pow)?,
                // `5!!` is not the factorial of `5!`.
                '!' if self.eat('!') => return None,
                '!' => value = value.samples()?.map(Number::factorial).into(),
                '%' => quantity.is_percentage = true,
                _ if self.is_in_function => value = combine(&value, &Number::near(PI / 180.0).into(), Number::mul)?,
                _ => quantity.unit = Some("degree".into()),
            }
        }
        Some(value)
    }

    fn exponent(&mut self) -> Option<Value> {
        let exponent = self.signed(Self::bare)?;
        if self.eat('^') { combine(&exponent, &self.nested(Self::exponent)?, Number::pow) } else { Some(exponent) }
    }

    /// Every recursion goes through here.
    fn nested(&mut self, part: fn(&mut Self) -> Option<Value>) -> Option<Value> {
        self.depth += 1;
        let value = if self.depth <= DEEPEST { part(self) } else { None };
        self.depth -= 1;
        value
    }

    /// An atom that, if a number, takes nothing after it.
    fn bare(&mut self) -> Option<Value> {
        match self.rest.pop()? {
            Token::Number(digits) => Some(Number::read(&digits)?.into()),
            other => {
                self.rest.push(other);
                self.nested(Self::atom)
            }
        }
    }

    /// A command's argument, which without braces is one digit: `\frac12`.
    fn argument(&mut self) -> Option<Value> {
        if let Some(Token::Number(digits)) = self.rest.last_mut()
            && digits.len() > 1
        {
            let first = digits.remove(0);
            return Some(Number::read(&first.to_string())?.into());
        }
        self.bare()
    }

    fn atom(&mut self) -> Option<Value> {
        Some(match self.rest.pop()? {
            Token::Number(digits) => self.numeral(&digits)?,
            Token::Letter(letter) => self.letter(letter)?,
            Token::Word(word) if word.len() == 1 && !matches!(self.rest.last(), Some(Token::Word(_))) => {
                self.letter(word.chars().next()?)?
            }
            Token::Word(word) => Value::Text(
                [word].into_iter().chain(std::iter::from_fn(|| self.word())).collect::<String>().to_lowercase(),
            ),
            Token::Command(name) => self.command(&name)?.into(),
            Token::Symbol('∞') => Number::Infinite { is_negative: false }.into(),
            Token::Symbol('∅') => Value::Set(Vec::new()),
            Token::Symbol('{') => self.until('}')?,
            Token::Symbol('⌊') => self.until('⌋')?.samples()?.map(Number::floor).into(),
            Token::Symbol('⌈') => self.until('⌉')?.samples()?.map(|it| it.neg().floor().neg()).into(),
            Token::Symbol('|') => {
                let outside = std::mem::replace(&mut self.is_in_bars, true);
                let inside = self.until('|')?;
                self.is_in_bars = outside;
                inside.samples()?.map(Number::abs).into()
            }
            Token::Symbol(OPEN_SET) if self.eat(CLOSE_SET) => Value::Set(Vec::new()),
            Token::Symbol(OPEN_SET) => match self.until(CLOSE_SET)? {
                Value::List(items) => Value::set(items),
                other => other,
            },
            Token::Symbol(OPEN_MATRIX) => self.matrix()?,
            Token::Symbol(open @ ('(' | '[')) => match (self.list()?, [open, self.eat_any(&[')', ']'])?]) {
                (Value::List(items), brackets) => Value::Tuple(brackets, items),
                (inside, ['(', ')'] | ['[', ']']) => inside,
                _ => return None,
            },
            Token::Symbol(_) => return None,
        })
    }

    /// A number with what is part of it: `2\frac{1}{2}`, `2 1/2`, `0.\overline{3}`, `101_2`.
    fn numeral(&mut self, digits: &str) -> Option<Value> {
        let mut number = Number::read(digits)?;
        let places = digits.split_once('.').map(|(_, places)| places.len()).filter(|_| !digits.contains('e'));
        if places.is_none()
            && let Some(fraction) = self.proper_fraction()
        {
            number = number.add(&fraction);
        } else if let Some(places) = places
            && self.rest.pop_if(|token| matches!(token, Token::Command(name) if name == "overline")).is_some()
        {
            let period = self.script()?;
            let repeated = Number::read(&period)?.div(&Number::read(&"9".repeat(period.len()))?);
            return Some(number.add(&repeated.shifted(-i32::try_from(places).ok()?)).into());
        }
        let mut quantity = Quantity::from(Samples::from(number));
        let significant = digits.trim_start_matches(['0', '.']).len();
        let places = places.filter(|&places| places.min(significant) >= ROUNDED_PLACES);
        quantity.rounding = places.map(|places| 0.5 * 0.1_f64.powi(places as i32));
        if self.eat('_') {
            quantity.unit = Some(self.script()?);
        }
        Some(Value::Quantity(quantity))
    }

    /// The second part of a mixed number, if it comes next.
    fn proper_fraction(&mut self) -> Option<Number> {
        use Token::{Command, Number as Digits, Symbol};
        let (length, above, below) = match &self.rest[..] {
            [.., Digits(below), Symbol('/'), Digits(above)] => (3, &above[..], &below[..]),
            [rest @ .., Command(name)] if name == "frac" => match rest {
                [.., Symbol('}'), Digits(below), Symbol('{'), Symbol('}'), Digits(above), Symbol('{')] => {
                    (7, &above[..], &below[..])
                }
                [.., Symbol('}'), Digits(below), Symbol('{'), Digits(above)] => (5, &above[..], &below[..]),
                [.., Digits(below), Symbol('}'), Digits(above), Symbol('{')] => (5, &above[..], &below[..]),
                [.., Digits(both)] if both.len() == 2 => (2, &both[..1], &both[1..]),
                _ => return None,
            },
            _ => return None,
        };
        let (above, below) = (above.parse::<i32>().ok()?, below.parse::<i32>().ok()?);
        (above < below).then(|| {
            self.rest.truncate(self.rest.len() - length);
            Number::from(above).div(&below.into())
        })
    }

    /// The spelling of a subscript or of repeating digits.
    fn script(&mut self) -> Option<String> {
        let (is_braced, mut text) = (self.eat('{'), String::new());
        loop {
            match self.rest.pop()? {
                Token::Symbol('}') if is_braced => return Some(text),
                Token::Number(part) | Token::Word(part) | Token::Command(part) => text += &part,
                Token::Letter(part) | Token::Symbol(part) => text.push(part),
            }
            if !is_braced {
                return Some(text);
            }
        }
    }

    fn letter(&mut self, letter: char) -> Option<Value> {
        let mut name = letter.to_string();
        if self.eat('_') {
            name += &self.script()?;
        }
        // `f(x) =` names a function, where `a(x)` alone is a product.
        if let [.., Token::Symbol('='), Token::Symbol(')'), Token::Letter(_), Token::Symbol('(')] = self.rest[..] {
            self.rest.truncate(self.rest.len() - 3);
        }
        Some(match name.as_str() {
            "π" => Number::near(PI).into(),
            "e" => Number::near(E).into(),
            "i" => Number::near(Complex64::I).into(),
            _ => Value::Quantity(Quantity { is_variable: true, ..Samples::variable(&name).into() }),
        })
    }

    fn command(&mut self, name: &str) -> Option<Samples> {
        match name {
            "frac" => combine(&self.argument()?, &self.argument()?, Number::div)?.samples(),
            "binom" => combine(&self.argument()?, &self.argument()?, Number::binomial)?.samples(),
            "sqrt" => {
                let degree = if self.eat('[') { self.until(']')? } else { Number::from(2).into() };
                combine(&self.bare()?, &degree, |base, degree| base.pow(&Number::from(1).div(degree)))?.samples()
            }
            _ => self.function(words::function(name)?),
        }
    }

    /// `\sin 2x`, `\sin^2(x)`, `\tan^{-1} x`, `\log_2 8`.
    fn function(&mut self, name: &str) -> Option<Samples> {
        let base = if name == "log" && self.eat('_') { self.argument()?.samples()? } else { Number::from(10).into() };
        let exponent = if self.eat('^') { Some(self.argument()?.samples()?) } else { None };
        let outside = std::mem::replace(&mut self.is_in_function, true);
        let is_bracketed = matches!(self.rest.last(), Some(Token::Symbol('(')));
        let mut argument = if is_bracketed { self.nested(Self::atom)? } else { self.power()? };
        while !is_bracketed && matches!(self.rest.last(), Some(Token::Letter(_))) {
            argument = combine(&argument, &self.power()?, Number::mul)?;
        }
        self.is_in_function = outside;

        let argument = argument.samples()?;
        let result = match name {
            "log" => argument.with(&base, |it, base| it.apply("ln").div(&base.apply("ln"))),
            _ => argument.map(|it| it.apply(name)),
        };
        Some(match exponent {
            Some(it) if it.equals(&Number::from(-1).into()) => argument.map(|it| it.apply(&format!("arc{name}"))),
            Some(exponent) => result.with(&exponent, Number::pow),
            None => result,
        })
    }

    fn matrix(&mut self) -> Option<Value> {
        let mut rows = Vec::new();
        while !self.eat(CLOSE_MATRIX) {
            let mut row = vec![self.sum()?];
            while self.eat('&') {
                row.push(self.sum()?);
            }
            rows.push(row);
            self.eat(ROW);
        }
        Some(Value::Matrix(rows))
    }
}

fn combine(a: &Value, b: &Value, operation: fn(&Number, &Number) -> Number) -> Option<Value> {
    Some(a.samples()?.with(&b.samples()?, operation).into())
}

/// Sides that rise, and whether each step may be level. Bounds on one variable become an interval.
fn inequality(sides: &[Value], is_closed: &[bool]) -> Option<Value> {
    let infinite = |is_negative| Value::from(Number::Infinite { is_negative });
    let (name, ends, [has_low, has_high]) = match (sides, is_closed) {
        ([low, name, high], &[a, b]) => (name, [low.clone(), high.clone()], [a, b]),
        ([name, high], &[b]) if name.is_name() && high.is_constant() => {
            (name, [infinite(true), high.clone()], [false, b])
        }
        ([low, name], &[a]) if name.is_name() && low.is_constant() => {
            (name, [low.clone(), infinite(false)], [a, false])
        }
        ([low, high], &[is_closed]) => {
            let excess = combine(high, low, Number::sub)?.samples().filter(|it| it.constant().is_none())?;
            return Some(Value::Inequality(excess.normalized(), is_closed));
        }
        _ => return None,
    };
    let brackets = [if has_low { '[' } else { '(' }, if has_high { ']' } else { ')' }];
    name.is_name().then(|| Value::equation(name.clone(), Value::Tuple(brackets, ends.into())))
}
