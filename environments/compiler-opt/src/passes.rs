//! The optimization passes. Each does one thing and leaves work for the others, which is why order matters.
//!
//! No pass changes a program's meaning, raises its cost, or makes a run longer.

use std::collections::BTreeSet;

use strum::VariantArray;

use crate::{
    dataflow,
    ir::{Expr, Function, Instruction, Op, Operand, Program, Value},
};

/// In the order of a conventional pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Pass {
    Fold,
    Cse,
    Prop,
    Branch,
    Dce,
}

impl Pass {
    pub fn apply(self, program: &Program) -> Program {
        let mut program = program.clone();
        program.functions.iter_mut().for_each(match self {
            Self::Fold => fold_constants,
            Self::Cse => reuse_subexpressions,
            Self::Prop => propagate,
            Self::Branch => simplify_branches,
            Self::Dce => remove_dead_code,
        });
        program
    }
}

/// The program after the pipeline has been repeated until it changes nothing.
pub(crate) fn optimize(program: &Program) -> Program {
    /// More than any episode has turns for.
    const MAX_ROUNDS: u32 = super::options::MAX_TURNS;
    let mut program = program.clone();
    for _ in 0..MAX_ROUNDS {
        let next = Pass::VARIANTS.iter().fold(program.clone(), |program, pass| pass.apply(&program));
        if next == program {
            break;
        }
        program = next;
    }
    program
}

fn fold_constants(function: &mut Function) {
    for instruction in &mut function.body {
        if let Instruction::Assign(_, expr) = instruction
            && let Some(result) = folded(*expr)
        {
            *expr = Expr::Copy(result);
        }
    }
}

fn folded(expr: Expr) -> Option<Operand> {
    use self::{Operand::Literal, Value::*};
    let identity = |expr| match expr {
        Expr::Binary(Op::Add | Op::Sub, a, Literal(Int(0)))
        | Expr::Binary(Op::Mul | Op::Div, a, Literal(Int(1)))
        | Expr::Binary(Op::And, a, Literal(Bool(true)))
        | Expr::Binary(Op::Or, a, Literal(Bool(false)))
        | Expr::Binary(Op::Mul, _, a @ Literal(Int(0)))
        | Expr::Binary(Op::And, _, a @ Literal(Bool(false)))
        | Expr::Binary(Op::Or, _, a @ Literal(Bool(true))) => Some(a),
        Expr::Binary(Op::Sub, a, b) if a == b => Some(Literal(Int(0))),
        _ => None,
    };
    match expr {
        Expr::Not(Literal(Bool(value))) => Some(Literal(Bool(!value))),
        Expr::Binary(op, Literal(a), Literal(b)) => op.apply(a, b).map(Literal),
        _ => identity(expr).or_else(|| identity(expr.commuted())),
    }
}

fn reuse_subexpressions(function: &mut Function) {
    let available = dataflow::available(function);
    for (instruction, facts) in function.body.iter_mut().zip(available) {
        if let Instruction::Assign(_, expr @ (Expr::Binary(..) | Expr::Not(_))) = instruction
            && let Some((holder, _)) =
                facts.into_iter().flatten().find(|(_, known)| known == expr || known.commuted() == *expr)
        {
            *expr = Expr::Copy(Operand::Variable(holder));
        }
    }
}

fn propagate(function: &mut Function) {
    let available = dataflow::available(function);
    for (instruction, facts) in function.body.iter_mut().zip(available) {
        let facts = facts.unwrap_or_default();
        for operand in instruction.operands_mut() {
            // Copies form no cycle, because setting a variable ends every fact that reads it.
            while let Operand::Variable(variable) = operand
                && let Some(Expr::Copy(source)) = facts.get(variable)
            {
                *operand = *source;
            }
        }
    }
}

fn simplify_branches(function: &mut Function) {
    for instruction in &mut function.body {
        match *instruction {
            Instruction::Branch(Operand::Literal(Value::Bool(test)), yes, no) => {
                *instruction = Instruction::Jump(if test { yes } else { no });
            }
            Instruction::Branch(_, yes, no) if yes == no => *instruction = Instruction::Jump(yes),
            _ => {}
        }
    }
    let mut reached = dataflow::available(function).into_iter();
    function.body.retain(|_| reached.next().flatten().is_some());
    for at in (0..function.body.len()).rev() {
        if let Instruction::Jump(target) = function.body[at] {
            let mut labels = function.body[at + 1..].iter().take_while(|next| matches!(next, Instruction::Label(_)));
            if labels.any(|label| *label == Instruction::Label(target)) {
                function.body.remove(at);
            }
        }
    }
    let targets: BTreeSet<_> = function.body.iter().flat_map(Instruction::targets).collect();
    function.body.retain(|instruction| !matches!(instruction, Instruction::Label(label) if !targets.contains(label)));
}

fn remove_dead_code(function: &mut Function) {
    function.body.retain(|instruction| {
        !matches!(instruction, Instruction::Assign(dest, Expr::Copy(Operand::Variable(source))) if dest == source)
    });
    let has_effect = |instruction: &Instruction| match instruction {
        // An unused quotient can still stop the program.
        Instruction::Assign(_, Expr::Binary(Op::Div, _, divisor)) => {
            !matches!(divisor, Operand::Literal(Value::Int(divisor)) if *divisor != 0)
        }
        Instruction::Assign(..) | Instruction::Nop => false,
        _ => true,
    };
    let mut needed = dataflow::needed(function, has_effect).into_iter();
    function.body.retain(|_| needed.next() == Some(true));
}
