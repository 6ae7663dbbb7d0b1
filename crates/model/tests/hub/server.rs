//! A stand-in for the Hub, and for the storage that it redirects large files to.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub to_storage: bool,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// What goes wrong with one download from the storage.
#[derive(Clone, Copy)]
pub enum Fault {
    Busy,
    /// The connection closes halfway.
    Cut,
    /// The connection goes silent halfway.
    Stall,
    Corrupt,
    TooLong,
    IgnoreRange,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, String>,
    /// The status and error code that every request gets.
    pub refusal: Option<(u16, &'static str)>,
    /// Announced for every file instead of its own.
    pub etag: Option<&'static str>,
    pub faults: VecDeque<Fault>,
    /// Requests get 429 with this header for a second, from the first of them.
    pub rate_limit: Option<&'static str>,
    limited_since: Option<Instant>,
    /// No answer to a HEAD has the file's size.
    pub hides_sizes: bool,
    /// The status that creating a repository gets, in place of 409.
    pub creation: Option<u16>,
    pub requests: Vec<Request>,
    stalled: Vec<TcpStream>,
}

pub struct Server {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    /// Serves `owner/model`, whose branches are `main` and `refs/pr/1`.
    pub fn start(commit: &str, files: &[(&str, &str)]) -> Self {
        let files = files.iter().map(|&(name, contents)| (name.into(), contents.into())).collect();
        let state = Arc::new(Mutex::new(State { commit: commit.into(), files, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, storage] = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        for (listener, to_storage) in listeners.into_iter().zip([false, true]) {
            let (state, storage) = (state.clone(), storage.clone());
            thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    let Some(request) = read(&stream, to_storage) else { continue };
                    let mut state = state.lock().unwrap();
                    let answer =
                        if to_storage { state.storage(&request, &stream) } else { state.hub(&request, &storage) };
                    state.requests.push(request);
                    // The client may have hung up, as it does on a file that is too long.
                    stream.write_all(answer.as_bytes()).ok();
                }
            });
        }
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}

impl State {
    fn hub(&mut self, request: &Request, storage: &str) -> String {
        let error = |status, code| answer(status, &format!("x-error-code: {code}\r\n"), 0, "");
        if let Some((status, code)) = self.refusal {
            return error(status, code);
        }
        if let Some(header) = self.rate_limit
            && self.limited_since.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(1)
        {
            return answer(429, &format!("{header}\r\n"), 0, "");
        }
        if let Some((status, body)) = self.upload(request) {
            return answer(status, "", body.to_string().len(), &body.to_string());
        }
        if let Some(rest) = request.path.strip_prefix("/owner/renamed/") {
            return answer(307, &format!("location: /owner/model/{rest}\r\n"), 0, "");
        }
        let Some((revision, file)) =
            request.path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/'))
        else {
            return error(404, "RepoNotFound");
        };
        if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
            return error(404, "RevisionNotFound");
        }
        let Some(contents) = self.files.get(file) else { return error(404, "EntryNotFound") };
        let (commit, size, etag) =
            (&self.commit, contents.len(), self.etag.map_or_else(|| etag(file, contents), Into::into));
        let hidden = self.hides_sizes && request.method == "HEAD";
        if file.ends_with(".safetensors") {
            let size = if hidden { String::new() } else { format!("x-linked-size: {size}\r\n") };
            let linked = format!("x-linked-etag: \"{etag}\"\r\n{size}");
            return answer(302, &format!("x-repo-commit: {commit}\r\n{linked}location: {storage}/{file}\r\n"), 0, "");
        }
        let body = if request.method == "HEAD" { "" } else { contents };
        let answer = answer(200, &format!("x-repo-commit: {commit}\r\netag: W/\"{etag}\"\r\n"), size, body);
        if hidden { answer.replace("content-length", "x-hidden") } else { answer }
    }

    /// Takes a commit of `model.safetensors`, whose contents Git LFS has already. `tests/export` has a whole upload.
    fn upload(&self, request: &Request) -> Option<(u16, Value)> {
        let asked: Value = serde_json::from_str(&request.body).unwrap_or_default();
        Some(match &*request.path {
            "/api/repos/create" => (self.creation.unwrap_or(409), json!({})),
            "/api/models/owner/model" | "/api/models/owner/model/commit/main" => (200, json!({})),
            "/api/models/owner/model/preupload/main" => {
                (200, json!({"files": [{"path": "model.safetensors", "uploadMode": "lfs"}]}))
            }
            "/owner/model.git/info/lfs/objects/batch" => {
                (200, json!({"transfer": "basic", "objects": asked["objects"]}))
            }
            _ => return None,
        })
    }

    fn storage(&mut self, request: &Request, stream: &TcpStream) -> String {
        let contents = &self.files[&request.path[1..]];
        let offset = request.headers.get("range").map(|range| range["bytes=".len()..range.len() - 1].parse().unwrap());
        if offset.is_some_and(|offset| offset >= contents.len()) {
            return answer(416, "", 0, "");
        }
        let (status, body) = offset.map_or((200, &**contents), |offset: usize| (206, &contents[offset..]));
        let whole = |status, body: &str| answer(status, "", body.len(), body);
        let half = answer(status, "", body.len(), &body[..body.len() / 2]);
        match self.faults.pop_front() {
            None => whole(status, body),
            Some(Fault::Busy) => whole(503, "busy"),
            Some(Fault::Cut) => half,
            Some(Fault::Stall) => {
                self.stalled.push(stream.try_clone().unwrap());
                half
            }
            Some(Fault::Corrupt) => whole(status, &"?".repeat(body.len())),
            Some(Fault::TooLong) => whole(status, &format!("{body}?")),
            Some(Fault::IgnoreRange) => whole(200, contents),
        }
    }
}

/// The SHA-256 of a large file, and for a small one something of the length of a Git hash.
pub fn etag(file: &str, contents: &str) -> String {
    let hash = format!("{:x}", Sha256::digest(contents));
    if file.ends_with(".safetensors") { hash } else { hash[..40].into() }
}

fn read(stream: &TcpStream, to_storage: bool) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let headers: BTreeMap<String, String> =
        lines.filter_map(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into()))).collect();
    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    let body = std::io::read_to_string(reader.take(length)).ok()?;
    Some(Request { method: words.next()?, path: words.next()?, to_storage, headers, body })
}

fn answer(status: u16, headers: &str, length: usize, body: &str) -> String {
    format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n{body}")
}
