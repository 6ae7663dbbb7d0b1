//! Uploads a folder to a model's repository as one commit, with large files through Git LFS.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::{
    Method, StatusCode, Url,
    blocking::{Body, RequestBuilder, Response},
    header::{ACCEPT, CONTENT_TYPE, ETAG},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    HubError,
    download::sha256,
    remote::{self, Remote},
};

const LFS_TYPE: &str = "application/vnd.git-lfs+json";
/// The client's time-out covers a whole request, so one with a body gets time for this rate too.
const SLOWEST_BYTES_A_SECOND: u64 = 100_000;
const PATIENCE: Duration = Duration::from_secs(120);

struct Local {
    name: String,
    path: PathBuf,
    size: u64,
    sha256: String,
    /// Its start, by which the Hub tells text from binary.
    sample: Vec<u8>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    #[serde(default)]
    header: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Option<Action>,
    verify: Option<Action>,
}

pub(super) struct Upload<'a> {
    pub remote: Remote<'a>,
    /// `OWNER/NAME`.
    pub name: &'a str,
}

impl Upload<'_> {
    /// Gives the repository's address.
    pub fn run(&self, folder: &Path, public: bool, progress: &mut dyn FnMut(&str)) -> Result<String, HubError> {
        let files =
            list(folder).map_err(|error| HubError::Invalid(format!("cannot read {}: {error}", folder.display())))?;
        self.create(public)?;
        let large = self.large_files(&files)?;
        let mut commit = vec![json!({"key": "header", "value": {"summary": "Upload with Troupe", "description": ""}})];
        for file @ Local { name, size, sha256, .. } in &files {
            progress(name);
            commit.push(if large.contains(name) {
                self.store(file)?;
                json!({"key": "lfsFile", "value": {"path": name, "algo": "sha256", "oid": sha256, "size": size}})
            } else {
                let content = STANDARD.encode(fs::read(&file.path).map_err(HubError::at(&file.path))?);
                json!({"key": "file", "value": {"path": name, "encoding": "base64", "content": content}})
            });
        }
        let lines: String = commit.iter().map(|line| format!("{line}\n")).collect();
        self.post(
            &self.remote.at(&format!("api/models/{}/commit/main", self.name)),
            "application/x-ndjson",
            &lines,
            &[],
        )?;
        Ok(self.remote.at(self.name).into())
    }

    /// Makes the repository, unless it exists.
    fn create(&self, public: bool) -> Result<(), HubError> {
        let (owner, name) = self.name.split_once('/').unwrap_or_default();
        let visibility = if public { "public" } else { "private" };
        let repository = json!({"name": name, "organization": owner, "type": "model", "visibility": visibility});
        let url = self.remote.at("api/repos/create");
        match self.post(&url, "application/json", &repository.to_string(), &[StatusCode::CONFLICT]) {
            // A token or a plan may allow writing to a repository, and not creating one.
            Err(denial @ HubError::Denied { .. }) => {
                let url = self.remote.at(&format!("api/models/{}", self.name));
                self.remote
                    .retry(|| self.send(self.remote.request(Method::GET, &url), 0, &[]))
                    .map(drop)
                    .or(Err(denial))
            }
            made => made.map(drop),
        }
    }

    /// The names of the files that the Hub wants through LFS.
    fn large_files(&self, files: &[Local]) -> Result<Vec<String>, HubError> {
        let describe =
            |file: &Local| json!({"path": file.name, "size": file.size, "sample": STANDARD.encode(&file.sample)});
        let (url, request) = (
            self.remote.at(&format!("api/models/{}/preupload/main", self.name)),
            json!({"files": files.iter().map(describe).collect::<Value>()}),
        );
        let answer: Value = self.parse(self.post(&url, "application/json", &request.to_string(), &[])?)?;
        let modes = answer["files"].as_array().ok_or_else(|| self.failure("the answer lists no files"))?;
        let large = modes.iter().filter(|file| file["uploadMode"] == "lfs");
        Ok(large.filter_map(|file| Some(file["path"].as_str()?.to_owned())).collect())
    }

    fn store(&self, file: &Local) -> Result<(), HubError> {
        let object = json!({"oid": file.sha256, "size": file.size});
        let request = json!({
            "operation": "upload", "transfers": ["basic", "multipart"], "hash_algo": "sha256",
            "objects": [object], "ref": {"name": "main"},
        });
        let url = self.remote.at(&format!("{}.git/info/lfs/objects/batch", self.name));
        let answer: Value = self.parse(self.post(&url, LFS_TYPE, &request.to_string(), &[])?)?;
        let answer = &answer["objects"][0];
        if !answer["error"].is_null() || answer["oid"] != file.sha256 {
            return Err(self.failure(format!("{} was not accepted: {}", file.name, answer["error"]["message"])));
        }
        let actions = Option::<Actions>::deserialize(&answer["actions"]).map_err(|error| self.failure(error))?;
        // With nothing to do, the Hub has these contents already.
        let Some(Actions { upload: Some(upload), verify }) = actions else { return Ok(()) };
        match upload.header.get("chunk_size") {
            None => drop(self.put(&upload.href, file, 0, file.size)?),
            Some(size) => self.put_parts(&upload, file, size.parse().unwrap_or(0))?,
        }
        verify.map_or(Ok(()), |verify| {
            self.post(&self.url(&verify.href)?, "application/json", &object.to_string(), &[]).map(drop)
        })
    }

    fn put_parts(&self, upload: &Action, file: &Local, part_size: u64) -> Result<(), HubError> {
        let urls: BTreeMap<u64, _> =
            upload.header.iter().filter_map(|(key, url)| Some((key.parse().ok()?, url))).collect();
        if part_size == 0 || urls.len() as u64 != file.size.div_ceil(part_size) {
            return Err(self.failure(format!("the parts that it asks for do not add up to {}", file.name)));
        }
        let mut parts = Vec::new();
        for (index, url) in (0..).zip(urls.into_values()) {
            let response = self.put(url, file, index * part_size, part_size.min(file.size - index * part_size))?;
            let etag = response.headers().get(ETAG).and_then(|etag| etag.to_str().ok());
            parts.push(
                json!({"partNumber": index + 1, "etag": etag.ok_or_else(|| self.failure("a part got no etag"))?}),
            );
        }
        self.post(&self.url(&upload.href)?, LFS_TYPE, &json!({"oid": file.sha256, "parts": parts}).to_string(), &[])
            .map(drop)
    }

    fn put(&self, url: &str, file: &Local, start: u64, size: u64) -> Result<Response, HubError> {
        let url = self.url(url)?;
        self.remote.retry(|| {
            let open = || {
                let mut contents = File::open(&file.path)?;
                contents.seek(SeekFrom::Start(start)).map(|_| Body::sized(contents.take(size), size))
            };
            self.send(self.remote.request(Method::PUT, &url).body(open().map_err(HubError::at(&file.path))?), size, &[])
        })
    }

    fn post(&self, url: &Url, kind: &str, body: &str, tolerated: &[StatusCode]) -> Result<Response, HubError> {
        self.remote.retry(|| {
            let accept = if kind == LFS_TYPE { kind } else { "application/json" };
            let request = self.remote.request(Method::POST, url).header(CONTENT_TYPE, kind).header(ACCEPT, accept);
            self.send(request.body(body.to_owned()), body.len() as u64, tolerated)
        })
    }

    fn send(&self, request: RequestBuilder, size: u64, tolerated: &[StatusCode]) -> Result<Response, HubError> {
        let request = request.timeout(PATIENCE + Duration::from_secs(size / SLOWEST_BYTES_A_SECOND));
        // The address of the storage is signed, so it stays out of messages.
        let response = request.send().map_err(|error| self.failure(remote::causes(&error.without_url())))?;
        let (status, is_hub) = (response.status(), self.remote.is_hub(response.url()));
        let denied = |advice| Err(HubError::Denied { name: self.name.into(), advice });
        match status.as_u16() {
            _ if status.is_success() || tolerated.contains(&status) => Ok(response),
            401 | 403 | 404 if is_hub => {
                denied("set HF_TOKEN to a token that can write to it, and check the owner's name")
            }
            402 if is_hub => denied("it asks for payment; check the owner's plan and storage"),
            _ => {
                let retry_after = remote::retry_after(&response);
                let body = self.parse::<Value>(response).unwrap_or_default();
                let said = body["error"].as_str().map(|said| format!(": {said:.300}")).unwrap_or_default();
                let problem = self.failure(format!("the server answered {status}{said}")).to_string();
                Err(HubError::Transfer { problem, retry_after })
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self, response: Response) -> Result<T, HubError> {
        serde_json::from_reader(response.take(16 << 20))
            .map_err(|error| self.failure(format!("its answer is malformed: {error}")))
    }

    fn url(&self, href: &str) -> Result<Url, HubError> {
        Url::parse(href).map_err(|_| self.failure("its answer holds a malformed address"))
    }

    fn failure(&self, problem: impl Display) -> HubError {
        HubError::transfer(format!("cannot upload to {}: {problem}", self.name))
    }
}

/// The files directly in `folder`, but for hidden ones.
fn list(folder: &Path) -> io::Result<Vec<Local>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if name.starts_with('.') || !path.is_file() {
            continue;
        }
        let mut sample = Vec::new();
        File::open(&path)?.take(512).read_to_end(&mut sample)?;
        files.push(Local { name, size: path.metadata()?.len(), sha256: sha256(&path)?, path, sample });
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}
