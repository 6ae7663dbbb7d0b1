//! Every relative link in the repository's Markdown, and every page of the manual that any file names, must exist.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::repository;

#[test]
fn every_link_and_every_named_page_exists() {
    let root = repository();
    let listing = Command::new("git").args(["ls-files", "-z"]).current_dir(&root).output().unwrap();
    let (mut checked, mut broken) = (0, Vec::new());
    for name in String::from_utf8(listing.stdout).unwrap().split_terminator('\0') {
        let file = root.join(name);
        let Ok(text) = fs::read_to_string(&file) else { continue };
        let mut targets: Vec<(PathBuf, &str)> = named_pages(&text).map(|target| locate(&root, target)).collect();
        if file.extension().is_some_and(|extension| extension == "md") {
            targets.extend(links(&text).map(|target| match target.strip_prefix('#') {
                Some(anchor) => (file.clone(), anchor),
                None => locate(file.parent().unwrap(), target),
            }));
        }
        checked += targets.len();
        for (path, anchor) in targets {
            if !exists(&path, anchor) {
                broken.push(format!("{name}: {} {anchor}", path.display()));
            }
        }
    }
    assert!(checked > 0, "git listed no file with a link");
    assert!(broken.is_empty(), "{broken:#?}");
}

fn locate<'a>(folder: &Path, target: &'a str) -> (PathBuf, &'a str) {
    let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
    (folder.join(path), anchor)
}

fn exists(path: &Path, anchor: &str) -> bool {
    if anchor.is_empty() {
        return path.exists();
    }
    let page = fs::read_to_string(path).unwrap_or_default();
    prose(&page).filter(|line| line.starts_with('#')).any(|heading| anchor_of(heading) == anchor)
}

/// As GitHub makes it.
fn anchor_of(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).collect()
}

/// The lines that are outside code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

fn links(page: &str) -> impl Iterator<Item = &str> {
    let tails = prose(page).flat_map(|line| line.split("](").skip(1).chain(line.split("src=\"").skip(1)));
    tails.filter_map(|tail| tail.split([')', '"']).next()).filter(|target| !target.contains("://"))
}

/// Paths from the repository's root, as comments and messages give them.
fn named_pages(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && !"/#._-".contains(letter))
        .map(|word| word.trim_end_matches('.'))
        .filter(|word| word.starts_with("docs/") && word.contains(".md"))
}
