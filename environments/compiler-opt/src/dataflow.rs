//! What is known at each instruction of a function, over all the paths through it.

use std::collections::{BTreeMap, BTreeSet};

use crate::ir::{Expr, Function, Instruction, Variable};

/// Variables whose value is certain to equal an expression, were it computed again now.
pub(crate) type Facts = BTreeMap<Variable, Expr>;

/// The instructions that may run right after each one.
fn successors(function: &Function) -> Vec<Vec<usize>> {
    let positions = function.label_positions();
    let after = |(at, instruction): (usize, &Instruction)| match instruction {
        Instruction::Jump(_) | Instruction::Branch(..) | Instruction::Return(_) => {
            instruction.targets().into_iter().map(|label| positions[label]).collect()
        }
        _ => (at + 1..function.body.len()).take(1).collect(),
    };
    function.body.iter().enumerate().map(after).collect()
}

/// The facts that hold before each instruction, or `None` where no path leads.
pub(crate) fn available(function: &Function) -> Vec<Option<Facts>> {
    let successors = successors(function);
    let mut before: Vec<_> = (0..function.body.len()).map(|at| (at == 0).then(Facts::new)).collect();
    let mut pending: BTreeSet<_> = (0..function.body.len()).take(1).collect();
    while let Some(at) = pending.pop_first() {
        let mut facts = before[at].clone().unwrap_or_default();
        if let Some(dest) = function.body[at].dest() {
            facts.retain(|&holder, expr| holder != dest && !expr.reads(dest));
        }
        if let Instruction::Assign(dest, expr) = function.body[at]
            && !expr.reads(dest)
        {
            facts.insert(dest, expr);
        }
        for &next in &successors[at] {
            let count = before[next].as_ref().map(Facts::len);
            let known = before[next].get_or_insert_with(|| facts.clone());
            known.retain(|holder, expr| facts.get(holder) == Some(expr));
            if count != Some(known.len()) {
                pending.insert(next);
            }
        }
    }
    before
}

/// Whether each instruction has an effect, or sets a value that can reach one.
///
/// Only needed instructions keep their operands alive, so a chain or a cycle of useless values is found at once.
pub(crate) fn needed(function: &Function, has_effect: impl Fn(&Instruction) -> bool) -> Vec<bool> {
    let successors = successors(function);
    let mut needed: Vec<_> = function.body.iter().map(has_effect).collect();
    let mut live_before = vec![BTreeSet::new(); function.body.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (at, instruction) in function.body.iter().enumerate().rev() {
            let mut live: BTreeSet<_> = successors[at].iter().flat_map(|&next| &live_before[next]).copied().collect();
            needed[at] |= instruction.dest().is_some_and(|dest| live.remove(&dest));
            if needed[at] {
                live.extend(instruction.reads());
            }
            changed |= live != live_before[at];
            live_before[at] = live;
        }
    }
    needed
}
