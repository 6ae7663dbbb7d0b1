//! `learner report` and the live page's door. `tests/report` tests the page itself, in a browser.

use std::fs;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::support::{Folder, Process, assert_says, repository};

const LIVE: &str = "the live report is at http://";

async fn get(address: &str, path: &str, headers: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address.trim_end_matches('/')).await.unwrap(), String::new());
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n\r\n").as_bytes())
        .await
        .unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn what_is_not_a_run_is_refused_by_name_and_nothing_is_overwritten() {
    let folder = Folder::with_dataset();
    for (name, contents) in [
        ("runs/one/metrics.jsonl", "{\"step\": 1}\n"),
        ("foreign/metrics.jsonl", "{\"epoch\": 1}\n"),
        ("newer/troupe.json", "{\"format\": 2}"),
    ] {
        fs::create_dir_all(folder.path(name).parent().unwrap()).unwrap();
        folder.write(name, contents);
    }
    for (args, words) in [
        ("runs/one nowhere", "nowhere: there is no such directory"),
        ("run.toml", "run.toml: it is a file"),
        ("model", "model: it is not a run directory"),
        ("foreign", "foreign: it is not a run directory"),
        ("runs", "all as runs/*"),
        ("newer", "it has format 2"),
        ("runs/one --out model", "model is a directory"),
        ("runs/one --out rows.jsonl", "rows.jsonl exists and is not an .html file"),
        ("runs/one --out nowhere/page.html", "cannot write nowhere/page.html"),
    ] {
        assert_says(&folder.start("learner", &format!("report {args}")).exits_with(2).await, words);
    }
    assert!(!folder.path("report.html").exists() && folder.lines("rows.jsonl").len() == 20);

    folder.write("report.html", "mine");
    assert_says(&folder.start("learner", "report runs/one runs/one").exits_with(2).await, "is not Troupe's");
    assert_eq!(folder.read("report.html"), "mine");
    folder.write("report.html.partial", "left by a kill");
    folder.start("learner", "report runs/one --out report.html").exits_with(0).await;
    assert!(!folder.path("report.html.partial").exists());

    // A report is replaced whatever its name, and any other page if --out names it.
    folder.write("UP.HTML", "mine");
    for name in ["UP.HTML", "UP.HTML", "page", "page"] {
        folder.start("learner", &format!("report runs/one --out {name}")).exits_with(0).await;
        assert_says(&folder.read(name), "id=\"index-0\"");
    }

    let mut several = folder.command("learner", "report runs/one");
    Process::spawn(several.arg(repository().join("tests/fixtures/run-format-1"))).exits_with(0).await;
    assert_says(&folder.read("report.html"), "id=\"index-1\"");
}

#[tokio::test]
async fn a_report_that_cannot_be_written_does_not_fail_the_run() {
    let folder = Folder::with_dataset();
    fs::create_dir_all(folder.path("out/report.html")).unwrap();
    let said = folder.train("--out out --set train.steps=1 --set eval.every=0 --report-bind off").await;
    assert_says(&said, "no report was written: cannot write out/report.html");
    assert!(!said.contains("live report") && !folder.adapter("out").is_empty(), "{said}");
    let names = folder.path("out").read_dir().unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(names.filter(|name| name.extension().is_some_and(|end| end == "partial")).count(), 0);

    fs::remove_dir(folder.path("out/report.html")).unwrap();
    folder.write("out/report.html", "mine");
    let said = folder.train("--out out --set train.steps=1 --set eval.every=0").await;
    assert_says(&said, "out/report.html is not Troupe's");
    assert_eq!(folder.read("out/report.html"), "mine");
}

#[tokio::test]
async fn the_live_page_is_for_this_machine_or_for_those_with_the_token() {
    let folder = Folder::with_dataset();
    assert_says(&folder.learner("--report-bind 0.0.0.0:0").exits_with(2).await, "--report-bind 0.0.0.0:0 lets other");
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let taken = format!("--report-bind {}", taken.local_addr().unwrap());
    assert_says(&folder.learner(&taken).exits_with(1).await, "cannot listen on");

    // With no actor, these wait for ever. `--insecure` is for the actors' port, and does not open the page's.
    let mut open = folder.learner("--out open --bind 127.0.0.1:0 --insecure");
    let address = open.says(LIVE).await;
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    assert_says(&get(&address, "/news", "host: localhost").await, "\"name\":\"open\"");
    assert_says(&get(&address, "/news", "host: rebound.example").await, "HTTP/1.1 403");
    let outside = "/episodes?round=../run.toml&step=0&start=0&end=9";
    assert_says(&get(&address, outside, "host: localhost").await, "HTTP/1.1 400");

    folder.write("token", "sesame");
    let mut locked = folder.learner("--out locked --bind 127.0.0.1:0 --token-file token");
    let address = locked.says(LIVE).await;
    for path in ["/", "/news"] {
        assert_says(&get(&address, path, "host: localhost").await, "HTTP/1.1 401");
        assert_says(&get(&address, path, "host: localhost\r\nauthorization: Bearer sesame").await, "HTTP/1.1 200");
    }

    locked.says("listening on ").await;
    locked.signal("TERM").await;
    assert_says(&locked.exits_with(75).await, "the report is locked/report.html");
}
