//! Small edits that often leave JSON, TOML or CSV well-formed, and so get past the syntax to the meaning.

use std::ops::Range;

use troupe_environment::Rng;

/// Around the limits of the integer and floating-point types.
const NUMBERS: &str = "0 1 2 3 -1 -0 0.5 33 255 256 4097 65535 65536 4194304 2147483648 4294967295 4294967296 \
    9223372036854775807 -9223372036854775808 18446744073709551615 18446744073709551616 1e-46 1e19 3e38 1e39 1e308 \
    -1e308 1e999999 nan inf";
const VALUES: [&str; 8] = ["null", "true", "false", "\"\"", "[]", "{}", "[[]]", "\"\\ud800\""];
/// Delimiters, and characters that are wide, invisible, or of another length in another case.
const CHARACTERS: &str = "\"'\\,;:=.-+*/|$#&?@()[]{}<> \t\r\n\0é€😀İß\u{a0}\u{2028}\u{feff}\u{fdd0}";

/// Makes one edit to `input`.
pub fn mutate(input: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.below(input.len() + 1);
    let stretch = at..input.len().min(at + 1 + rng.below(40));
    let words = runs(input, |byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let numbers = runs(input, |byte| byte.is_ascii_digit() || byte == b'.');
    let any = |ranges: &[Range<usize>], rng: &mut Rng| ranges.get(rng.below(ranges.len())).cloned().unwrap_or(at..at);
    let (replaced, with): (_, Vec<u8>) = match rng.below(12) {
        0..3 => (any(&numbers, rng), (*rng.pick(&Vec::from_iter(NUMBERS.split(' ')))).into()),
        3 => (with_quotes(input, any(&words, rng)), (*rng.pick(&VALUES)).into()),
        4..6 => (any(&words, rng), input[any(&words, rng)].into()),
        6..8 => (at..at, rng.pick(&Vec::from_iter(CHARACTERS.chars())).to_string().into()),
        8 => (stretch, Vec::new()),
        9 => (at..at, input[stretch].repeat(*rng.pick(&[1, 2, 150]))),
        10 => (at..input.len().min(at + 1), vec![rng.below(256) as u8]),
        _ => (at..input.len(), Vec::new()),
    };
    input.splice(replaced, with);
}

/// The longest stretches of bytes that all belong.
fn runs(input: &[u8], belongs: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let mut end = 0;
    let place = |run: &[u8]| {
        end += run.len();
        belongs(run[0]).then(|| end - run.len()..end)
    };
    input.chunk_by(|&a, &b| belongs(a) == belongs(b)).filter_map(place).collect()
}

fn with_quotes(input: &[u8], word: Range<usize>) -> Range<usize> {
    let is_quoted = input[..word.start].ends_with(b"\"") && input[word.end..].starts_with(b"\"");
    if is_quoted { word.start - 1..word.end + 1 } else { word }
}
