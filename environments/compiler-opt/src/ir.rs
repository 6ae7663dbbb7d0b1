//! Programs: Bril's core language, except that an operand may be a literal as well as a variable.

use std::fmt::{self, Display};

/// An index into [`Function::variables`].
pub(crate) type Variable = usize;
/// An index into [`Function::labels`].
pub(crate) type Label = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Int(i64),
    Bool(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Variable(Variable),
    Literal(Value),
}

/// Written and read by Bril's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Op {
    Add,
    Sub,
    Mul,
    Div,
    Eq,
    Lt,
    Gt,
    Le,
    Ge,
    And,
    Or,
}

impl Op {
    pub fn commutes(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Eq | Self::And | Self::Or)
    }

    /// The result, in 64 bits that wrap. A division by zero has none, and nor have operands of the wrong type.
    pub fn apply(self, left: Value, right: Value) -> Option<Value> {
        use Value::{Bool, Int};
        Some(match (self, left, right) {
            (Self::Add, Int(a), Int(b)) => Int(a.wrapping_add(b)),
            (Self::Sub, Int(a), Int(b)) => Int(a.wrapping_sub(b)),
            (Self::Mul, Int(a), Int(b)) => Int(a.wrapping_mul(b)),
            (Self::Div, Int(a), Int(b)) if b != 0 => Int(a.wrapping_div(b)),
            (Self::Eq, Int(a), Int(b)) => Bool(a == b),
            (Self::Lt, Int(a), Int(b)) => Bool(a < b),
            (Self::Gt, Int(a), Int(b)) => Bool(a > b),
            (Self::Le, Int(a), Int(b)) => Bool(a <= b),
            (Self::Ge, Int(a), Int(b)) => Bool(a >= b),
            (Self::And, Bool(a), Bool(b)) => Bool(a && b),
            (Self::Or, Bool(a), Bool(b)) => Bool(a || b),
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expr {
    /// Bril's `const` and `id`.
    Copy(Operand),
    Not(Operand),
    Binary(Op, Operand, Operand),
}

impl Expr {
    pub fn reads(self, variable: Variable) -> bool {
        let operand = Operand::Variable(variable);
        match self {
            Self::Copy(a) | Self::Not(a) => a == operand,
            Self::Binary(_, a, b) => a == operand || b == operand,
        }
    }

    /// The same computation with its operands exchanged, where that is allowed.
    pub fn commuted(self) -> Self {
        match self {
            Self::Binary(op, a, b) if op.commutes() => Self::Binary(op, b, a),
            _ => self,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Instruction {
    Label(Label),
    Assign(Variable, Expr),
    /// `callee` indexes [`Program::functions`].
    Call {
        dest: Option<Variable>,
        callee: usize,
        args: Vec<Operand>,
    },
    Print(Vec<Operand>),
    Jump(Label),
    Branch(Operand, Label, Label),
    Return(Option<Operand>),
    Nop,
}

impl Instruction {
    pub fn dest(&self) -> Option<Variable> {
        match *self {
            Self::Assign(dest, _) => Some(dest),
            Self::Call { dest, .. } => dest,
            _ => None,
        }
    }

    pub fn operands_mut(&mut self) -> Vec<&mut Operand> {
        match self {
            Self::Assign(_, Expr::Copy(a) | Expr::Not(a)) | Self::Branch(a, ..) | Self::Return(Some(a)) => vec![a],
            Self::Assign(_, Expr::Binary(_, a, b)) => vec![a, b],
            Self::Call { args, .. } | Self::Print(args) => args.iter_mut().collect(),
            Self::Label(_) | Self::Jump(_) | Self::Return(None) | Self::Nop => Vec::new(),
        }
    }

    /// The variables that it reads.
    pub fn reads(&self) -> Vec<Variable> {
        let variable = |operand: &mut Operand| match *operand {
            Operand::Variable(variable) => Some(variable),
            Operand::Literal(_) => None,
        };
        self.clone().operands_mut().into_iter().filter_map(variable).collect()
    }

    /// The labels that it may go to.
    pub fn targets(&self) -> Vec<Label> {
        match *self {
            Self::Jump(label) => vec![label],
            Self::Branch(_, yes, no) => vec![yes, no],
            _ => Vec::new(),
        }
    }

    fn cost(&self) -> u32 {
        match self {
            Self::Label(_) => 0,
            Self::Assign(_, Expr::Binary(Op::Mul | Op::Div, ..)) => 3,
            Self::Assign(_, Expr::Binary(..) | Expr::Not(_)) | Self::Branch(..) | Self::Call { .. } => 2,
            Self::Assign(_, Expr::Copy(_)) | Self::Print(_) | Self::Jump(_) | Self::Return(_) | Self::Nop => 1,
        }
    }
}

/// Every index in `body` is in range, and every label that it goes to is placed exactly once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Function {
    pub name: String,
    /// How many of the first variables are parameters.
    pub parameters: usize,
    pub variables: Vec<String>,
    pub labels: Vec<String>,
    pub body: Vec<Instruction>,
}

impl Function {
    /// Where in the body each label is.
    pub fn label_positions(&self) -> Vec<usize> {
        let mut positions = vec![self.body.len(); self.labels.len()];
        for (at, instruction) in self.body.iter().enumerate() {
            if let Instruction::Label(label) = *instruction {
                positions[label] = at;
            }
        }
        positions
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Program {
    pub functions: Vec<Function>,
    /// The function that runs first.
    pub entry: usize,
}

impl Program {
    /// What the agent lowers: the instructions as written, weighted by kind.
    pub fn cost(&self) -> u32 {
        self.functions.iter().flat_map(|function| &function.body).map(Instruction::cost).sum()
    }

    fn line(&self, function: &Function, instruction: &Instruction) -> String {
        let Function { variables, labels, .. } = function;
        let list = |operands: &[Operand]| -> String {
            let word = |operand: &Operand| match *operand {
                Operand::Variable(variable) => format!(" {}", variables[variable]),
                Operand::Literal(value) => format!(" {value}"),
            };
            operands.iter().map(word).collect()
        };
        let action = match *instruction {
            Instruction::Label(label) => format!(".{}:", labels[label]),
            Instruction::Assign(_, Expr::Copy(a)) => list(&[a]).trim_start().into(),
            Instruction::Assign(_, Expr::Not(a)) => format!("not{}", list(&[a])),
            Instruction::Assign(_, Expr::Binary(op, a, b)) => format!("{op}{}", list(&[a, b])),
            Instruction::Call { callee, ref args, .. } => {
                format!("call @{}{}", self.functions[callee].name, list(args))
            }
            Instruction::Print(ref args) => format!("print{}", list(args)),
            Instruction::Jump(label) => format!("jmp .{}", labels[label]),
            Instruction::Branch(test, yes, no) => format!("br{} .{} .{}", list(&[test]), labels[yes], labels[no]),
            Instruction::Return(result) => format!("ret{}", list(result.as_slice())),
            Instruction::Nop => "nop".into(),
        };
        match instruction.dest() {
            Some(dest) => format!("{} = {action}", variables[dest]),
            None => action,
        }
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
        }
    }
}

/// The listing that the agent reads. It has no types or indentation, which would only cost tokens.
impl Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for function in &self.functions {
            writeln!(f, "@{}({})", function.name, function.variables[..function.parameters].join(" "))?;
            for instruction in &function.body {
                writeln!(f, "{}", self.line(function, instruction))?;
            }
        }
        Ok(())
    }
}
