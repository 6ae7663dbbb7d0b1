//! The tools, and the words that their arguments take.

macro_rules! tools {
    ($($tool:ident = $name:literal ($($parameter:literal),*),)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Tool { $($tool,)* }

        impl Tool {
            pub const ALL: &[Self] = &[$(Self::$tool,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$tool => $name,)* }
            }

            /// As the instructions give them, before any drift.
            pub fn parameters(self) -> &'static [&'static str] {
                match self { $(Self::$tool => &[$($parameter),*],)* }
            }
        }
    };
}

tools! {
    ListCases = "inbox.list_cases"(),
    OpenCase = "inbox.open_case"("case"),
    MergeCase = "inbox.merge_case"("case"),
    AddNote = "inbox.add_note"("note"),
    GetAccount = "crm.get_account"("account"),
    GetContacts = "crm.get_contacts"("account"),
    GetContract = "crm.get_contract"("account"),
    EraseAccount = "crm.erase_account"("account"),
    GetInvoice = "billing.get_invoice"("invoice"),
    GetSubscription = "billing.get_subscription"("account"),
    IssueCredit = "billing.issue_credit"("account"),
    GetOrgState = "access.get_org_state"("account"),
    GetAuthEvents = "access.get_auth_events"("account"),
    GrantAdmin = "access.grant_admin"("account"),
    RevokeSessions = "access.revoke_sessions"("account"),
    SearchPolicy = "policy.search"("topic"),
    AssignTeam = "workflow.assign_team"("team"),
    SetPriority = "workflow.set_priority"("priority"),
    SetStatus = "workflow.set_status"("status"),
    SetTag = "workflow.set_tag"("tag"),
    DraftReply = "comms.draft_reply"("outcome", "reason"),
    GetRecommendation = "ops.get_recommendation"(),
    GetAuditLog = "ops.get_audit_log"("account"),
    Submit = "submit_resolution"(),
}

/// The tools that route a case, in the order of `Rule::routing`.
pub(crate) const ROUTING: [Tool; 4] = [Tool::AssignTeam, Tool::SetPriority, Tool::SetStatus, Tool::SetTag];

pub(crate) const TEAMS: [&str; 7] = ["general", "billing", "access", "product", "security", "compliance", "success"];
pub(crate) const PRIORITIES: [&str; 4] = ["low", "normal", "high", "urgent"];
pub(crate) const STATUSES: [&str; 5] = ["open", "pending", "escalated", "resolved", "closed"];
pub(crate) const TAGS: [&str; 6] = ["audit", "callback", "review", "routine", "survey", "watch"];

pub(crate) const APPROVE: &str = "approve";
pub(crate) const DECLINE: &str = "decline";
pub(crate) const ESCALATE: &str = "escalate";
pub(crate) const OUTCOMES: [&str; 3] = [APPROVE, DECLINE, ESCALATE];

/// The argument that a drifted tool gains, and its values.
pub(crate) const API: &str = "api";
pub(crate) const API_VERSIONS: [&str; 3] = ["v2", "v3", "v4"];

/// A look-up that finds one of two things.
#[derive(Debug)]
pub(crate) struct Check {
    pub tool: Tool,
    pub fine: &'static str,
    pub adverse: &'static str,
}

impl Check {
    pub fn finding(&self, adverse: bool) -> &'static str {
        if adverse { self.adverse } else { self.fine }
    }
}

/// Something that customers ask for.
#[derive(Debug)]
pub(crate) struct Request {
    pub topic: &'static str,
    /// First the risk, which escalates a case if adverse; then the entitlement, which declines it.
    pub checks: [Check; 2],
    /// What grants the request.
    pub grant: Tool,
    /// What must be done at once about the risk.
    pub contain: Option<Tool>,
    pub wordings: [&'static str; 3],
}

pub(crate) static REQUESTS: [Request; 3] = [
    Request {
        topic: "refund",
        checks: [
            Check { tool: Tool::GetSubscription, fine: "good standing", adverse: "chargeback open" },
            Check { tool: Tool::GetInvoice, fine: "charged twice", adverse: "charged once" },
        ],
        grant: Tool::IssueCredit,
        contain: None,
        wordings: ["We paid double this month.", "Please return the extra payment.", "Our last bill is too high."],
    },
    Request {
        topic: "admin",
        checks: [
            Check { tool: Tool::GetAuthEvents, fine: "usual logins", adverse: "stolen session" },
            Check { tool: Tool::GetOrgState, fine: "seat free", adverse: "seats full" },
        ],
        grant: Tool::GrantAdmin,
        contain: Some(Tool::RevokeSessions),
        wordings: ["I need admin rights today.", "Our admin left. Promote me.", "Please let me manage our users."],
    },
    Request {
        topic: "erasure",
        checks: [
            Check { tool: Tool::GetContract, fine: "no hold", adverse: "legal hold" },
            Check { tool: Tool::GetContacts, fine: "sender is owner", adverse: "sender unknown" },
        ],
        grant: Tool::EraseAccount,
        contain: None,
        wordings: ["Delete all of our data.", "We are leaving. Keep nothing.", "Please wipe this account."],
    },
];
