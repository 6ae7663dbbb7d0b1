mod files;
mod meaning;
mod play;

use troupe_env_testing::{Loaded, load_beside};

/// The environment with these options, beside these files.
fn env_with(options: &str, files: &[(&str, &[u8])]) -> Loaded {
    load_beside(super::build, "", options, files)
}

/// Bril's JSON for a `main(x, y)` whose instructions are written like a listing's, with `;` between them.
fn bril(body: &str) -> serde_json::Value {
    let instruction = |line: &str| {
        if let Some(label) = line.strip_prefix('.') {
            return serde_json::json!({ "label": label.trim_end_matches(':') });
        }
        let (dest, action) = line.split_once(" = ").map_or((None, line), |(dest, action)| (Some(dest), action));
        let mut words: Vec<_> = action.split(' ').collect();
        let op = if dest.is_some() && words.len() == 1 { "id" } else { words.remove(0) };
        let labels: Vec<_> = words.iter().filter_map(|word| word.strip_prefix('.')).collect();
        words.retain(|word| !word.starts_with('.'));
        serde_json::json!({ "op": op, "dest": dest, "args": words, "labels": labels })
    };
    let instrs: Vec<_> = body.split("; ").map(instruction).collect();
    let args = ["x", "y"].map(|name| serde_json::json!({ "name": name, "type": "int" }));
    serde_json::json!({ "functions": [{ "name": "main", "args": args, "instrs": instrs }] })
}
