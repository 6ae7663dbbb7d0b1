//! The Hub client, against a stand-in server.
#![cfg(test)]

mod server;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use server::{Fault, Server, etag};
use tempfile::TempDir;
use troupe_model::hub::{Files, Hub, HubError, Models};

const COMMIT: &str = "1111111111111111111111111111111111111111";
const NEWER: &str = "2222222222222222222222222222222222222222";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const MODEL: [(&str, &str); 4] = [
    ("config.json", "config"),
    (WEIGHTS, "0123456789abcdef"),
    ("tokenizer.json", "words"),
    ("tokenizer_config.json", "chat"),
];

struct Setup {
    server: Server,
    home: TempDir,
}

impl Setup {
    fn new() -> Self {
        let server = Server::start(COMMIT, &MODEL);
        server.state().files.insert("README.md".into(), "not needed".into());
        Self { server, home: tempfile::tempdir().unwrap() }
    }

    fn sharded(second: &str) -> Self {
        let setup = Self::new();
        let index = format!(r#"{{"weight_map": {{"a": "1.safetensors", "b": "{second}", "c": "1.safetensors"}}}}"#);
        setup.server.state().files.remove(WEIGHTS);
        let files = [(INDEX, &*index), ("1.safetensors", "one"), ("2.safetensors", "two")];
        setup.server.state().files.extend(files.map(|(name, contents)| (name.into(), contents.into())));
        setup
    }

    fn hub(&self, variables: &[(&str, &str)]) -> Hub {
        let fixed = [("HF_ENDPOINT", &*self.server.url), ("HOME", self.home.path().to_str().unwrap())];
        let lookup =
            |name: &str| variables.iter().chain(&fixed).find(|(key, _)| *key == name).map(|(_, value)| (*value).into());
        Hub::from_variables(lookup).with_retry_pause(Duration::ZERO)
    }

    fn get(&self, files: Files, variables: &[(&str, &str)]) -> Result<PathBuf, HubError> {
        self.hub(variables).snapshot("owner/model", "main", files, &mut |_, _, _| {})
    }

    fn named(&self, name: &str, revision: &str) -> Result<PathBuf, HubError> {
        self.hub(&[]).snapshot(name, revision, Files::All, &mut |_, _, _| {})
    }

    fn push(&self, name: &str) -> Result<PathBuf, HubError> {
        fs::write(self.home.path().join(WEIGHTS), MODEL[1].1).unwrap();
        self.hub(&[("HF_TOKEN", "given")]).upload(name, self.home.path(), false, &mut |_| {}).map(PathBuf::from)
    }

    /// Whether the last request committed the weights through Git LFS.
    fn has_committed(&self) -> bool {
        let last = self.server.requests().pop().unwrap();
        last.path.ends_with("/commit/main") && last.body.contains(&etag(WEIGHTS, MODEL[1].1))
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--model")
    }

    /// The range asked for by each download from the storage.
    fn ranges(&self) -> Vec<String> {
        let downloads = self.server.requests().into_iter().filter(|request| request.to_storage);
        downloads.map(|request| request.headers.get("range").cloned().unwrap_or_default()).collect()
    }
}

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "True")];

fn contents(folder: &Path) -> BTreeMap<String, String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap())).collect()
}

fn assert_whole(folder: &Path) {
    assert_eq!(contents(folder), MODEL.map(|(name, contents)| (name.into(), contents.into())).into());
}

#[track_caller]
fn assert_fails(result: Result<PathBuf, HubError>, is_input: bool, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(expected) && error.is_input() == is_input, "{error}");
}

#[test]
fn a_model_arrives_from_one_commit_in_the_shared_layout() {
    let setup = Setup::new();
    let mut reported = BTreeMap::new();
    let mut progress = |file: &str, done, total| _ = reported.insert(file.to_owned(), (done, total));
    let folder = setup.hub(&[]).snapshot("owner/model", "main", Files::All, &mut progress).unwrap();

    assert_whole(&folder);
    assert_eq!(folder, setup.cache().join("snapshots").join(COMMIT));
    assert_eq!(fs::read_link(folder.join(WEIGHTS)).unwrap(), Path::new("../../blobs").join(etag(WEIGHTS, MODEL[1].1)));
    assert_eq!(fs::read_to_string(setup.cache().join("refs/main")).unwrap(), COMMIT);
    assert!(setup.cache().join(".no_exist").join(COMMIT).join("chat_template.jinja").is_file());
    assert_eq!(reported, MODEL.map(|(name, text)| (name.into(), (text.len() as u64, text.len() as u64))).into());
    assert!(setup.server.requests()[1..].iter().all(|request| request.to_storage || request.path.contains(COMMIT)));
}

#[test]
fn the_configuration_can_come_alone() {
    let setup = Setup::new();
    assert_eq!(contents(&setup.get(Files::Config, &[]).unwrap()).into_keys().collect::<Vec<_>>(), ["config.json"]);
    assert!(setup.get(Files::Config, OFFLINE).is_ok());
    assert_fails(setup.get(Files::All, OFFLINE), true, "HF_HUB_OFFLINE is set");
}

#[test]
fn shards_come_from_the_index() {
    let setup = Setup::sharded("2.safetensors");
    let files = contents(&setup.get(Files::All, &[]).unwrap());
    assert_eq!([&files["1.safetensors"], &files["2.safetensors"]], ["one", "two"]);
    let folder = setup.get(Files::All, OFFLINE).unwrap();
    fs::remove_file(folder.join("2.safetensors")).unwrap();
    assert_fails(setup.get(Files::All, OFFLINE), true, "no complete copy");
}

#[test]
fn a_cached_model_costs_at_most_one_request() {
    let setup = Setup::new();
    let folder = setup.get(Files::All, &[]).unwrap();
    setup.server.requests();
    let cost = |result: Result<PathBuf, HubError>| {
        assert_eq!(result.unwrap(), folder);
        setup.server.requests().len()
    };
    assert_eq!(cost(setup.get(Files::All, &[])), 1);
    assert_eq!(cost(setup.named("owner/model", COMMIT)), 0);
    assert_eq!(cost(setup.get(Files::All, OFFLINE)), 0);
    for refusal in [(503, ""), (429, ""), (401, "GatedRepo")] {
        setup.server.state().refusal = Some(refusal);
        assert_eq!(cost(setup.get(Files::All, &[])), 1);
    }
}

#[test]
fn a_cached_model_works_when_the_hub_is_silent() {
    let setup = Setup::new();
    let folder = setup.get(Files::All, &[]).unwrap();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    assert_eq!(setup.get(Files::All, &[("HF_ENDPOINT", &url), ("HF_HUB_DOWNLOAD_TIMEOUT", "0.1")]).unwrap(), folder);
}

#[test]
fn what_another_client_cached_is_reused() {
    let setup = Setup::new();
    let folder = setup.cache().join("snapshots").join(COMMIT);
    for path in [&folder, &setup.cache().join("blobs"), &setup.cache().join("refs")] {
        fs::create_dir_all(path).unwrap();
    }
    fs::write(setup.cache().join("refs/main"), COMMIT).unwrap();
    for (name, text) in MODEL {
        fs::write(setup.cache().join("blobs").join(etag(name, text)), text).unwrap();
        symlink(format!("../../blobs/{}", etag(name, text)), folder.join(name)).unwrap();
    }
    assert_eq!(setup.get(Files::All, OFFLINE).unwrap(), folder);
    assert_eq!(setup.get(Files::All, &[]).unwrap(), folder);
    assert!(setup.server.requests().iter().all(|request| request.method == "HEAD"));
}

#[test]
fn a_new_commit_reuses_blobs_and_takes_over_only_when_whole() {
    let setup = Setup::new();
    let old = setup.get(Files::All, &[]).unwrap();
    setup.server.state().commit = NEWER.into();
    setup.server.requests();
    let new = setup.get(Files::Config, &[]).unwrap();
    assert!(new.ends_with(NEWER));
    assert_eq!(setup.get(Files::All, OFFLINE).unwrap(), old);
    assert_whole(&setup.get(Files::All, &[]).unwrap());
    assert_eq!(setup.get(Files::All, OFFLINE).unwrap(), new);
    assert!(setup.server.requests().iter().all(|request| request.method == "HEAD"));
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let setup = Setup::new();
    fs::remove_file(setup.get(Files::All, &[]).unwrap().join(WEIGHTS).canonicalize().unwrap()).unwrap();
    assert_whole(&setup.get(Files::All, &[]).unwrap());
}

#[test]
fn a_renamed_model_and_a_nested_branch_resolve() {
    assert_whole(&Setup::new().named("owner/renamed", "refs/pr/1").unwrap());
}

#[test]
fn a_failed_download_is_resumed_or_repeated() {
    for (faults, ranges) in [
        (&[Fault::Busy][..], &["", ""][..]),
        (&[Fault::Cut, Fault::Cut], &["", "bytes=8-", "bytes=12-"]),
        (&[Fault::Cut, Fault::IgnoreRange], &["", "bytes=8-"]),
        (&[Fault::Cut, Fault::Corrupt], &["", "bytes=8-", ""]),
        (&[Fault::TooLong], &["", ""]),
    ] {
        let setup = Setup::new();
        setup.server.state().faults.extend(faults);
        assert_whole(&setup.get(Files::All, &[]).unwrap());
        assert_eq!(setup.ranges(), ranges);
    }
}

#[test]
fn a_download_goes_on_for_as_long_as_it_gets_further() {
    let setup = Setup::new();
    let weights = "0123456789abcdef".repeat(64);
    setup.server.state().files.insert(WEIGHTS.into(), weights.clone());
    setup.server.state().faults.extend([[Fault::Cut, Fault::Busy]; 8].concat());
    assert_eq!(contents(&setup.get(Files::All, &[]).unwrap())[WEIGHTS], weights);
    assert_eq!(setup.ranges()[15..], ["bytes=1020-"; 2]);

    // Half of the last byte is nothing.
    let setup = Setup::new();
    setup.server.state().faults.extend([Fault::Cut; 100]);
    assert_fails(setup.get(Files::All, &[]), false, "cannot download model.safetensors");
    assert_eq!(setup.ranges()[4..], ["bytes=15-"; 4]);
}

#[test]
fn a_rate_limit_is_waited_out() {
    for header in ["retry-after: 1", r#"ratelimit: "resolvers";r=0;t=1"#] {
        let [download, upload] = [(); 2].map(|()| Setup::new());
        download.server.state().rate_limit = Some(header);
        upload.server.state().rate_limit = Some(header);
        assert_whole(&download.get(Files::All, &[]).unwrap());
        upload.push("owner/model").unwrap();
        assert!(upload.has_committed());
    }
}

#[test]
fn a_size_that_the_head_lacks_comes_with_the_download() {
    let setup = Setup::new();
    setup.server.state().hides_sizes = true;
    setup.server.state().faults.push_back(Fault::Cut);
    let mut sizes = BTreeSet::new();
    let mut progress = |file: &str, _, size| _ = sizes.insert((file.to_owned(), size));
    assert_whole(&setup.hub(&[]).snapshot("owner/model", "main", Files::All, &mut progress).unwrap());
    assert_eq!(sizes, MODEL.map(|(name, text)| (name.into(), text.len() as u64)).into());
    assert_eq!(setup.ranges(), ["", "bytes=8-"]);
}

#[test]
fn a_leftover_that_is_as_long_as_the_file_is_not_trusted() {
    let setup = Setup::new();
    let leftover = setup.cache().join(format!("blobs/{}.incomplete", etag(WEIGHTS, MODEL[1].1)));
    fs::create_dir_all(leftover.parent().unwrap()).unwrap();
    fs::write(leftover, "?".repeat(16)).unwrap();
    assert_whole(&setup.get(Files::All, &[]).unwrap());
}

#[test]
fn a_repository_that_exists_needs_no_right_to_create_one() {
    for (status, advice) in [(401, "can write"), (402, "payment"), (403, "can write")] {
        let setup = Setup::new();
        setup.server.state().creation = Some(status);
        setup.push("owner/model").unwrap();
        assert!(setup.has_committed());
        assert_fails(setup.push("owner/new"), true, advice);
    }
}

#[test]
fn a_stalled_download_is_given_up_and_completed() {
    let setup = Setup::new();
    setup.server.state().faults.push_back(Fault::Stall);
    assert_whole(&setup.get(Files::All, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).unwrap());
}

#[test]
fn a_file_that_never_checks_out_stays_out_of_the_cache() {
    let setup = Setup::new();
    setup.server.state().faults.extend([Fault::Corrupt; 4]);
    assert_fails(setup.get(Files::All, &[]), false, "SHA-256");
    assert!(!setup.cache().join("blobs").join(etag(WEIGHTS, MODEL[1].1)).exists());
    assert_fails(setup.get(Files::All, OFFLINE), true, "no complete copy");
    assert_whole(&setup.get(Files::All, &[]).unwrap());
}

#[test]
fn clients_that_share_a_cache_download_a_file_once() {
    let setup = Setup::new();
    // The lock belongs to an open file, so threads contend for it as processes do.
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_whole(&setup.get(Files::All, &[]).unwrap()));
        }
    });
    assert_eq!(setup.ranges(), [""]);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    for (variables, expected) in [([("HF_TOKEN", "given")], "Bearer given"), ([("HF_TOKEN", "")], "Bearer stored")] {
        let setup = Setup::new();
        fs::create_dir_all(setup.home.path().join(".cache/huggingface")).unwrap();
        fs::write(setup.home.path().join(".cache/huggingface/token"), "stored\n").unwrap();
        setup.get(Files::All, &variables).unwrap();
        let requests = setup.server.requests();
        assert!(requests.iter().any(|request| request.to_storage));
        for request in requests {
            let sent = request.headers.get("authorization").map(String::as_str);
            assert_eq!(sent, (!request.to_storage).then_some(expected), "{request:?}");
        }
    }
    let error = Setup::new().get(Files::All, &[("HF_TOKEN", "made\nup")]).unwrap_err();
    assert!(error.is_input() && !format!("{error} {error:?}").contains("made"), "{error}");
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let setup = Setup::new();
    let variables = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "~/c")];
    for (first, root) in ["a", "b/hub", "c/huggingface/hub"].into_iter().enumerate() {
        let folder = setup.get(Files::Config, &variables[first..]).unwrap();
        assert!(folder.starts_with(setup.home.path().join(root).join("models--owner--model")), "{folder:?}");
    }
}

#[test]
fn bad_input_is_told_from_a_failing_hub() {
    let setup = Setup::new();
    for name in ["", "a/b/c", "../model", "/model", "a b", "a--b"] {
        assert_fails(setup.named(name, "main"), true, "not a model's name");
    }
    assert_fails(setup.named("owner/model", "../main"), true, "not a branch");
    assert_fails(setup.get(Files::All, &[("HF_ENDPOINT", "no address")]), true, "HF_ENDPOINT");
    assert!(setup.server.requests().is_empty());

    assert_fails(setup.named("owner/other", "main"), true, "no model owner/other");
    assert_fails(setup.named("owner/model", "v2"), true, "no revision v2");
    assert_fails(setup.named("owner/model", NEWER), true, "no revision 2222");
    assert_fails(Setup::sharded("3.safetensors").get(Files::All, &[]), true, "3.safetensors, which does not exist");
    for (file, expected) in [(WEIGHTS, "no safetensors weights"), ("tokenizer.json", "no tokenizer.json")] {
        let setup = Setup::new();
        setup.server.state().files.remove(file);
        assert_fails(setup.get(Files::All, &[]), true, expected);
    }
    for (refusal, is_input, expected) in
        [((403, "GatedRepo"), true, "it is gated"), ((401, ""), true, "check the spelling"), ((503, ""), false, "503")]
    {
        setup.server.state().refusal = Some(refusal);
        assert_fails(setup.get(Files::All, &[]), is_input, expected);
    }
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    assert_fails(Setup::sharded("../2.safetensors").get(Files::All, &[]), true, "not the name of a safetensors file");
    let setup = Setup::new();
    setup.server.state().etag = Some("../etag");
    assert_fails(setup.get(Files::All, &[]), false, "no valid etag");
    setup.server.state().commit = "../commit".into();
    assert_fails(setup.get(Files::All, &[]), false, "names no commit");
    assert_eq!(fs::read_dir(setup.home.path()).unwrap().count(), 0);
}
