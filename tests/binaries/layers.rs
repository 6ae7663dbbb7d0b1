//! Cargo lets a crate name only what it depends on. This keeps those dependencies to what `docs/architecture.md` says.

use std::{collections::BTreeMap, fs};

use crate::support::repository;

/// A crate, and those whose names it must not use.
const UNKNOWN: &[(&str, &[&str])] = &[
    ("episode", &["proto", "model", "settings"]),
    ("service", &["settings"]),
    ("settings", &["environment", "proto", "model"]),
    ("rows", &["episode", "proto"]),
    ("hub", &["model", "rows", "settings"]),
    ("fleet", &["grpo", "trainer", "trainee", "tabular", "model", "settings", "run", "scorer"]),
    ("scorer", &["fleet", "grpo", "chat", "run"]),
    ("remote", &["scorer", "warm", "proto"]),
    ("warm", &["trainer", "grpo", "fleet"]),
    ("trainee", &["grpo", "settings", "proto"]),
    ("trainer", &["grpo", "settings", "proto"]),
    ("grpo", &["fleet", "run", "proto"]),
    ("tabular", &["chat", "proto"]),
    ("run", &["insight", "fleet", "proto"]),
    ("insight", &["fleet", "trainer", "grpo", "model", "proto"]),
    ("base", &["trainer", "grpo", "run"]),
    ("compute", &["grpo", "fleet", "run"]),
    ("export", &["trainer", "grpo", "fleet"]),
    ("serve", &["trainer", "grpo", "fleet", "environment"]),
    ("api", &["chat", "engine", "environment"]),
    ("model", &["engine", "kernels", "cuda"]),
    ("chat", &["proto"]),
    ("engine", &["chat"]),
    ("torch", &["trainer", "grpo", "settings"]),
    ("actor", &["trainer", "grpo", "fleet"]),
];

/// The only crates that may link libtorch, however indirectly.
const ON_LIBTORCH: [&str; 7] = ["compute", "export", "grpo", "learner", "serve", "torch", "trainer"];

type Graph = BTreeMap<String, Vec<String>>;

/// Each crate's dependencies, less the optional ones, all without the prefix `troupe-`.
fn graph() -> Graph {
    let root = repository();
    let within = |parent| fs::read_dir(root.join(parent)).unwrap().map(|entry| entry.unwrap().path());
    let services = ["learner", "actor", "env-server", "proto"].map(|name| root.join(name));
    let short = |name: &str| name.trim_start_matches("troupe-").to_owned();
    let read = |folder: std::path::PathBuf| {
        let source = fs::read_to_string(folder.join("src/lib.rs")).unwrap();
        let comment: Vec<_> = source.lines().map_while(|line| line.strip_prefix("//!")).collect();
        assert!(comment.concat().contains("must not know") || folder.ends_with("learner"), "{}", folder.display());

        let manifest: toml::Table = fs::read_to_string(folder.join("Cargo.toml")).unwrap().parse().unwrap();
        let listed = manifest.get("dependencies").and_then(toml::Value::as_table).into_iter().flatten();
        let needed = listed.filter(|(_, source)| source.get("optional").is_none()).map(|(name, _)| short(name));
        (short(manifest["package"]["name"].as_str().unwrap()), needed.collect())
    };
    within("crates").chain(within("environments")).chain(services).map(read).collect()
}

fn reaches(graph: &Graph, from: &str, target: &str) -> bool {
    graph.get(from).into_iter().flatten().any(|next| next == target || reaches(graph, next, target))
}

#[test]
fn no_crate_depends_on_what_it_must_not_know() {
    let graph = graph();
    for (name, unknown) in UNKNOWN {
        for other in *unknown {
            assert!(graph.contains_key(*other) && !graph[*name].iter().any(|it| it == other), "{name} knows {other}");
        }
    }
    assert_eq!(graph.keys().filter(|name| reaches(&graph, name, "tch")).collect::<Vec<_>>(), ON_LIBTORCH);

    for name in ["input", "weights", "proto", "libtorch", "emulator", "maths"] {
        assert!(!graph[name].iter().any(|it| graph.contains_key(it)), "{name} knows of the rest");
    }

    let is_environment = |name: &&String| name.starts_with("env-") && *name != "env-server";
    for name in graph.keys().filter(|name| name.starts_with("env") || *name == "audit") {
        assert!(!reaches(&graph, name, "chat") && !reaches(&graph, name, "model"), "{name} knows of tokens");
        assert!(name == "env-server" || !graph[name].iter().any(|it| is_environment(&it)), "{name} knows another");
    }
}
