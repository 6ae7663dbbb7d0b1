//! Arithmetic that is exact for as long as it can be, and never costs much.

use num_bigint::BigInt;
use num_complex::Complex64;
use num_rational::BigRational;
use num_traits::{One, Signed, ToPrimitive, Zero};

/// The most bits in a numerator or a denominator: enough for 2 to the power of a year, as contests like.
const MOST_BITS: u64 = 2200;
/// The relative error that a few steps of floating point may leave.
const NOISE: f64 = 1e-12;

#[derive(Clone, Debug)]
pub enum Number {
    Exact(BigRational),
    /// Always finite.
    Near(Complex64),
    Infinite {
        is_negative: bool,
    },
    /// Undefined, or too large to work out.
    Unknown,
}

use Number::{Exact, Infinite, Near, Unknown};

impl From<i32> for Number {
    fn from(integer: i32) -> Self {
        Exact(BigInt::from(integer).into())
    }
}

impl Number {
    fn exact(ratio: BigRational) -> Self {
        if bits(&ratio) <= MOST_BITS { Exact(ratio) } else { Unknown }
    }

    pub fn near(value: impl Into<Complex64>) -> Self {
        Some(value.into()).filter(|value| value.is_finite()).map_or(Unknown, Near)
    }

    /// Reads digits, with perhaps a point and an exponent.
    pub fn read(text: &str) -> Option<Self> {
        let (digits, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let places = digits.split_once('.').map_or(0, |(_, places)| places.len());
        let exponent = exponent.parse::<i32>().ok()?.checked_sub(places.try_into().ok()?)?;
        Some(Self::exact(digits.replace('.', "").parse::<BigInt>().ok()?.into()).shifted(exponent))
    }

    /// Times ten to this power.
    pub fn shifted(&self, exponent: i32) -> Self {
        self.mul(&Self::from(10).pow(&exponent.into()))
    }

    /// NaN if floating point cannot hold it.
    pub fn float(&self) -> Complex64 {
        match self {
            Exact(ratio) => ratio.to_f64().filter(|it| it.is_normal() || ratio.is_zero()).unwrap_or(f64::NAN).into(),
            Near(value) => *value,
            Infinite { .. } | Unknown => f64::NAN.into(),
        }
    }

    pub fn is_known(&self) -> bool {
        !matches!(self, Unknown)
    }

    pub fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Exact(a), Exact(b)) => a.numer() == b.numer() && a.denom() == b.denom(),
            (Infinite { is_negative: a }, Infinite { is_negative: b }) => a == b,
            _ => (self.float() - other.float()).norm() <= NOISE * self.float().norm(),
        }
    }

    pub fn neg(&self) -> Self {
        match self {
            Infinite { is_negative } => Infinite { is_negative: !is_negative },
            _ => self.mul(&(-1).into()),
        }
    }

    pub fn add(&self, other: &Self) -> Self {
        match (self, other) {
            (Exact(a), Exact(b)) => Self::exact(a + b),
            _ => Self::near(denoised(self.float() + other.float(), self.float().norm())),
        }
    }

    pub fn sub(&self, other: &Self) -> Self {
        self.add(&other.neg())
    }

    pub fn mul(&self, other: &Self) -> Self {
        match (self, other) {
            (Exact(a), Exact(b)) => Self::exact(a * b),
            _ => Self::near(self.float() * other.float()),
        }
    }

    pub fn div(&self, other: &Self) -> Self {
        match (self, other) {
            (Exact(a), Exact(b)) if !b.is_zero() => Self::exact(a / b),
            _ => Self::near(self.float().fdiv(other.float())),
        }
    }

    pub fn pow(&self, exponent: &Self) -> Self {
        if let (Exact(base), Exact(power)) = (self, exponent) {
            if base.is_zero() {
                return if power.is_positive() { self.clone() } else { Unknown };
            }
            if let Some(root) = power.denom().to_u32().and_then(|degree| root(base, degree)) {
                let fits = |power: &i32| (bits(&root) - 1) * u64::from(power.unsigned_abs()) <= MOST_BITS;
                return power.numer().to_i32().filter(fits).map_or(Unknown, |power| Self::exact(root.pow(power)));
            }
        }
        let (base, power) = (self.float(), exponent.float());
        // An odd root of a negative number is the real one.
        let result = match exponent {
            Exact(ratio) if ratio.denom().bit(0) && base.im == 0.0 && base.re < 0.0 => {
                Complex64::from((-base.re).powf(power.re) * if ratio.numer().bit(0) { -1.0 } else { 1.0 })
            }
            // Adding zero turns -0 into 0, which keeps a negative base on the usual side of the branch cut.
            _ => Complex64::new(base.re, base.im + 0.0).powc(power),
        };
        let has_underflowed = result.is_zero() && !base.is_zero();
        if has_underflowed || base.is_nan() { Unknown } else { Self::near(denoised(result, result.norm())) }
    }

    pub fn factorial(&self) -> Self {
        self.choose(self, |_| 1)
    }

    pub fn binomial(&self, count: &Self) -> Self {
        self.choose(count, |step| step + 1)
    }

    /// The product of `count` factors that fall from this number, each over its divisor.
    fn choose(&self, count: &Self, divisor: impl Fn(u32) -> u32) -> Self {
        let whole = |number: &Self| match number {
            Exact(ratio) if ratio.is_integer() => ratio.numer().to_u32(),
            _ => None,
        };
        let (Some(top), Some(count)) = (whole(self), whole(count).filter(|&it| u64::from(it) <= MOST_BITS)) else {
            return Unknown;
        };
        let step = |product: BigInt, step| {
            Some(product * top.saturating_sub(step) / divisor(step)).filter(|it| it.bits() <= MOST_BITS)
        };
        (0..count).try_fold(BigInt::one(), step).map_or(Unknown, |product| Exact(product.into()))
    }

    pub fn abs(&self) -> Self {
        match self {
            Exact(ratio) => Exact(ratio.abs()),
            _ => Self::near(self.float().norm()),
        }
    }

    pub fn floor(&self) -> Self {
        match self {
            Exact(ratio) => Exact(ratio.floor()),
            Near(value) if value.im == 0.0 => Self::near((value.re + NOISE).floor()),
            _ => Unknown,
        }
    }

    /// Unknown for a function that is not here.
    pub fn apply(&self, function: &str) -> Self {
        let x = self.float();
        let [sin, cos] = [x.sin(), x.cos()].map(|it| denoised(it, x.norm().min(1.0)));
        Self::near(match function {
            "abs" => return self.abs(),
            "exp" => return Self::near(std::f64::consts::E).pow(self),
            "sin" => sin,
            "cos" => cos,
            "tan" => sin / cos,
            "cot" => cos / sin,
            "sec" => cos.inv(),
            "csc" => sin.inv(),
            "arcsin" => x.asin(),
            "arccos" => x.acos(),
            "arctan" => x.atan(),
            "ln" => x.ln(),
            _ => return Unknown,
        })
    }
}

fn bits(ratio: &BigRational) -> u64 {
    ratio.numer().bits().max(ratio.denom().bits())
}

/// The root, if it is rational.
fn root(base: &BigRational, degree: u32) -> Option<BigRational> {
    let of = |whole: &BigInt| Some(whole.nth_root(degree)).filter(|root| root.pow(degree) == *whole);
    if u64::from(degree) > MOST_BITS || (base.is_negative() && degree.is_multiple_of(2)) {
        return None;
    }
    Some(BigRational::new_raw(of(base.numer())?, of(base.denom())?))
}

/// Without a part that is only what rounding left of numbers of this size.
fn denoised(value: Complex64, size: f64) -> Complex64 {
    let part = |part: f64| if part.abs() < size * NOISE / 100.0 { 0.0 } else { part };
    Complex64::new(part(value.re), part(value.im))
}
