//! A program to optimize, with the runs that fix its meaning and the cost to aim for.

use troupe_environment::Rng;

use crate::{
    interpreter::{self, Halt, MAX_DEPTH, MAX_STEPS, Outcome},
    ir::{Program, Value},
    passes,
};

#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub program: Program,
    /// The cost that the pipeline reaches with no limit on turns.
    pub target: u32,
    runs: Vec<(Vec<Value>, Outcome)>,
}

impl Problem {
    /// Runs `program` on `inputs`, and keeps those on which it finishes.
    pub fn new(program: Program, inputs: Vec<Vec<Value>>) -> Result<Self, String> {
        let mut runs = Vec::new();
        for input in inputs {
            let outcome = interpreter::run(&program, &input);
            match &outcome.end {
                Err(Halt::Invalid(cause)) => return Err(format!("on the input {}, {cause}", list(&input))),
                Err(Halt::Unfinished) => {}
                Ok(_) | Err(Halt::DivisionByZero) => runs.push((input, outcome)),
            }
        }
        if runs.is_empty() {
            return Err(format!(
                "it does not finish within {MAX_STEPS} steps and {MAX_DEPTH} nested calls on any input tried; \
                 give it smaller `inputs`"
            ));
        }
        Ok(Self { target: passes::optimize(&program).cost(), program, runs })
    }

    /// How much cost there is to remove.
    pub fn room(&self) -> u32 {
        self.program.cost() - self.target
    }

    /// Checks that `optimized` prints the same and ends the same way on every input.
    pub fn verify(&self, optimized: &Program) -> Result<(), String> {
        match self.runs.iter().find(|(input, outcome)| interpreter::run(optimized, input) != *outcome) {
            Some((input, _)) => Err(format!("changed the program's meaning on the input {}", list(input))),
            None => Ok(()),
        }
    }
}

/// Arguments of the same types as `example`. They are small, so that loops over them end.
pub(crate) fn inputs_like(example: &[Value]) -> Vec<Vec<Value>> {
    let mut rng = Rng::new(0);
    let ranges: &[(i64, usize)] = &[(0, 1), (1, 1), (1, 4), (2, 8), (2, 8), (5, 20), (-9, 9), (-9, 19)];
    let mut draw = |&(least, count): &(i64, usize)| {
        let like = |value: &Value| match value {
            Value::Int(_) => Value::Int(least + rng.below(count) as i64),
            Value::Bool(_) => Value::Bool(rng.chance(0.5)),
        };
        example.iter().map(like).collect()
    };
    let mut inputs: Vec<_> = ranges.iter().map(&mut draw).collect();
    inputs.dedup();
    inputs
}

fn list(input: &[Value]) -> String {
    format!("[{}]", input.iter().map(Value::to_string).collect::<Vec<_>>().join(", "))
}
