//! Every relative link in the repository's Markdown, and every page of the manual that any file names, must exist.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::support::repository;

#[test]
fn every_link_and_every_named_page_exists() {
    let root = repository();
    let ignored = fs::read_to_string(root.join(".gitignore")).unwrap() + "/.git\n";
    let (mut checked, mut broken) = (0, Vec::new());
    for file in files(&root, "", &ignored) {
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
                broken.push(format!("{}: {} {anchor}", file.display(), path.display()));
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

/// All under `folder` but what is `ignored`. A checkout may have come without git.
fn files(root: &Path, folder: &str, ignored: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root.join(folder.trim_start_matches('/'))).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let path = format!("{folder}/{name}");
        if !ignored.lines().any(|line| line == name || line == path) {
            found.extend(if entry.file_type().unwrap().is_dir() {
                files(root, &path, ignored)
            } else {
                vec![entry.path()]
            });
        }
    }
    found
}
