//! What is paid, and what is not.

use proptest::{prelude::*, test_runner::RngSeed};
use troupe_maths::Answer;

fn pays(answer: &str, reply: &str) -> bool {
    Answer::parse(answer).expect("the answer is valid").accepts(reply)
}

/// Each line is `answer ;; replies to pay ;; replies to refuse`, with ` ; ` between replies.
fn check(table: &str, wrap: fn(&str) -> String) {
    let mut wrong = Vec::new();
    for line in table.trim().lines() {
        let parts: Vec<_> = line.split(";;").map(str::trim).collect();
        for (replies, expected) in [(parts[1], true), (parts[2], false)] {
            let failed = replies.split(" ; ").filter(|reply| pays(parts[0], &wrap(reply)) != expected);
            wrong.extend(failed.map(|reply| format!("{} <- {reply} should be {expected}", parts[0])));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn boxed(expression: &str) -> String {
    format!("So $\\boxed{{{expression}}}$.")
}

#[test]
fn numbers_are_compared_by_value() {
    let table = r"
        2 ;; 2.0 ; \frac{4}{2} ; \sqrt4 ; \log_2 4 ; x = 2 ; 1+1=2 ; \mathbf{2} ; \sqrt{2}^2 ;; \frac{1}{2} ; \sqrt{2} ; .2 ; -2 ; 2x ; 2.0000001
        \frac{1}{2} ;; \dfrac12 ; 0.5 ; 1/2 ; 2^{-1} ; 50\% ; \sin 30^\circ ; 1:2 ;; 12 ; 0.51 ; 2:1
        1/3 ;; 0.\overline{3} ; 0.333333 ; \frac13 \approx 0.33 ;; 0.33 ; 0.333334 ; 0.3\overline{4}
        0.3333333333333333 ;; \frac13 ;; 0.333333
        1,000 ;; 1000 ; 1{,}000 ; 1,\!000 ; 1\,000 ; 1e3 ; 10^3 ; \$1,000.00 ; 1 \text{ thousand} ;; 1 ; 1,00 ; 1.000
        -2\frac{1}{2} ;; -2.5 ; -2 1/2 ; −5/2 ; -2\frac12 ;; -1 ; -1.5
        2\sqrt{3} ;; \sqrt{12} ; 2*sqrt(3) ; \frac{6}{\sqrt3} ; 2√3 ; 3.464102 ;; 3.46 ; 3\sqrt2
        \frac{\pi}{2} ;; pi/2 ; 0.5π ; \arccos 0 ; \sin^{-1} 1 ;; 1.57 ; \frac12
        -2 ;; \sqrt[3]{-8} ; -|{-2}| ; \lfloor -1.5 \rfloor ; 2i^2 ;; \sqrt{-4} ; \lceil -1.5 \rceil
        3+4i ;; 4i+3 ; (2+i)^2 ; 3+\sqrt{-16} ;; 3-4i ; 7
        120 ;; 5! ; \binom{10}{3} ;; 5!! ; 12 0
        2^{100} ;; 1267650600228229401496703205376 ; 4^{50} ;; 1267650600228229401496703205377 ; \sqrt{2^{200}} - 1
        0 ;; \sin\pi ; \sqrt2\sqrt3 - \sqrt6 ;; 10^{-400} ; e^{-1000} ; 0.0000001 ; \frac{1}{0} ; \emptyset
        2006! ;; 2006 ! ;; 2007! ; \infty";
    check(table, boxed);
}

#[test]
fn a_unit_may_be_left_out_but_not_changed() {
    let table = r"
        5 \text{ cm} ;; 5 ; 5cm ; 5 \mathrm{~cm} ; 5 \text{ centimetres} ;; 5 \text{ km} ; 50
        B ;; \textbf{(B) } 42 ;; \textbf{(C) } 42 ; (B) or (C) ; (B) (C)
        2024-01-05 ;; 2024-01-05 ;; 2024-05-01 ; 2018
        18 ;; \$18 ; 18 eggs ; 18 \text{ m/s} ; 18\text{ cm}^2 ; 18^{\circ} ;; 18 \text{ million} ; 18 \text{ hundredths} ; 18 \text{ squared} ; 18m ; 18 \text{ or more}
        50% ;; 50 ; 0.5 ; 50 percent ;; 0.5\% ; 5000
        90^\circ ;; 90 ; 90° ; 90 \text{ degrees} ;; 90 \text{ radians}
        3 \pmod{7} ;; 3 ; n \equiv 3 \pmod 7 ;; 3 \pmod{8}
        52_8 ;; 52 ; 52_{8} ;; 52_6 ; 42
        \text{4:30 p.m.} ;; 4:30 ; 4:30 \text{ PM} ;; 4:30 \text{ a.m.} ; 2:15";
    check(table, boxed);
}

#[test]
fn collections_keep_their_order_only_where_it_matters() {
    let table = r"
        (1, 2) ;; \left(1,2.0\right) ; 1, 2 ; x=1, y=2 ; (x,y) = (1,2) ;; (2,1) ; [1,2] ; (1,2,3) ; 1 \text{ or } 2
        (1,200) ;; (1, 200) ;; 1200
        -1, 2 ;; 2, -1 ; \{2,-1\} ; x=2 \text{ or } x=-1 ; 2 \text{ and } -1 ;; 2 ; -1, 2, 3 ; 2, 2
        1 \pm \sqrt{2} ;; 1-\sqrt2, 1+\sqrt2 ;; 1+\sqrt2
        (-\infty, 1) \cup [2, \infty) ;; [2,+\infty)\cup(-\infty,1) ; x<1 \text{ or } x \ge 2 ;; (-\infty,1)\cup(2,\infty) ; [2,\infty)
        1 < x \le 3 ;; (1,3] ; 3 \geq x > 1 ; x \in (1, 3] ;; [1,3] ; 1 < y \le 3
        \begin{pmatrix} 1 & 2 \\ 3 & 1/2 \end{pmatrix} ;; \left[\begin{array}{cc}1&2\\3&0.5\\\end{array}\right] ;; \begin{pmatrix}1&3\\2&1/2\end{pmatrix}
        \emptyset ;; \{\} ;; 0";
    check(table, boxed);
}

#[test]
fn expressions_and_words_are_compared() {
    let table = r"
        x = 3 ;; 3 ; 3 = x ; x = 6/2 ;; y = 3 ; x = -3 ; x > 3
        (x+1)^2 ;; x^2+2x+1 ; f(x) = (1+x)(x+1) ;; x^2+1 ; (y+1)^2
        x^{100} + 1 ;; 1 + x^{100} ;; x^{100}
        |x| ;; \sqrt{x^2} ;; x ; -x
        |xy| ;; |x||y| ;; xy
        \sin 2x ;; 2\sin x\cos x ;; 2\sin x
        (n+1)! ;; (n+1) \cdot n! ;; n!
        y = 2x + 3 ;; 4x - 2y + 6 = 0 ; 2x+3 ;; y = 2x - 3
        2x + y = 1 ;; y = 1 - 2x ;; 1
        x + y < 1 ;; 2 > 2x + 2y ;; x + y > 1 ; x + y \le 1
        \text{east} ;; East ; \textbf{east} ;; seat ; \text{east or west} ; \text{not east}
        (C) ;; C ; \text{(C)} ;; B ; (B), (C)
        ABC ;; \text{ABC} ;; CBA";
    check(table, boxed);
}

#[test]
fn the_last_result_counts_and_a_hedge_does_not() {
    let table = r"
        2 ;; First \boxed{3}, but no: \boxed{\frac{4}{2}} ; \boxed{2} in 3 steps ; \boxed{2} \boxed{2} ; $\boxed 2$ ;; \boxed{2}, no, it is \boxed{3} ; \boxed{2} and \boxed{ ; \boxed{} 2
        2 ;; \boxed{2} or 4/2 ;; \boxed{3} or \boxed{2} ; \boxed{3}\boxed{2} ; \boxed{3}, or maybe \boxed{2} ; $\boxed{2}$ or $3$ ; \boxed{3, 2} ; \boxed{\pm 2} ; \boxed{1 2}
        2 ;; It is 2. ; 1 + 1 = 2 ; **Answer:** 2 ; It is **2**. ; <answer>2</answer> ; so $2$ is $x$ ; (that is 2) ;; It is .2 ; It is -2 ; 1/2 ; 2, then it is 3 ; xy + 2 ; It is 2 million
        2 ;; From 3 we get 2 apples ;; 3 or 2 ; 1, 3, 2 ; 1 2 ; $3$ or perhaps $2$ ; x = 3 or x = 2 ; between 1 and 2
        2 ;; So $2x = 4$, or $x = 2$. ; \begin{align*} x &= 1 + 1 \\ &= 2. \end{align*} ;; So $x = 4$, or $x = 2$.
        18 ;; She pays $5 now and $18 later. ; 9 * $2 = $18 ; $18 a day ;; $18 first, then $5.
        (1,2) ;; It is at (1, 2). ; \boxed{1} and \boxed{2} ;; It is at (2, 1).
        \text{east} ;; East. ; The answer is east. ;; east or west
        9 * 2 = <<9*2=18>>18 #### 1,800 ;; #### 1800 ;; #### 18
        We halve $1$ to get $\boxed{\frac{1}{2}}$. ;; 0.5 ;; 1
        $\frac{1}{2}$ ;; \[ \text{Area} = \frac{1}{2} \] ;; 2";
    check(table, str::to_owned);
}

#[test]
fn a_long_reply_is_read_alike_wherever_its_tail_starts() {
    for padding in 0..20 {
        let reply = "so $$ 1 + 2 $$ then ".repeat(250) + "$$ \\frac{1}{2} $$ it is" + &" ".repeat(padding);
        assert!(pays("0.5", &reply), "{padding}");
    }
}

#[test]
fn an_answer_that_nothing_could_match_is_refused() {
    let long = "words ".repeat(200);
    for (answer, why) in [(" ", "blank"), ("$$", "blank"), ("\\boxed{1", "not closed"), (&long, "longer than")] {
        assert!(Answer::parse(answer).unwrap_err().contains(why), "{answer}");
    }
}

#[test]
fn huge_and_deep_replies_are_refused_on_a_small_stack() {
    let check = || {
        for piece in ["(", "{", "-", "\\sqrt", "\\sin", "2^", "|", "\\frac1", "9", "9!", "\\boxed{", "\\[", "$", "a "] {
            for count in [150, 900, 5000] {
                let reply = piece.repeat(count) + "3";
                assert!(!pays("7", &reply) && !pays("7", &boxed(&reply)), "{piece}");
            }
        }
        for reply in ["9^{9^{9^9}}", "100000!", "1e999999999", "\\binom{4000000000}{2000}", "\\sqrt[4000000000]{2}"] {
            assert!(!pays("7", &boxed(reply)), "{reply}");
        }
        assert!(pays("7", &("so ".repeat(100_000) + "7")));
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_fraction_equals_its_multiples_and_not_its_neighbour(above: i64, below in 1..u64::MAX, by in 1..1000_i128) {
        let (answer, above, below) = (format!("{above}/{below}"), i128::from(above) * by, i128::from(below) * by);
        let reply = |above| boxed(&format!("\\frac{{{above}}}{{{below}}}"));
        prop_assert!(pays(&answer, &reply(above)) && !pays(&answer, &reply(above + 1)));
    }

    #[test]
    fn a_product_equals_its_expansion(a in -99..99, b in -99..99) {
        let answer = format!("(x{a:+})(x{b:+})");
        let reply = |constant: i32| boxed(&format!("x^2{:+}x{constant:+}", a + b));
        prop_assert!(pays(&answer, &reply(a * b)) && !pays(&answer, &reply(a * b + 1)));
    }

    #[test]
    fn any_answer_accepts_itself(text in r"(\\(frac|sqrt|boxed|text|pm|sin|overline)|[-+^_{}()|,.=<!$%0-3xeπé ]| or ){1,24}") {
        if let Ok(answer) = Answer::parse(&text) {
            let _ = pays("1", &text);
            prop_assert!(answer.accepts(&text));
        }
    }
}
