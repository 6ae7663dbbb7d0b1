//! Reads one program in Bril's JSON form, and checks everything that the passes and the interpreter rely on.

use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::{
    ir::{Expr, Function, Instruction, Op, Operand, Program, Value},
    problem,
};

/// The agent reads the whole listing, and the analyses are quadratic in it.
const MAX_INSTRUCTIONS: usize = 1000;

#[derive(Deserialize)]
#[serde(expecting = "a function: an object with `name` and `instrs`")]
struct RawFunction {
    name: String,
    #[serde(default)]
    args: Vec<Parameter>,
    instrs: Vec<Json>,
}

#[derive(Deserialize)]
#[serde(expecting = "a parameter: an object with `name` and `type`")]
struct Parameter {
    name: String,
    r#type: Json,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object with `op` or `label`")]
struct RawInstruction {
    label: Option<String>,
    op: Option<String>,
    dest: Option<String>,
    r#type: Option<Json>,
    value: Option<Json>,
    args: Vec<Json>,
    labels: Vec<String>,
    funcs: Vec<String>,
}

/// Whether `json` is a bare list of instructions, as opposed to a list of programs.
pub(crate) fn is_body(json: &Json) -> bool {
    json.get(0).is_some_and(|first| first.get("op").or(first.get("label")).is_some())
}

/// The program, and the inputs to run it on.
pub(crate) fn read(json: &Json) -> Result<(Program, Vec<Vec<Value>>), String> {
    let raw = match json.get("functions") {
        Some(functions) => Vec::<RawFunction>::deserialize(functions),
        None if is_body(json) => Vec::deserialize(json!([{ "name": "main", "instrs": json }])),
        None => return Err("expected an object with `functions`, or a list of instructions".into()),
    };
    let raw = raw.map_err(|error| format!("in `functions`: {error}"))?;
    let size: usize = raw.iter().map(|function| function.instrs.len()).sum();
    if size > MAX_INSTRUCTIONS {
        return Err(format!("it has {size} instructions, and the limit is {MAX_INSTRUCTIONS}"));
    }
    let names = distinct("function", raw.iter().map(|function| function.name.as_str()))?;
    let entry = find("function", &names, "main").or_else(|cause| if raw.len() == 1 { Ok(0) } else { Err(cause) })?;
    let read = |function: &RawFunction| {
        read_function(function, &raw, &names).map_err(|cause| format!("@{}: {cause}", function.name))
    };
    let functions = raw.iter().map(read).collect::<Result<_, _>>()?;
    Ok((Program { functions, entry }, read_inputs(json.get("inputs"), &raw[entry])?))
}

fn read_inputs(given: Option<&Json>, entry: &RawFunction) -> Result<Vec<Vec<Value>>, String> {
    let example = entry.args.iter().map(|parameter| example_of(&parameter.r#type)).collect::<Result<Vec<_>, _>>()?;
    let Some(given) = given else { return Ok(problem::inputs_like(&example)) };
    let read = |input: &Json| -> Option<Vec<Value>> {
        let args = input.as_array().filter(|args| args.len() == example.len())?;
        args.iter().zip(&example).map(|(arg, like)| literal(arg).filter(|value| same_type(value, like))).collect()
    };
    let inputs = given.as_array().filter(|inputs| !inputs.is_empty());
    inputs.and_then(|inputs| inputs.iter().map(read).collect()).ok_or_else(|| {
        let example: Vec<_> = example.iter().map(Value::to_string).collect();
        format!("`inputs` must be lists of arguments for @{}, such as [[{}]]", entry.name, example.join(", "))
    })
}

fn read_function(raw: &RawFunction, functions: &[RawFunction], names: &[String]) -> Result<Function, String> {
    let field = |key: &'static str| raw.instrs.iter().filter_map(move |instruction| instruction.get(key)?.as_str());
    let labels = distinct("label", field("label"))?;
    let mut variables = distinct("parameter", raw.args.iter().map(|parameter| parameter.name.as_str()))?;
    raw.args.iter().try_for_each(|parameter| example_of(&parameter.r#type).map(drop))?;
    for dest in field("dest") {
        if !variables.iter().any(|known| known == dest) {
            variables.push(dest.into());
        }
    }
    let scope = Scope { variables: &variables, labels: &labels, functions, names };
    let read = |(index, json)| scope.instruction(json).map_err(|cause| format!("instruction {}: {cause}", index + 1));
    let body = raw.instrs.iter().enumerate().map(read).collect::<Result<_, _>>()?;
    Ok(Function { name: raw.name.clone(), parameters: raw.args.len(), variables, labels, body })
}

/// What the names in a function's instructions may refer to.
struct Scope<'a> {
    variables: &'a [String],
    labels: &'a [String],
    functions: &'a [RawFunction],
    names: &'a [String],
}

impl Scope<'_> {
    fn instruction(&self, json: &Json) -> Result<Instruction, String> {
        let raw = RawInstruction::deserialize(json).map_err(|error| error.to_string())?;
        let op = match (&raw.op, &raw.label) {
            (Some(op), None) => op.as_str(),
            (None, Some(label)) => return find("label", self.labels, label).map(Instruction::Label),
            _ => return Err("it needs either `op` or `label`".into()),
        };
        let dest = raw.dest.as_ref().map(|name| find("variable", self.variables, name)).transpose()?;
        let assign = |expr| Ok(Instruction::Assign(dest.ok_or(format!("`{op}` needs a `dest`"))?, expr));
        let all_args = || raw.args.iter().map(|arg| self.operand(arg)).collect::<Result<Vec<_>, _>>();
        let args = |count| counted(op, "args", count, all_args()?);
        let labels = |count| {
            let labels = raw.labels.iter().map(|name| find("label", self.labels, name));
            counted(op, "labels", count, labels.collect::<Result<_, _>>()?)
        };
        let declared = raw.r#type.as_ref().map(example_of).transpose();
        let instruction = match op {
            "const" => assign(Expr::Copy(Operand::Literal(constant(&raw, declared.clone()?)?))),
            "id" => assign(Expr::Copy(args(1)?[0])),
            "not" => assign(Expr::Not(args(1)?[0])),
            "jmp" => Ok(Instruction::Jump(labels(1)?[0])),
            "br" => Ok(Instruction::Branch(args(1)?[0], labels(2)?[0], labels(2)?[1])),
            "ret" => Ok(Instruction::Return(args(raw.args.len().min(1))?.pop())),
            "print" => Ok(Instruction::Print(all_args()?)),
            "nop" => Ok(Instruction::Nop),
            "call" => {
                let callee = find("function", self.names, &counted(op, "funcs", 1, raw.funcs.clone())?[0])?;
                Ok(Instruction::Call { dest, callee, args: args(self.functions[callee].args.len())? })
            }
            _ => match op.parse::<Op>() {
                Ok(known) => assign(Expr::Binary(known, args(2)?[0], args(2)?[1])),
                Err(_) => Err(format!("unsupported operation `{op}`; only Bril's core operations are supported")),
            },
        };
        // An unsupported operation says more than the unsupported type that comes with it.
        instruction.and_then(|instruction| declared.map(|_| instruction))
    }

    fn operand(&self, arg: &Json) -> Result<Operand, String> {
        let name = arg.as_str().map_or_else(|| arg.to_string(), String::from);
        let variable = find("variable", self.variables, &name).map(Operand::Variable);
        variable.or_else(|cause| literal(arg).map(Operand::Literal).ok_or(cause))
    }
}

fn constant(raw: &RawInstruction, declared: Option<Value>) -> Result<Value, String> {
    let json = match (&raw.value, raw.args.as_slice()) {
        (Some(json), []) | (None, [json]) => json,
        _ => return Err("`const` needs one `value`".into()),
    };
    match literal(json) {
        None => Err(format!("the value {json} is neither a 64-bit int nor a bool")),
        Some(value) if declared.is_some_and(|like| !same_type(&value, &like)) => {
            Err(format!("the value {json} is not of the declared type"))
        }
        Some(value) => Ok(value),
    }
}

fn literal(json: &Json) -> Option<Value> {
    match json {
        Json::Bool(value) => Some(Value::Bool(*value)),
        Json::String(text) => text.parse().map(Value::Int).ok().or_else(|| text.parse().map(Value::Bool).ok()),
        _ => json.as_i64().map(Value::Int),
    }
}

/// A value of the type that `name` names.
fn example_of(name: &Json) -> Result<Value, String> {
    match name.as_str() {
        Some("int") => Ok(Value::Int(1)),
        Some("bool") => Ok(Value::Bool(true)),
        _ => Err(format!("unsupported type {name}; only int and bool are supported")),
    }
}

fn same_type(a: &Value, b: &Value) -> bool {
    std::mem::discriminant(a) == std::mem::discriminant(b)
}

fn counted<T>(op: &str, field: &str, count: usize, items: Vec<T>) -> Result<Vec<T>, String> {
    if items.len() == count {
        Ok(items)
    } else {
        Err(format!("`{op}` needs {count} in `{field}`, not {}", items.len()))
    }
}

fn find(kind: &str, names: &[String], name: &str) -> Result<usize, String> {
    names.iter().position(|known| known == name).ok_or_else(|| format!("the {kind} `{name}` is never defined"))
}

fn distinct<'a>(kind: &str, names: impl Iterator<Item = &'a str>) -> Result<Vec<String>, String> {
    let mut seen = Vec::new();
    for name in names.map(String::from) {
        if seen.contains(&name) {
            return Err(format!("the {kind} `{name}` is defined twice"));
        }
        seen.push(name);
    }
    Ok(seen)
}
