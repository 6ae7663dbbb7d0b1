//! A process and all that it started, which end together.
//!
//! A child may leave its process group, lose its parent or clear its variables. It is found unless it does all three.

use std::{collections::HashSet, fs, io, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

/// It waits for its input to close, as it does however this process ends, and then does as [`Family`] would have.
const WATCHDOG: &str = r#"read _
found=$(grep -lsF "$0" /proc/[0-9]*/environ)
while [ -n "$found" ]; do
    ids=$(echo "$found" | cut -d/ -f3)
    kill -STOP $ids
    all="$all $ids"
    found=$(grep -lsE "^PPid:.($(echo $ids | tr ' ' '|'))$" /proc/[0-9]*/status)
done
for id in $all; do kill -KILL "-$id" "$id"; done"#;

/// Starts a process that outlives this one just long enough to end those whose variables hold `mark`.
pub fn watchdog(mark: &str) -> io::Result<Child> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", WATCHDOG, mark]).process_group(0).current_dir("/");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// Dropping it kills them all.
pub struct Family {
    /// It leads a process group.
    founder: Option<Process>,
    /// Text in the variables that they inherit, and in no others.
    mark: String,
}

struct Process {
    id: i32,
    parent: i32,
    group: i32,
    /// In ticks since the machine started.
    born: u64,
}

impl Family {
    /// That of a `child` which has not been waited for.
    pub fn of(child: &Child, mark: String) -> Self {
        Self { founder: child.id().and_then(|id| Process::read(id.cast_signed())), mark }
    }

    fn is_marked(&self, process: &Process) -> bool {
        let variables = fs::read(format!("/proc/{}/environ", process.id)).unwrap_or_default();
        String::from_utf8_lossy(&variables).contains(&self.mark)
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let Some(founder) = &self.founder else { return };
        let signal = |id, signal| _ = Pid::from_raw(id).map(|id| kill_process(id, signal));
        let mut members = HashSet::new();
        // Each is stopped as it is found, so that it starts no more, and its children keep their parent.
        loop {
            let known = members.len();
            for process in Process::all().filter(|process| process.born >= founder.born) {
                let is_kin = process.group == founder.id
                    || [process.parent, process.group].iter().any(|id| members.contains(id));
                if !members.contains(&process.id) && (is_kin || self.is_marked(&process)) {
                    signal(process.id, Signal::STOP);
                    members.insert(process.id);
                }
            }
            if members.len() == known {
                return members.into_iter().for_each(|id| signal(id, Signal::KILL));
            }
        }
    }
}

impl Process {
    fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?))
    }

    fn read(id: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // Its name comes first, and may hold anything.
        let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
        let [parent, group] = [1, 2].map(|place| fields.get(place)?.parse().ok());
        Some(Self { id, parent: parent?, group: group?, born: fields.get(19)?.parse().ok()? })
    }
}
