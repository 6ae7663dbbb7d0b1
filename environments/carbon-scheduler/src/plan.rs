//! Reads and writes replies: a JSON object with an order for each waiting job, alone or inside other text.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use troupe_proto::Reply;

use crate::board::Board;

pub(crate) const DEFER: &str = "defer";
/// Bounds the memory that parsing takes.
const MAX_REPLY_BYTES: usize = 64 << 10;

type Object = Map<String, Value>;

/// What to do with one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Run it in the board's region of this index, from this hour of the day.
    Book { region: usize, start: usize },
    /// Decide in an hour.
    Defer,
}

/// The reply that gives `orders`, one for each of the board's jobs.
pub(crate) fn write(board: &Board, orders: &[Order]) -> Reply {
    let value = |order: &Order| match *order {
        Order::Book { region, start } => json!({"region": board.regions[region].name, "start": start}),
        Order::Defer => json!(DEFER),
    };
    let plan = board.jobs.iter().zip(orders).map(|(job, order)| (job.name.into(), value(order)));
    Reply::text(Value::Object(plan.collect()).to_string())
}

/// An order for each of the board's jobs, or what is wrong in words for the model. They never quote the reply.
pub(crate) fn read(board: &Board, reply: &Reply) -> Result<Vec<Order>, String> {
    if reply.cut_off || reply.text.len() > MAX_REPLY_BYTES {
        return Err("The reply was too long.".into());
    }
    // The last one counts, since a model that thinks aloud writes its drafts first.
    let plan = attempts(&reply.text)
        .filter_map(|(object, _)| object)
        .filter(|object| board.jobs.iter().any(|job| object.contains_key(job.name)))
        .last()
        .ok_or("No JSON object named a waiting job.")?;
    if plan.keys().any(|name| board.jobs.iter().all(|job| job.name != name)) {
        return Err("Name only the waiting jobs.".into());
    }
    let order_for = |name| order(board, plan.get(name)).map_err(|problem| format!("Job {name} {problem}."));
    board.jobs.iter().map(|job| order_for(job.name)).collect()
}

fn order(board: &Board, value: Option<&Value>) -> Result<Order, &'static str> {
    match value.ok_or("was left out")? {
        Value::String(word) if word.eq_ignore_ascii_case(DEFER) => Ok(Order::Defer),
        Value::Object(fields) if fields.len() == 2 => {
            let name = fields.get("region").and_then(Value::as_str).unwrap_or_default();
            let region = board.regions.iter().position(|region| region.name.eq_ignore_ascii_case(name));
            let hour = fields.get("start").and_then(Value::as_f64);
            let start = (board.now..board.now + board.bookable).find(|&start| hour == Some(start as f64));
            Ok(Order::Book {
                region: region.ok_or("needs a listed region")?,
                start: start.ok_or("needs a start that can be booked, as a number")?,
            })
        }
        _ => Err("needs just a region and a start, or \"defer\""),
    }
}

/// Tries to read an object at opening braces of `text`, and gives each outcome with the bytes that it took.
///
/// No byte is read more than twice: a failure resumes at the last brace that it passed, and not at the first.
pub(crate) fn attempts(text: &str) -> impl Iterator<Item = (Option<Object>, usize)> {
    let is_brace = |byte: &u8| *byte == b'{';
    let mut rest = text.as_bytes();
    std::iter::from_fn(move || {
        rest = &rest[rest.iter().position(is_brace)?..];
        let mut unread = rest;
        let object = Object::deserialize(&mut serde_json::Deserializer::from_reader(&mut unread)).ok();
        let taken = rest.len() - unread.len();
        let retry = rest[..taken].iter().rposition(is_brace).filter(|&at| at > 0 && object.is_none());
        rest = &rest[retry.unwrap_or(taken)..];
        Some((object, taken))
    })
}
