//! What an answer can be, and when two are equal.

use crate::{number::Number, samples::Samples};

#[derive(Clone, Debug)]
pub enum Value {
    Quantity(Quantity),
    /// Words, in lower case and without spaces.
    Text(String),
    /// A point or an interval, with its brackets. A ratio or a time of day has colons for brackets.
    Tuple([char; 2], Vec<Value>),
    /// Items between commas.
    List(Vec<Value>),
    /// Different items in no order: a set, a union, or alternatives.
    Set(Vec<Value>),
    Matrix(Vec<Vec<Value>>),
    /// `x = 3`, and `x > 3` as x in an interval.
    Equation {
        left: Box<Value>,
        right: Box<Value>,
        /// The difference of the sides, normalized, if it has variables.
        balance: Option<Samples>,
    },
    /// What is above zero, normalized, and whether it may be zero too.
    Inequality(Samples, bool),
}

#[derive(Clone, Debug)]
pub struct Quantity {
    pub samples: Samples,
    pub is_variable: bool,
    pub is_percentage: bool,
    /// A unit that `words` knows, the base of a numeral, or a modulus.
    pub unit: Option<String>,
    /// For a long decimal, half of its last place.
    pub rounding: Option<f64>,
}

impl From<Samples> for Quantity {
    fn from(samples: Samples) -> Self {
        Self { samples, is_variable: false, is_percentage: false, unit: None, rounding: None }
    }
}

impl From<Samples> for Value {
    fn from(samples: Samples) -> Self {
        Self::Quantity(samples.into())
    }
}

impl From<Number> for Value {
    fn from(number: Number) -> Self {
        Samples::from(number).into()
    }
}

impl Value {
    /// Of one item, that item.
    pub fn set(items: Vec<Self>) -> Self {
        let mut distinct: Vec<Self> = Vec::new();
        for item in items {
            if !distinct.iter().any(|kept| kept.accepts(&item)) {
                distinct.push(item);
            }
        }
        if distinct.len() == 1 { distinct.remove(0) } else { Self::Set(distinct) }
    }

    pub fn equation(left: Self, right: Self) -> Self {
        let difference = left.samples().zip(right.samples()).map(|(left, right)| left.with(&right, Number::sub));
        let balance = difference.filter(|it| it.constant().is_none()).map(|it| it.normalized());
        Self::Equation { left: left.into(), right: right.into(), balance }
    }

    /// The value for arithmetic, if there is one.
    pub fn samples(&self) -> Option<Samples> {
        match self {
            Self::Quantity(quantity) => Some(quantity.value()),
            _ => None,
        }
    }

    pub fn is_constant(&self) -> bool {
        matches!(self, Self::Quantity(quantity) if quantity.samples.constant().is_some())
    }

    /// Whether it only names what it is said to equal, as `x` and `(x, y)` do.
    pub fn is_name(&self) -> bool {
        match self {
            Self::Quantity(quantity) => quantity.is_variable,
            Self::Tuple(_, items) => items.iter().all(Self::is_name),
            _ => matches!(self, Self::Text(_)),
        }
    }

    /// Whether `reply` says what this answer does.
    pub fn accepts(&self, reply: &Self) -> bool {
        use Value::{Equation, Inequality, List, Matrix, Quantity, Set, Text, Tuple};
        match (self, reply) {
            (Quantity(a), Quantity(b)) => a.equals(b),
            (Text(a), Text(b)) => a == b,
            (Tuple(brackets, a), Tuple(others, b)) => brackets == others && in_order(a, b),
            (Tuple(['(', ')'], a), List(b)) | (List(a), Tuple(['(', ')'], b)) => in_order(a, b),
            (List(a) | Set(a), List(b) | Set(b)) => in_any_order(a, b),
            (Matrix(a), Matrix(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| in_order(a, b)),
            (Inequality(a, is_closed), Inequality(b, other)) => is_closed == other && a.equals(b),
            (Equation { balance: Some(a), .. }, Equation { balance: Some(b), .. }) => {
                a.equals(b) || a.equals(&b.map(Number::neg))
            }
            (Equation { left, right, .. }, Equation { left: name, right: value, .. }) => {
                left.accepts(name) && right.accepts(value)
            }
            (Equation { left, right, .. }, _) => left.is_name() && right.accepts(reply),
            (_, Equation { right, .. }) => self.accepts(right),
            (Quantity(quotient), Tuple([':', ':'], terms)) | (Tuple([':', ':'], terms), Quantity(quotient)) => {
                let [Quantity(a), Quantity(b)] = &terms[..] else { return false };
                quotient.value().equals(&a.value().with(&b.value(), Number::div))
            }
            _ => false,
        }
    }
}

impl Quantity {
    fn value(&self) -> Samples {
        if self.is_percentage { self.samples.map(|it| it.shifted(-2)) } else { self.samples.clone() }
    }

    fn equals(&self, other: &Self) -> bool {
        if self.unit.is_some() && other.unit.is_some() && self.unit != other.unit {
            return false;
        }
        // A question that asks "what percentage" has `50` or `50%` for its answer, as its author chose.
        self.samples.equals(&other.samples)
            || (self.is_percentage != other.is_percentage && self.value().equals(&other.value()))
            || self.is_rounded_from(other)
            || other.is_rounded_from(self)
    }

    fn is_rounded_from(&self, other: &Self) -> bool {
        let (Some(rounding), None) = (self.rounding, other.rounding) else { return false };
        let (Some(decimal), Some(exact)) = (self.samples.constant(), other.samples.constant()) else { return false };
        // Half of the last place cannot reach a shorter decimal or an integer.
        decimal.sub(exact).float().norm() <= rounding
    }
}

fn in_order(answers: &[Value], replies: &[Value]) -> bool {
    answers.len() == replies.len() && answers.iter().zip(replies).all(|(answer, reply)| answer.accepts(reply))
}

fn in_any_order(answers: &[Value], replies: &[Value]) -> bool {
    let mut unused: Vec<_> = replies.iter().collect();
    let claim = |answer: &Value| unused.iter().position(|it| answer.accepts(it)).map(|at| unused.remove(at)).is_some();
    answers.len() == replies.len() && answers.iter().all(claim)
}
