//! The passes do their work, and the interpreter sees no difference.

use std::sync::Arc;

use proptest::{collection::vec, prelude::*, sample::select};
use strum::VariantArray;
use troupe_environment::{EnvError, Rng, rollout::held_out};

use super::super::{
    bril,
    episode::Compilation,
    generate,
    interpreter::{self, Halt},
    ir::{Program, Value},
    options::Source,
    passes::Pass,
    problem::Problem,
};

fn program(body: &str) -> Program {
    bril::read(&super::bril(body)).unwrap().0
}

fn after(pass: Pass, body: &str) -> String {
    pass.apply(&program(body)).to_string().lines().skip(1).collect::<Vec<_>>().join("; ")
}

#[test]
fn the_interpreter_loops_wraps_and_traps() {
    let run = |body, x, y| interpreter::run(&program(body), &[Value::Int(x), Value::Int(y)]);
    let gcd =
        ".a:; z = eq y 0; br z .c .b; .b:; q = div x y; q = mul q y; r = sub x q; x = y; y = r; jmp .a; .c:; ret x";
    assert_eq!(run(gcd, 84, 36).end, Ok(Some(Value::Int(12))));
    assert_eq!(run("a = div x y; ret a", i64::MIN, -1).end, Ok(Some(Value::Int(i64::MIN))));
    assert_eq!(run("a = div x y; ret a", -7, 2).end, Ok(Some(Value::Int(-3))));
    let trapped = run("print x; a = div x y; print a", 5, 0);
    assert_eq!((trapped.printed, trapped.end), (vec![vec![Value::Int(5)]], Err(Halt::DivisionByZero)));
}

#[test]
fn each_pass_does_its_work() {
    for (pass, before, expected) in [
        (Pass::Fold, "a = mul 6 7; b = add 0 x; c = lt 1 2; d = add a 1", "a = 42; b = x; c = true; d = add a 1"),
        (Pass::Prop, "a = 2; b = a; c = x; jmp .l; .l:; print b c", "a = 2; b = 2; c = x; jmp .l; .l:; print 2 x"),
        (Pass::Cse, "a = add x y; jmp .l; .l:; b = add y x", "a = add x y; jmp .l; .l:; b = a"),
        (Pass::Branch, "br false .a .b; .a:; print x; jmp .c; .b:; print y; .c:; ret", "print y; ret"),
        (Pass::Dce, "a = 0; .l:; a = add a 1; b = div a 2; nop; print x; jmp .l", ".l:; print x; jmp .l"),
    ] {
        assert_eq!(after(pass, before), expected);
    }
}

#[test]
fn each_pass_leaves_what_only_looks_like_its_work() {
    for (pass, body) in [
        (Pass::Fold, "a = div 1 0; b = sub 0 x; c = div 0 x"),
        (Pass::Prop, "a = 0; .l:; print a; a = add a 1; jmp .l"),
        (Pass::Prop, "a = x; x = add x 1; print a"),
        (Pass::Cse, "a = sub x y; b = sub y x; x = 1; c = sub x y"),
        (Pass::Cse, "t = lt x y; br t .a .b; .a:; a = add x y; .b:; b = add x y"),
        (Pass::Dce, "a = div x y; ret"),
    ] {
        assert_eq!(after(pass, body), body);
    }
}

#[test]
fn a_pass_that_changes_the_meaning_is_our_failure() {
    let (original, inputs) = bril::read(&super::bril("a = div x y; b = 1; print x")).unwrap();
    let problem = Arc::new(Problem::new(original, inputs).unwrap());
    for wrong in ["print x", "a = div x y; print y", "a = div x y"] {
        let (mut episode, _) = Compilation::start(problem.clone(), 8, false);
        let error = episode.adopt(Pass::Dce, program(wrong)).unwrap_err();
        assert!(matches!(error, EnvError::Failed(cause) if cause.contains("`dce` changed the program's meaning")));
    }
}

/// Unstructured code that reassigns a few variables and jumps anywhere. A counter ends its loops.
fn tangle(rng: &mut Rng) -> Program {
    let mut lines = vec!["n = 0; a = 1; b = x; t = false".to_owned()];
    for block in 0..4 {
        lines.push(format!(".l{block}:; n = add n 1; m = gt n 9; br m .l4 .go{block}; .go{block}:"));
        for _ in 0..rng.below(7) {
            let dest = rng.pick(&["a", "b", "x"]);
            let [p, q] = [(); 2].map(|()| rng.pick(&["a", "b", "x", "y", "a", "x", "0", "1", "-1"]));
            let test = rng.pick(&["t", "t", "true", "false"]);
            lines.push(match rng.below(12) {
                0..3 => format!("{dest} = {p}"),
                3..5 => format!("{dest} = add x y"),
                5..7 => format!("{dest} = {} {p} {q}", rng.pick(&["add", "sub", "mul", "div"])),
                7 => format!("t = {} {p} {q}", rng.pick(&["eq", "lt", "gt", "le", "ge"])),
                8 => format!("t = {} {test}", rng.pick(&["not", "and t", "or t"])),
                9 => format!("print {p} t"),
                _ => format!("br {test} .l{} .l{}", rng.below(5), rng.below(5)),
            });
        }
    }
    program(&(lines.join("; ") + "; .l4:; ret a"))
}

fn check(mut program: Program, order: &[Pass], input: [i64; 2]) {
    let input = input.map(Value::Int);
    let meaning = interpreter::run(&program, &input);
    assert!(matches!(meaning.end, Ok(_) | Err(Halt::DivisionByZero)), "{meaning:?}\n{program}");
    for pass in order {
        let next = pass.apply(&program);
        assert_eq!(interpreter::run(&next, &input), meaning, "{pass:?} on\n{program}");
        assert!(next.cost() <= program.cost());
        program = next;
    }
}

fn inputs() -> impl Strategy<Value = [i64; 2]> {
    prop::array::uniform2(prop_oneof![-3..10i64, any::<i64>()])
}

proptest! {
    #[test]
    fn any_order_keeps_the_meaning_of_generated_programs(
        source in select(&Source::GENERATED), seed: u64, order in vec(select(Pass::VARIANTS), 1..12), input in inputs(),
    ) {
        let problem = generate::problem(generate::shape(source).unwrap(), &held_out(&source.to_string(), seed)).unwrap();
        check(problem.program, &order, input);
    }

    #[test]
    fn any_order_keeps_the_meaning_of_tangled_programs(
        seed: u64, order in vec(select(Pass::VARIANTS), 1..12), input in inputs(),
    ) {
        check(tangle(&mut Rng::new(seed)), &order, input);
    }
}
