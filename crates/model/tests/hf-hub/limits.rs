//! Why Troupe has a Hub client of its own: what `hf-hub` does where `../hub` asks for better, against the same stand-in.
//!
//! Run `make test-hf-hub`. When a newer release fails these tests, it can replace `src/hub`.

#[allow(dead_code)]
#[path = "../hub/server.rs"]
mod server;

use std::{fs, time::Duration};

use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use server::{Fault, Server, etag};
use tempfile::TempDir;

const COMMIT: &str = "1111111111111111111111111111111111111111";
const FILE: &str = "model.safetensors";
const WEIGHTS: &str = "0123456789abcdef";

fn set_up() -> (Server, HFRepositorySync<RepoTypeModel>, TempDir) {
    let (server, cache) = (Server::start(COMMIT, &[(FILE, WEIGHTS)]), tempfile::tempdir().unwrap());
    let client = HFClient::builder().endpoint(&server.url).token("given").cache_dir(cache.path());
    let client = client.retry_base_delay(Duration::ZERO).build_sync().unwrap();
    (server, client.model("owner", "model"), cache)
}

fn download(model: &HFRepositorySync<RepoTypeModel>) -> Result<String, HFError> {
    Ok(fs::read_to_string(model.download_file().filename(FILE).send()?)?)
}

#[test]
fn it_keeps_an_error_page_or_damaged_bytes_as_the_weights() {
    for (faults, kept) in [(&[Fault::Busy; 6][..], "busy"), (&[Fault::Corrupt], "????????????????")] {
        let (server, model, _cache) = set_up();
        server.state().faults.extend(faults);
        assert_eq!(download(&model).unwrap(), kept);
        assert!(server.state().faults.is_empty());
        assert_eq!(download(&model).unwrap(), kept);
    }
}

#[test]
fn it_gives_up_at_the_first_drop_and_then_starts_from_nothing() {
    let (server, model, _cache) = set_up();
    server.state().faults.push_back(Fault::Cut);
    assert!(download(&model).is_err());
    assert_eq!(download(&model).unwrap(), WEIGHTS);
    assert!(server.requests().iter().all(|request| !request.headers.contains_key("range")));
}

#[test]
fn it_does_not_wait_for_retry_after() {
    let (server, model, _cache) = set_up();
    server.state().rate_limit = Some("retry-after: 1");
    assert!(matches!(download(&model), Err(HFError::RateLimited { .. })));
}

#[test]
fn it_gives_up_on_another_process_that_is_downloading_the_file() {
    let (_server, model, cache) = set_up();
    let locks = cache.path().join(".locks/models--owner--model");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{}.lock", etag(FILE, WEIGHTS)))).unwrap();
    lock.lock().unwrap();
    assert!(matches!(download(&model), Err(HFError::CacheLockTimeout { .. })));
}

#[test]
fn it_puts_weights_inside_the_commit_where_the_server_asks_for_git_lfs() {
    let (server, model, folder) = set_up();
    fs::write(folder.path().join(FILE), WEIGHTS).unwrap();
    model.upload_folder().folder_path(folder.path()).send().unwrap();
    let commit = server.requests().pop().unwrap().body;
    assert!(commit.contains("base64") && !commit.contains("lfsFile"), "{commit}");
}
