//! LaTeX or plain text as tokens. Spacing, fonts and currency signs are dropped, and synonyms become one token.

use crate::words;

/// "or", and the union of sets.
pub const OR: char = '∪';
/// `\pmod`.
pub const MODULO: char = '≡';
/// The end of a matrix's row.
pub const ROW: char = '⏎';
/// `\{`, which unlike `{` is seen.
pub const OPEN_SET: char = '⦃';
pub const CLOSE_SET: char = '⦄';
/// `\begin{pmatrix}` and the like.
pub const OPEN_MATRIX: char = '⟦';
pub const CLOSE_MATRIX: char = '⟧';

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// Digits, with perhaps a point and an exponent, and no separators.
    Number(String),
    Letter(char),
    Word(String),
    /// Without its backslash.
    Command(String),
    Symbol(char),
}

pub fn tokens(text: &str) -> Vec<Token> {
    let mut lexer = Lexer { rest: text, tokens: Vec::new(), groups: Vec::new(), brackets: 0 };
    while let Some(next) = lexer.rest.chars().next() {
        lexer.read(next);
    }
    while matches!(lexer.tokens.last(), Some(Token::Symbol('.' | ','))) {
        lexer.tokens.pop();
    }
    lexer.tokens
}

/// What a pair of braces holds.
#[derive(Clone, Copy, PartialEq)]
enum Group {
    Plain,
    Font,
    Text,
}

struct Lexer<'a> {
    rest: &'a str,
    tokens: Vec<Token>,
    groups: Vec<Group>,
    /// How many are open. Within them, a comma separates items and not thousands.
    brackets: usize,
}

impl<'a> Lexer<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|it| !is_wanted(it)).unwrap_or(self.rest.len()));
        taken
    }

    fn read(&mut self, next: char) {
        const SPELLINGS: [(&str, char); 10] = [
            ("^\\circ", '°'),
            ("^{\\circ}", '°'),
            ("<=", '≤'),
            (">=", '≥'),
            ("!=", '≠'),
            ("**", '^'),
            ("\\{", OPEN_SET),
            ("\\}", CLOSE_SET),
            ("\\\\", ROW),
            ("\\%", '%'),
        ];
        if digits(self.rest.strip_prefix('.').unwrap_or(self.rest)) > 0 {
            self.number();
        } else if next.is_ascii_alphabetic() {
            self.letters();
        } else if let Some((_, symbol)) = SPELLINGS.into_iter().find(|(spelling, _)| self.eat(spelling)) {
            self.symbol(symbol);
        } else {
            self.rest = &self.rest[next.len_utf8()..];
            if next == '\\' { self.command() } else { self.symbol(next) }
        }
    }

    fn number(&mut self) {
        let mut number = self.take(|it| it.is_ascii_digit()).to_owned();
        let separators =
            &[",\\!", "{,}", "\\,", "\\ ", " ", "\u{a0}", "\u{202f}", ","][..if self.brackets == 0 { 8 } else { 7 }];
        let is_script = matches!(self.tokens.last(), Some(Token::Symbol('^' | '_')));
        if (1..=3).contains(&number.len()) && !number.starts_with('0') && !is_script {
            let after = |rest: &'a str, separator: &str| {
                let rest = rest.strip_prefix(separator)?;
                Some(if separator == ",\\!" { rest.trim_start() } else { rest }).filter(|rest| digits(rest) == 3)
            };
            while let Some(rest) = separators.iter().find_map(|separator| after(self.rest, separator)) {
                number += &rest[..3];
                self.rest = &rest[3..];
            }
        }
        if self.rest.strip_prefix('.').is_some_and(|rest| digits(rest) > 0 || rest.starts_with("\\overline")) {
            self.eat(".");
            number = number + "." + self.take(|it| it.is_ascii_digit());
        }
        if let Some(exponent) = self.rest.strip_prefix(['e', 'E']).map(|it| it.strip_prefix(['+', '-']).unwrap_or(it))
            && digits(exponent) > 0
        {
            let length = self.rest.len() - exponent.len() + digits(exponent);
            number = number + "e" + &self.rest[1..length];
            self.rest = &self.rest[length..];
        }
        self.tokens.push(Token::Number(number));
    }

    fn letters(&mut self) {
        let clock = [("a.m", "am"), ("p.m", "pm"), ("A.M", "am"), ("P.M", "pm")];
        if let Some((_, word)) = clock.into_iter().find(|(spelling, _)| self.eat(spelling)) {
            return self.tokens.push(Token::Word(word.into()));
        }
        let run = self.take(|it| it.is_ascii_alphabetic());
        let is_text = self.groups.contains(&Group::Text);
        // `abcd` and `xyzw` are products, and `eggs` is not.
        let is_word = run.len() > 3 && !run.as_bytes().windows(2).all(|pair| pair[0] + 1 == pair[1]) && run != "xyzw";
        match run {
            "or" => self.symbol(OR),
            "and" => self.symbol(','),
            "pi" => self.symbol('π'),
            "percent" => self.symbol('%'),
            "inf" | "infinity" => self.symbol('∞'),
            "e" | "i" => self.tokens.extend(run.chars().map(Token::Letter)),
            _ if words::function(run).is_some() && !(is_text && run == "sec") => {
                self.tokens.push(Token::Command(run.into()))
            }
            _ if is_text || is_word || (run.len() > 1 && words::is_mathematical(run)) => {
                self.tokens.push(Token::Word(run.into()));
            }
            _ => self.tokens.extend(run.chars().map(Token::Letter)),
        }
    }

    fn command(&mut self) {
        let name = self.take(|it| it.is_ascii_alphabetic());
        let symbol = match name {
            // Spacing, `\$`, and the delimiters of a formula.
            "" => {
                self.rest = self.rest.strip_prefix([',', ';', ':', '!', '(', ')', '[', ']']).unwrap_or(self.rest);
                return;
            }
            "left" | "right" | "big" | "Big" | "bigl" | "bigr" | "Bigl" | "Bigr" | "bigg" | "Bigg" | "displaystyle"
            | "textstyle" | "quad" | "qquad" | "rm" | "bf" | "euro" | "pounds" => return,
            "text" | "textbf" | "textit" | "textrm" | "textnormal" | "mbox" | "mathrm" => {
                return self.open(Group::Text);
            }
            "mathbf" | "mathit" | "boldsymbol" | "bm" | "operatorname" | "boxed" => return self.open(Group::Font),
            "begin" | "end" => return self.environment(name == "begin"),
            "dfrac" | "tfrac" | "cfrac" => return self.tokens.push(Token::Command("frac".into())),
            "dbinom" | "tbinom" => return self.tokens.push(Token::Command("binom".into())),
            "cdot" | "times" | "ast" => '*',
            "div" => '/',
            "pm" => '±',
            "mp" => '∓',
            "le" | "leq" | "leqslant" => '≤',
            "ge" | "geq" | "geqslant" => '≥',
            "lt" => '<',
            "gt" => '>',
            "ne" | "neq" => '≠',
            "in" | "equiv" => '=',
            "pmod" => MODULO,
            "approx" => '≈',
            "cup" | "lor" => OR,
            "circ" | "degree" => '°',
            "infty" => '∞',
            "emptyset" | "varnothing" => '∅',
            "lbrace" => OPEN_SET,
            "rbrace" => CLOSE_SET,
            "langle" => '(',
            "rangle" => ')',
            "lfloor" => '⌊',
            "rfloor" => '⌋',
            "lceil" => '⌈',
            "rceil" => '⌉',
            "vert" | "lvert" | "rvert" => '|',
            "pi" => 'π',
            "alpha" => 'α',
            "beta" => 'β',
            "gamma" => 'γ',
            "delta" => 'δ',
            "theta" => 'θ',
            "lambda" => 'λ',
            "mu" => 'μ',
            "rho" => 'ρ',
            "sigma" => 'σ',
            "tau" => 'τ',
            "phi" | "varphi" => 'φ',
            "omega" => 'ω',
            _ => return self.tokens.push(Token::Command(name.into())),
        };
        self.symbol(symbol);
    }

    fn open(&mut self, group: Group) {
        self.take(char::is_whitespace);
        if self.eat("{") {
            self.groups.push(group);
        }
    }

    fn environment(&mut self, is_start: bool) {
        let name = self.take(|it| it != '}');
        self.eat("}");
        if name == "{array" && is_start {
            self.take(|it| it != '}');
            self.eat("}");
        }
        if matches!(name, "{matrix" | "{pmatrix" | "{bmatrix" | "{array") {
            self.symbol(if is_start { OPEN_MATRIX } else { CLOSE_MATRIX });
        } else if !["{align", "{equation", "{gather"].iter().any(|layout| name.starts_with(layout)) {
            self.tokens.push(Token::Command(name.into()));
        }
    }

    fn symbol(&mut self, symbol: char) {
        let symbol = match symbol {
            '$' | '€' | '£' | '¥' | '₹' | '~' | '\u{feff}' | '\u{200b}' => return,
            _ if symbol.is_whitespace() => return,
            '.' if matches!(self.tokens.last(), Some(Token::Word(_))) => return,
            '²' | '³' => {
                let power = if symbol == '²' { "2" } else { "3" };
                return self.tokens.extend([Token::Symbol('^'), Token::Number(power.into())]);
            }
            '√' => return self.tokens.push(Token::Command("sqrt".into())),
            _ if symbol.is_alphabetic() => return self.tokens.push(Token::Letter(symbol)),
            '−' | '–' => '-',
            '×' | '·' | '⋅' => '*',
            '÷' => '/',
            '∈' => '=',
            ';' => ',',
            _ => symbol,
        };
        match symbol {
            '(' | '[' | OPEN_SET => self.brackets += 1,
            ')' | ']' | CLOSE_SET => self.brackets = self.brackets.saturating_sub(1),
            '{' => self.groups.push(Group::Plain),
            '}' if self.groups.pop().is_some_and(|group| group != Group::Plain) => return,
            // `1, 2, and 3`
            ',' | OR if self.tokens.last() == Some(&Token::Symbol(',')) => drop(self.tokens.pop()),
            _ => {}
        }
        self.tokens.push(Token::Symbol(symbol));
    }
}

/// How many digits `text` starts with.
fn digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}
