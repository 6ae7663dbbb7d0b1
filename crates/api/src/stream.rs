//! An answer that grows, as server-sent events.

use std::{fmt::Write, mem::discriminant, sync::Arc};

use serde_json::{Value, json};

use crate::{Answer, Api, Error, Part, Request};

/// What happens in a stream. Each list of parts is all that has been sent, and the last is the one concerned.
#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    /// Of one reply.
    Open(&'a Answer),
    Start(&'a [Part]),
    Delta(&'a [Part], &'a str),
    End(&'a [Part]),
    /// Of one reply.
    Close(&'a Answer),
    /// Of the stream.
    Finish(&'a [Answer]),
}

pub(crate) struct Stream {
    request: Arc<Request>,
    /// Which reply is being sent.
    choice: usize,
    /// Its parts so far, once it is open.
    sent: Option<Vec<Part>>,
    events: u64,
    text: String,
}

impl Stream {
    pub fn new(request: Arc<Request>) -> Self {
        Self { request, choice: 0, sent: None, events: 0, text: String::new() }
    }

    /// What brings the client up to the start of an answer that is `so_far`.
    pub fn advance(&mut self, so_far: &Answer) -> String {
        self.sent = Some(self.send(so_far));
        std::mem::take(&mut self.text)
    }

    /// All the rest.
    pub fn finish(mut self, answers: &[Answer]) -> String {
        for (choice, answer) in answers.iter().enumerate() {
            self.choice = choice;
            let parts = self.send(answer);
            self.emit(Event::End(&parts));
            self.emit(Event::Close(&Answer { parts, ..answer.clone() }));
        }
        self.emit(Event::Finish(answers));
        self.text + if self.request.api == Api::Chat { "data: [DONE]\n\n" } else { "" }
    }

    /// The status has been sent, so an error is an event.
    pub fn fail(mut self, error: &Error) -> String {
        let mut body = error.body(self.request.api);
        if self.request.api == Api::Responses {
            let Error { code, message, param, .. } = error;
            body = json!({"type": "error", "code": code, "message": message, "param": param, "error": body["error"]});
        }
        self.write(body);
        self.text
    }

    fn send(&mut self, answer: &Answer) -> Vec<Part> {
        let mut sent = self.sent.take().unwrap_or_else(|| {
            self.emit(Event::Open(answer));
            Vec::new()
        });
        for part in &answer.parts {
            // Calls come only with the whole answer, so each is new.
            let is_same =
                |other: &Part| discriminant(other) == discriminant(part) && !matches!(part, Part::Call { .. });
            match sent.iter().rposition(is_same) {
                Some(place) if place + 1 == sent.len() => {}
                Some(place) if matches!(part, Part::Thought(_)) || sent[place] == *part => continue,
                _ => {
                    self.emit(Event::End(&sent));
                    sent.push(part.with_body(""));
                    self.emit(Event::Start(&sent));
                }
            }
            // What was sent cannot be taken back, as when a stray `</think>` makes a thought of it.
            let Some(open) = sent.last_mut().filter(|open| !open.body().starts_with(part.body())) else { continue };
            let more = part.body().strip_prefix(open.body()).unwrap_or(part.body());
            *open = part.with_body(&[open.body(), more].concat());
            self.emit(Event::Delta(&sent, more));
        }
        sent
    }

    fn emit(&mut self, event: Event) {
        self.request.events(self.choice, event).into_iter().for_each(|body| self.write(body));
    }

    fn write(&mut self, mut body: Value) {
        if self.request.api == Api::Responses {
            body["sequence_number"] = self.events.into();
        }
        self.events += 1;
        let name = body["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        _ = write!(self.text, "{name}data: {body}\n\n");
    }
}
