//! TensorBoard's event file: every number of `metrics.jsonl` and `eval.jsonl`, as a scalar.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
    time::SystemTime,
};

use prost::Message;
use serde_json::{Map, Value};
use troupe_run::{Follower, files::names_in, layout::LOGS};

use super::Logger;

/// Around a number, which is the time at which the file was begun.
const NAME: (&str, &str) = ("events.out.tfevents.", ".troupe");
/// `SessionLog.START`. A TensorBoard that meets it again forgets what it has read.
const START: i32 = 1;

// The fields of TensorBoard's `event.proto` and `summary.proto` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional so that 0 is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// One log, and the prefix of its tags.
struct Source {
    prefix: &'static str,
    log: Follower,
    /// Those seen so far. One that a step lacks is 0 there, or its curve would bridge that step.
    stop_reasons: BTreeSet<String>,
}

impl Source {
    fn event(&mut self, mut line: Map<String, Value>, now: f64) -> Option<Event> {
        let step = line.remove("step")?.as_i64()?;
        let wall_time = line.remove("unix_time").and_then(|time| time.as_f64()).unwrap_or(now);
        if let Some(Value::Object(counts)) = line.get_mut("stop_reasons") {
            self.stop_reasons.extend(counts.keys().cloned());
            for reason in &self.stop_reasons {
                counts.entry(reason).or_insert(0.into());
            }
        }
        let mut value = Vec::new();
        flatten(self.prefix.into(), &Value::Object(line), &mut value);
        Some(Event { wall_time, step, summary: Some(Summary { value }), ..Event::default() })
    }
}

fn flatten(tag: String, value: &Value, scalars: &mut Vec<Scalar>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, it)| flatten(format!("{tag}/{name}"), it, scalars)),
        _ => scalars.extend(value.as_f64().map(|number| Scalar { tag, simple_value: Some(number as f32) })),
    }
}

pub(super) struct Events {
    sources: [Source; 2],
    file: BufWriter<File>,
    /// The time of lines that state none.
    began: f64,
}

impl Events {
    /// A record is its length and its bytes, each followed by its checksum.
    fn write(&mut self, event: &Event) -> io::Result<()> {
        let bytes = event.encode_to_vec();
        [&(bytes.len() as u64).to_le_bytes()[..], &bytes].into_iter().try_for_each(|part| {
            let masked = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.file.write_all(part).and_then(|()| self.file.write_all(&masked.to_le_bytes()))
        })
    }
}

impl Logger for Events {
    const FILE: &str = "tensorboard";

    fn open(folder: &Path) -> anyhow::Result<Self> {
        let ([metrics, eval, _], own) = (LOGS, folder.join(Self::FILE));
        fs::create_dir_all(&own)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        // A TensorBoard that is running moves on only to a later name, and only while the file that it is at exists.
        let mut number = now.as_secs();
        for name in names_in(&own)? {
            let earlier = name.strip_prefix(NAME.0).and_then(|rest| rest.strip_suffix(NAME.1)?.parse::<u64>().ok());
            if let Some(earlier) = earlier {
                number = number.max(earlier.saturating_add(1));
                File::create(own.join(name))?;
            }
        }
        let source =
            |prefix, log| Source { prefix, log: Follower::new(folder.join(log)), stop_reasons: BTreeSet::new() };
        let file = BufWriter::new(File::create(own.join(format!("{}{number:010}{}", NAME.0, NAME.1)))?);
        let wall_time = now.as_secs_f64();
        let mut events = Self { sources: [source("train", metrics), source("eval", eval)], file, began: wall_time };
        events.write(&Event { wall_time, file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        events.write(&Event { wall_time, session_log: Some(SessionLog { status: START }), ..Event::default() })?;
        Ok(events)
    }

    fn advance(&mut self) -> anyhow::Result<bool> {
        for source in &mut self.sources {
            if let Some(line) = source.log.read()? {
                if let Some(event) = source.event(line, self.began) {
                    self.write(&event)?;
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn flush(&mut self, _last: bool) -> anyhow::Result<()> {
        Ok(self.file.flush()?)
    }
}
