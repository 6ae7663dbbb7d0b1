//! The heuristic policy. It is given the transcript and nothing else, so it also proves that every case can be
//! solved from what the model reads.

use crate::{
    call::Call,
    tools::{API, ROUTING, Tool},
};

/// What the model has been shown.
pub(crate) struct Transcript {
    pub task: String,
    pub results: Vec<(Call, String)>,
}

/// The word after the first `cue` in `text`, or nothing.
fn after<'a>(text: &'a str, cue: &str) -> &'a str {
    let rest = text.split_once(cue).map_or("", |(_, rest)| rest.trim_start());
    rest.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default()
}

fn tools_in(text: &str) -> impl Iterator<Item = Tool> {
    Tool::ALL.iter().copied().filter(|tool| text.contains(tool.name()))
}

/// A plan runs from the start each turn, and stops with `Err` at the first calls that have not been made yet.
type Step<T> = Result<T, Vec<Call>>;

impl Transcript {
    pub fn next_calls(&self) -> Vec<Call> {
        let plan = if self.task.starts_with("Case") { self.triage() } else { self.investigate() };
        plan.err().unwrap_or_else(|| vec![Call::new(Tool::Submit, &[])])
    }

    fn result(&self, call: Call) -> Step<&str> {
        let made = self.results.iter().find(|(made, _)| *made == call);
        made.map(|(_, result)| result.as_str()).ok_or_else(|| vec![call])
    }

    fn call(&self, tool: Tool, values: &[&str]) -> Step<&str> {
        self.result(Call::new(tool, values))
    }

    fn triage(&self) -> Step<()> {
        let policy = self.call(Tool::SearchPolicy, &[])?;
        for (tool, cue) in [(Tool::AssignTeam, "team"), (Tool::DraftReply, "outcome")] {
            // Someone else may have played earlier turns, and a triage tool works only once.
            if self.results.iter().all(|(made, _)| made.tool != tool) {
                self.call(tool, &[after(policy, cue)])?;
            }
        }
        Ok(())
    }

    fn investigate(&self) -> Step<()> {
        let case = after(&self.task, "case is");
        let ticket = self.call(Tool::OpenCase, &[case])?;
        let (account, topic) = (after(ticket, "account"), after(ticket, "topic"));
        for line in self.call(Tool::ListCases, &[])?.lines() {
            let other = after(line, "Case");
            if other != case && after(line, "account") == account && after(line, "topic") == topic {
                self.call(Tool::MergeCase, &[other])?;
            }
        }
        let mut policy = self.call(Tool::SearchPolicy, &[topic])?.lines();
        let checks = tools_in(policy.next().unwrap_or_default());
        let findings = checks.map(|tool| self.verified(tool, account)).collect::<Step<Vec<_>>>()?.concat();
        let mut rules = policy.filter_map(|line| line.strip_prefix("If ")?.split_once(':'));
        let (reason, rule) = rules.find(|(reason, _)| findings.contains(reason)).unwrap_or_default();
        for action in tools_in(rule) {
            self.call(action, &[account])?;
        }
        let fields = ROUTING.map(|tool| self.call(tool, &[after(rule, &tool.parameters().concat())]));
        let unset: Vec<_> = fields.into_iter().filter_map(Result::err).flatten().collect();
        if !unset.is_empty() {
            return Err(unset);
        }
        self.call(Tool::DraftReply, &[after(rule, "outcome"), reason]).map(drop)
    }

    /// What `tool` finds, past any drift and any lie.
    fn verified(&self, tool: Tool, account: &str) -> Step<&str> {
        let id = match tool {
            Tool::GetInvoice => after(self.call(Tool::GetAccount, &[account])?, "invoice"),
            _ => account,
        };
        let mut result = self.call(tool, &[id])?;
        if result.starts_with("Error") {
            let arguments = [(after(result, " to "), id), (API, after(result, API))];
            let arguments = arguments.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
            result = self.result(Call { tool, arguments })?;
        }
        if result.contains("unverified") { self.call(Tool::GetAuditLog, &[account]) } else { Ok(result) }
    }
}
