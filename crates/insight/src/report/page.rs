//! The page without its data. Nothing that a run wrote ever becomes markup: it reaches the page as JSON or base64.

use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

/// How the tag begins that marks a file as a report.
pub(super) const GENERATOR: &str = r#"<meta name="generator" content="Troupe "#;
const STYLE: &str = include_str!("assets/page.css");
const BODY: &str = include_str!("assets/body.html");
/// One scope, in which each file may use those before it.
const SCRIPT: &str = concat!(
    "'use strict';\n",
    include_str!("assets/dom.js"),
    include_str!("assets/format.js"),
    include_str!("assets/data.js"),
    include_str!("assets/standings.js"),
    include_str!("assets/settings.js"),
    include_str!("assets/ranking.js"),
    include_str!("assets/verdict.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/curves.js"),
    include_str!("assets/episodes.js"),
    include_str!("assets/detail.js"),
    include_str!("assets/groups.js"),
    include_str!("assets/main.js"),
);

/// Where the page gets its data.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// From the elements that follow it.
    File,
    Live,
}

/// The document, left open for data to follow. Its first words are for a file that ends before its script has run.
pub(super) fn start(source: Source) -> String {
    let (source, connect) = match source {
        Source::File => ("file", "'none'"),
        Source::Live => ("live", "'self'"),
    };
    let [script, style] = [SCRIPT, STYLE].map(|text| STANDARD.encode(Sha256::digest(text)));
    let version = env!("CARGO_PKG_VERSION");
    format!(
        r#"<!doctype html>
<html lang="en" data-source="{source}">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; img-src data:; connect-src {connect}; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
{GENERATOR}{version}">
<link rel="icon" href="data:,">
<title>Troupe</title>
<p id="unread" class="notice">If this message stays, this file has been cut short, or JavaScript is off.</p>
<style>{STYLE}</style>
{BODY}<script>{SCRIPT}</script>
"#
    )
}
