//! Whether a reply gives a mathematical answer, however it is written. It must not know the rest of Troupe.
//!
//! The crates that we found render LaTeX or evaluate formulas; none compares answers such as sets, intervals and units.
//!
//! `extract` finds the expression in a text, `lex` and `parse` make it a `value` built of `number`s, and values are
//! compared. What has no value is compared by its spelling.

mod extract;
mod lex;
mod number;
mod parse;
mod samples;
mod value;
mod words;

use lex::Token;

/// The most bytes in an expression. With the limits on nesting and on digits, this bounds the work of a comparison.
const LONGEST: usize = 1000;

/// A right answer.
#[derive(Clone, Debug)]
pub struct Answer {
    /// Evaluated only when a reply comes, so that a million answers are quick to check and small to keep.
    expression: Box<str>,
}

impl Answer {
    /// Reads an expression in LaTeX or plain text, or a worked solution that ends in `\boxed{…}` or `#### …`.
    ///
    /// # Errors
    /// If no reply could match it. The message is a clause about "the answer".
    pub fn parse(text: &str) -> Result<Self, String> {
        let boxed = extract::boxed(text);
        let expression = boxed.as_deref().unwrap_or_else(|| extract::stated(text));
        if expression.len() > LONGEST {
            return Err(format!(
                "the answer is longer than {LONGEST} bytes; a worked solution must put its result in \\boxed{{…}} or after ####"
            ));
        }
        if lex::tokens(expression).is_empty() {
            let why = if boxed.is_some() { "'s last \\boxed{…} is empty or is not closed" } else { " is blank" };
            return Err(format!("the answer{why}"));
        }
        Ok(Self { expression: expression.into() })
    }

    /// Whether the reply's last `\boxed{…}`, or else its last expression, has this value.
    pub fn accepts(&self, reply: &str) -> bool {
        let answer = lex::tokens(&self.expression);
        let tokens = |text: &str| if text.len() <= LONGEST { lex::tokens(text) } else { Vec::new() };
        match extract::boxed(reply) {
            Some(boxed) => is_equal(&answer, &tokens(&boxed)),
            None => {
                is_spelt_alike(&answer, &tokens(extract::stated(reply)))
                    || is_equal(&answer, &tokens(&extract::last_expression(reply)))
            }
        }
    }
}

fn is_equal(answer: &[Token], reply: &[Token]) -> bool {
    if is_spelt_alike(answer, reply) || choice(reply).is_some_and(|choice| is_spelt_alike(answer, choice)) {
        return true;
    }
    // `2024-01-05` is a date, and no difference.
    if matches!(answer, [Token::Number(year), Token::Symbol('-'), Token::Number(_), Token::Symbol('-'), Token::Number(_)] if year.len() == 4)
    {
        return false;
    }
    // As a product of variables, `ABC` would equal `CBA`.
    if letters(answer).is_some_and(|letters| letters.len() > 2) {
        return false;
    }
    let Some(answer) = parse::value(answer) else { return false };
    parse::value(reply).or_else(|| parse::value(conclusion(reply)?)).is_some_and(|reply| answer.accepts(&reply))
}

fn is_spelt_alike(answer: &[Token], reply: &[Token]) -> bool {
    answer == reply || letters(answer).is_some_and(|answer| Some(answer) == letters(reply))
}

/// The `(B)` of `(B) 42`, unless another letter could be a second choice.
fn choice(tokens: &[Token]) -> Option<&[Token]> {
    let is_label = |token: &Token| letters(std::slice::from_ref(token)).is_some_and(|it| it.len() == 1);
    match tokens {
        [Token::Symbol('('), label, Token::Symbol(')'), rest @ ..] if is_label(label) && !rest.iter().any(is_label) => {
            Some(&tokens[..3])
        }
        _ => None,
    }
}

/// The letters, in lower case, of what is only words, or a choice such as `(C)`.
fn letters(tokens: &[Token]) -> Option<String> {
    let mut letters = String::new();
    for token in tokens {
        match token {
            Token::Letter(letter) => letters.extend(letter.to_lowercase()),
            Token::Word(word) => letters += &word.to_lowercase(),
            Token::Symbol('(' | ')') => {}
            _ => return None,
        }
    }
    Some(letters).filter(|letters| !letters.is_empty())
}

/// What follows the last `=` of some working, unless there are other candidates before it.
fn conclusion(tokens: &[Token]) -> Option<&[Token]> {
    let (working, result) = tokens.split_at(tokens.iter().rposition(|token| *token == Token::Symbol('='))? + 1);
    (!working.iter().any(|token| matches!(token, Token::Symbol(',' | lex::OR)))).then_some(result)
}
