//! Writes programs out of fragments that each need different passes, in different orders.

use troupe_environment::{Fingerprint, Rng};
use troupe_proto::{Split, Task};

use crate::{
    ir::{Expr, Function, Instruction, Label, Op, Operand, Program, Value, Variable},
    options::Source,
    problem::{self, Problem},
};

/// Takes the value computed so far, writes some instructions, and gives the new value.
type Fragment = fn(&mut Writer, Operand) -> Operand;

const ARITHMETIC: [Op; 3] = [Op::Add, Op::Sub, Op::Mul];
const PARAMETERS: [&str; 2] = ["x", "y"];

/// What `source`'s programs have besides two simple fragments, unless they are the user's.
pub(crate) fn shape(source: Source) -> Option<&'static [Fragment]> {
    match source {
        Source::Hinted => Some(&[]),
        Source::Straight => Some(&[Writer::chain, Writer::disguised_repeat, Writer::decoy]),
        Source::Branches => Some(&[Writer::settled_branch, Writer::open_branch]),
        Source::Loops => Some(&[Writer::counted_loop, Writer::settled_branch, Writer::any]),
        Source::Programs => None,
    }
}

/// The problem of `task`. A hash of the listing assigns each program to one split, so that the two share none.
pub(crate) fn problem(shape: &[Fragment], task: &Task) -> Result<Problem, String> {
    let mut rng = Rng::for_task(task);
    loop {
        let program = program(shape, Rng::new(rng.below(1 << 31) as u64));
        let held_out = Fingerprint::default().add(&program.to_string()).finish().as_bytes()[0] < 128;
        if held_out == (task.split() == Split::Eval) {
            let problem = Problem::new(program, problem::inputs_like(&[Value::Int(0); PARAMETERS.len()]))?;
            if problem.room() > 0 {
                return Ok(problem);
            }
        }
    }
}

fn program(shape: &[Fragment], mut rng: Rng) -> Program {
    let mut fragments: Vec<Fragment> = vec![Writer::constant, Writer::repeat, Writer::identity, Writer::dead];
    rng.shuffle(&mut fragments);
    fragments.truncate(2);
    fragments.extend(shape);
    rng.shuffle(&mut fragments);
    let variables = PARAMETERS.map(String::from).into();
    let function = Function { name: "main".into(), parameters: PARAMETERS.len(), variables, ..Function::default() };
    let mut writer = Writer { rng, function };
    let result = fragments.iter().fold(Operand::Variable(0), |value, fragment| fragment(&mut writer, value));
    writer.emit(Instruction::Print(vec![result]));
    Program { functions: vec![writer.function], entry: 0 }
}

fn int(value: i64) -> Operand {
    Operand::Literal(Value::Int(value))
}

pub(crate) struct Writer {
    rng: Rng,
    function: Function,
}

/// The fragments.
impl Writer {
    fn any(&mut self, value: Operand) -> Operand {
        let fragments: [Fragment; 7] = [
            Self::constant,
            Self::chain,
            Self::repeat,
            Self::disguised_repeat,
            Self::identity,
            Self::dead,
            Self::decoy,
        ];
        self.rng.pick(&fragments)(self, value)
    }

    /// One operation on constants, which may have to be propagated first.
    fn constant(&mut self, value: Operand) -> Operand {
        let mut known = self.digit();
        if self.rng.chance(0.4) {
            known = self.set(Expr::Copy(known));
        }
        let known = self.with_digit(known);
        self.combine(value, known)
    }

    /// Constants that depend on each other, so that folding and propagation must alternate.
    fn chain(&mut self, value: Operand) -> Operand {
        let first = self.digit();
        let known = (0..2 + self.rng.below(2)).fold(first, |known, _| self.with_digit(known));
        self.combine(value, known)
    }

    fn repeat(&mut self, value: Operand) -> Operand {
        self.twice(value, value)
    }

    /// A repeat that shows only once a copy has been propagated.
    fn disguised_repeat(&mut self, value: Operand) -> Operand {
        let copy = self.set(Expr::Copy(value));
        self.twice(value, copy)
    }

    fn identity(&mut self, value: Operand) -> Operand {
        let (op, neutral) = *self.rng.pick(&[(Op::Add, 0), (Op::Sub, 0), (Op::Mul, 1), (Op::Div, 1)]);
        let same = self.set(Expr::Binary(op, value, int(neutral)));
        self.with_digit(same)
    }

    fn dead(&mut self, value: Operand) -> Operand {
        self.with_digit(value);
        value
    }

    /// What looks like a repeat but is none, because an operand changes in between.
    fn decoy(&mut self, value: Operand) -> Operand {
        let changing = self.variable();
        self.emit(Instruction::Assign(changing, Expr::Binary(Op::Add, value, Operand::Variable(1))));
        let expr = Expr::Binary(Op::Mul, Operand::Variable(changing), self.digit());
        let first = self.set(expr);
        self.increase(changing, first);
        self.set(expr)
    }

    /// A branch that always goes one way. What its arms set is constant only once the other arm is gone.
    fn settled_branch(&mut self, value: Operand) -> Operand {
        let mut known = self.digit();
        if self.rng.chance(0.5) {
            known = self.set(Expr::Copy(known));
        }
        let mut arms: [Fragment; 2] = [Self::any, |writer, _| writer.digit()];
        self.rng.shuffle(&mut arms);
        let chosen = self.branch(known, value, arms);
        self.combine(value, chosen)
    }

    /// A branch on the input, with an expression that is computed both before and after it.
    fn open_branch(&mut self, value: Operand) -> Operand {
        let expr = Expr::Binary(Op::Mul, value, Operand::Variable(1));
        let before = self.set(expr);
        let chosen = self.branch(Operand::Variable(1), before, [Self::any, Self::with_digit]);
        let after = self.set(expr);
        self.combine(chosen, after)
    }

    /// A loop with two running totals, of which only one is used.
    fn counted_loop(&mut self, value: Operand) -> Operand {
        let [head, body, done] = self.labels(["loop", "body", "done"]);
        let [count, total, unused] = [int(0), value, int(0)].map(|start| {
            let variable = self.variable();
            self.emit(Instruction::Assign(variable, Expr::Copy(start)));
            variable
        });
        self.emit(Instruction::Label(head));
        let limit = self.digit();
        let more = self.set(Expr::Binary(Op::Lt, Operand::Variable(count), limit));
        self.emit(Instruction::Branch(more, body, done));
        self.emit(Instruction::Label(body));
        let term = self.any(Operand::Variable(count));
        self.increase(total, term);
        self.increase(unused, term);
        self.increase(count, int(1));
        self.emit(Instruction::Jump(head));
        self.emit(Instruction::Label(done));
        Operand::Variable(total)
    }
}

/// What fragments are made of.
impl Writer {
    fn branch(&mut self, tested: Operand, value: Operand, [first, second]: [Fragment; 2]) -> Operand {
        let [yes, no, end] = self.labels(["then", "else", "end"]);
        let comparison = Expr::Binary(*self.rng.pick(&[Op::Lt, Op::Gt, Op::Le, Op::Ge]), tested, self.digit());
        let test = self.set(comparison);
        let chosen = self.variable();
        self.emit(Instruction::Branch(test, yes, no));
        for (label, arm) in [(yes, first), (no, second)] {
            self.emit(Instruction::Label(label));
            let result = arm(self, value);
            self.emit(Instruction::Assign(chosen, Expr::Copy(result)));
            if label == yes {
                self.emit(Instruction::Jump(end));
            }
        }
        self.emit(Instruction::Label(end));
        Operand::Variable(chosen)
    }

    fn twice(&mut self, value: Operand, same: Operand) -> Operand {
        let op = *self.rng.pick(&ARITHMETIC);
        let other = if self.rng.chance(0.5) { Operand::Variable(1) } else { self.digit() };
        let first = self.set(Expr::Binary(op, value, other));
        let second = self.set(Expr::Binary(op, same, other).commuted());
        let op = *self.rng.pick(&[Op::Add, Op::Mul]);
        self.set(Expr::Binary(op, first, second))
    }

    fn increase(&mut self, variable: Variable, by: Operand) {
        self.emit(Instruction::Assign(variable, Expr::Binary(Op::Add, Operand::Variable(variable), by)));
    }

    fn with_digit(&mut self, value: Operand) -> Operand {
        let digit = self.digit();
        self.combine(value, digit)
    }

    fn combine(&mut self, left: Operand, right: Operand) -> Operand {
        let op = *self.rng.pick(&ARITHMETIC);
        self.set(Expr::Binary(op, left, right))
    }

    fn digit(&mut self) -> Operand {
        int(2 + self.rng.below(8) as i64)
    }

    fn set(&mut self, expr: Expr) -> Operand {
        let dest = self.variable();
        self.emit(Instruction::Assign(dest, expr));
        Operand::Variable(dest)
    }

    /// A new variable. Single letters come first, since they are one token each.
    fn variable(&mut self) -> Variable {
        let variable = self.function.variables.len();
        let letter = ('a'..='w').nth(variable - PARAMETERS.len());
        self.function.variables.push(letter.map_or_else(|| format!("v{variable}"), String::from));
        variable
    }

    fn labels(&mut self, names: [&str; 3]) -> [Label; 3] {
        let first = self.function.labels.len();
        self.function.labels.extend(names.map(|name| format!("{name}{}", first / names.len() + 1)));
        [first, first + 1, first + 2]
    }

    fn emit(&mut self, instruction: Instruction) {
        self.function.body.push(instruction);
    }
}
