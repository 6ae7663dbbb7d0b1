//! The words that mean something in an answer.

/// What has a name in LaTeX, and may also be written without the backslash.
const FUNCTIONS: [&str; 14] =
    ["sqrt", "sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan", "ln", "log", "exp", "abs"];

pub fn function(word: &str) -> Option<&'static str> {
    FUNCTIONS.into_iter().find(|name| *name == word)
}

/// The power of ten that a word after a number multiplies it by.
pub fn scale(word: &str) -> Option<i32> {
    Some(match word.to_lowercase().as_str() {
        "hundred" => 2,
        "thousand" => 3,
        "million" => 6,
        "billion" => 9,
        "trillion" => 12,
        _ => return None,
    })
}

/// Whether a word after a number makes another number of it, which is not worked out.
pub fn alters(word: &str) -> bool {
    const PARTS: [&str; 12] = [
        "half",
        "halve",
        "third",
        "fourth",
        "fifth",
        "sixth",
        "seventh",
        "eighth",
        "ninth",
        "tenth",
        "hundredth",
        "thousandth",
    ];
    let word = word.to_lowercase();
    // `quarters` are more often coins.
    matches!(&*word, "squared" | "cubed" | "factorial") || PARTS.contains(&word.trim_end_matches('s'))
}

/// The one name of a unit that has several spellings.
pub fn unit(word: &str) -> Option<&'static str> {
    let word = word.to_lowercase();
    Some(match word.strip_suffix('s').filter(|stem| stem.len() > 1).unwrap_or(&word) {
        "mm" | "millimeter" | "millimetre" => "mm",
        "cm" | "centimeter" | "centimetre" => "cm",
        "m" | "meter" | "metre" => "m",
        "km" | "kilometer" | "kilometre" => "km",
        "in" | "inch" | "inche" => "in",
        "ft" | "foot" | "feet" => "ft",
        "yd" | "yard" => "yd",
        "mi" | "mile" | "mph" => "mi",
        "mg" | "milligram" => "mg",
        "g" | "gram" => "g",
        "kg" | "kilogram" => "kg",
        "oz" | "ounce" => "oz",
        "lb" | "pound" => "lb",
        "ml" | "milliliter" | "millilitre" => "ml",
        "l" | "liter" | "litre" => "l",
        "s" | "second" => "s",
        "min" | "minute" => "min",
        "h" | "hr" | "hour" => "h",
        "day" => "day",
        "week" => "week",
        "month" => "month",
        "yr" | "year" => "year",
        "am" => "am",
        "pm" => "pm",
        "cent" => "cent",
        "dollar" => "dollar",
        "deg" | "degree" => "degree",
        "rad" | "radian" => "radian",
        _ => return None,
    })
}

/// Whether a word in plain text belongs to the expression before or around it.
pub fn is_mathematical(word: &str) -> bool {
    matches!(word, "pi" | "percent")
        || function(word).is_some()
        || scale(word).is_some()
        || (unit(word).is_some() && !matches!(word, "in" | "am"))
}
