//! Mathematical answers, and the replies that they are compared with.

use anyhow::{Result, anyhow};
use troupe_maths::Answer;

use crate::input::{joined, texts};

pub fn seeds() -> Vec<Vec<u8>> {
    [
        [r"-2\frac{1}{2}", r"First \boxed{3}, but no: $\boxed{-\dfrac52 \text{ cm}^2}$ or -2.5"],
        [r"(-\infty, 1) \cup [2, \infty)", r"So \(x < 1\) or $x \ge 2$."],
        [r"\begin{pmatrix} 1 & 0.\overline{3} \\ 5! & 2^{10} \end{pmatrix}", r"\boxed{\{1 \pm \sqrt[3]{2}i\}}"],
        [r"y = \sin^2 x + \log_2 |x_1|", r"\[ \binom{n}{2} \approx \lfloor 1.5e3\% \rfloor \]"],
        ["9 * 2 = 18\n#### 1,800", "**Answer:** $1,800 a day"],
        ["12", "13"],
    ]
    .map(joined)
    .into()
}

/// The input is an answer and a reply. An answer accepts itself, and an integer accepts no other, even in a hedge.
pub fn answer(input: &[u8]) -> Result<()> {
    let [text, reply] = texts(input);
    let answer = Answer::parse(&text).map_err(|why| anyhow!(why))?;
    assert!(answer.accepts(&text));
    let is_paid = answer.accepts(&reply);
    if let (Ok(right), Ok(given)) = (text.parse::<i128>(), reply.parse::<i128>()) {
        assert_eq!(is_paid, right == given);
        assert_eq!(answer.accepts(&format!("\\boxed{{{given}}} or \\boxed{{{right}}}")), right == given);
    }
    Ok(())
}
