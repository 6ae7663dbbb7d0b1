//! Runs a program. What it prints and how it ends are its meaning, which no pass may change.

use crate::ir::{Expr, Function, Instruction, Op, Operand, Program, Value};

/// The most instructions that one run may execute, with each printed value counting as one more.
pub(crate) const MAX_STEPS: usize = 100_000;
/// The deepest that calls may nest.
pub(crate) const MAX_DEPTH: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Outcome {
    pub printed: Vec<Vec<Value>>,
    pub end: Result<Option<Value>, Halt>,
}

/// Why a run ended without returning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    /// Part of the meaning, like a result.
    DivisionByZero,
    /// A limit was reached, so the meaning is not known.
    Unfinished,
    /// The program broke a rule of the language, so it has no meaning.
    Invalid(String),
}

pub(crate) fn run(program: &Program, input: &[Value]) -> Outcome {
    let positions: Vec<_> = program.functions.iter().map(Function::label_positions).collect();
    let mut machine = Machine { program, positions: &positions, printed: Vec::new(), steps: 0 };
    let end = machine.call(program.entry, input, 0);
    Outcome { printed: machine.printed, end }
}

struct Machine<'a> {
    program: &'a Program,
    positions: &'a [Vec<usize>],
    printed: Vec<Vec<Value>>,
    steps: usize,
}

impl Machine<'_> {
    fn call(&mut self, index: usize, args: &[Value], depth: usize) -> Result<Option<Value>, Halt> {
        let (function, positions) = (&self.program.functions[index], &self.positions[index]);
        let mut frame = Frame { function, values: args.iter().copied().map(Some).collect() };
        frame.values.resize(function.variables.len(), None);
        let mut next = 0;
        while let Some(instruction) = function.body.get(next) {
            next += 1;
            self.steps += 1;
            if self.steps > MAX_STEPS || depth > MAX_DEPTH {
                return Err(Halt::Unfinished);
            }
            match *instruction {
                Instruction::Label(_) | Instruction::Nop => {}
                Instruction::Assign(dest, expr) => frame.values[dest] = Some(frame.evaluate(expr)?),
                Instruction::Call { dest, callee, ref args } => {
                    let result = self.call(callee, &frame.read_all(args)?, depth + 1)?;
                    if let Some(dest) = dest {
                        frame.values[dest] = result;
                    }
                }
                Instruction::Print(ref args) => {
                    self.steps += args.len();
                    self.printed.push(frame.read_all(args)?);
                }
                Instruction::Jump(label) => next = positions[label],
                Instruction::Branch(test, yes, no) => next = positions[if frame.test(test)? { yes } else { no }],
                Instruction::Return(result) => return result.map(|operand| frame.read(operand)).transpose(),
            }
        }
        Ok(None)
    }
}

struct Frame<'a> {
    function: &'a Function,
    values: Vec<Option<Value>>,
}

impl Frame<'_> {
    fn evaluate(&self, expr: Expr) -> Result<Value, Halt> {
        match expr {
            Expr::Copy(a) => self.read(a),
            Expr::Not(a) => Ok(Value::Bool(!self.test(a)?)),
            Expr::Binary(op, a, b) => match (op, self.read(a)?, self.read(b)?) {
                (Op::Div, Value::Int(_), Value::Int(0)) => Err(Halt::DivisionByZero),
                (_, a, b) => op.apply(a, b).ok_or_else(|| self.invalid(format!("cannot `{op}` {a} and {b}"))),
            },
        }
    }

    fn read(&self, operand: Operand) -> Result<Value, Halt> {
        match operand {
            Operand::Literal(value) => Ok(value),
            Operand::Variable(variable) => self.values[variable]
                .ok_or_else(|| self.invalid(format!("reads `{}` before it is set", self.function.variables[variable]))),
        }
    }

    fn read_all(&self, operands: &[Operand]) -> Result<Vec<Value>, Halt> {
        operands.iter().map(|&operand| self.read(operand)).collect()
    }

    fn test(&self, operand: Operand) -> Result<bool, Halt> {
        match self.read(operand)? {
            Value::Bool(value) => Ok(value),
            Value::Int(value) => Err(self.invalid(format!("needs a bool but has {value}"))),
        }
    }

    fn invalid(&self, problem: String) -> Halt {
        Halt::Invalid(format!("@{} {problem}", self.function.name))
    }
}
