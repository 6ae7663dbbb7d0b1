//! Streams one file to disk, resuming where an earlier attempt stopped, and checks it.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use super::{
    HubError, Progress, names,
    remote::{Entry, Remote},
};

const CHUNK: usize = 256 * 1024;

/// Completes the file at `path`. On success it holds the entry's contents, and is on the disk.
pub fn download(remote: &Remote, entry: &Entry, path: &Path, progress: &mut Progress) -> Result<(), HubError> {
    let mut file = File::options().create(true).append(true).open(path).map_err(HubError::at(path))?;
    remote.retry(|| {
        receive(remote, entry, &mut file, path, progress)?;
        if names::is_sha256(&entry.etag) && sha256(path).map_err(HubError::at(path))? != entry.etag {
            file.set_len(0).map_err(HubError::at(path))?;
            return Err(remote.failure(&entry.file, "its SHA-256 is not the one that the Hub announced"));
        }
        file.sync_all().map_err(HubError::at(path))
    })
}

/// Appends to `file` until it has the entry's size.
fn receive(
    remote: &Remote,
    entry: &Entry,
    file: &mut File,
    path: &Path,
    progress: &mut Progress,
) -> Result<(), HubError> {
    let kept = file.metadata().map_err(HubError::at(path))?.len();
    let offset = if kept < entry.size { kept } else { 0 };
    let mut response = remote.get(entry, offset)?;
    // A server may ignore the range and send everything.
    let mut done = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
    file.set_len(done).map_err(HubError::at(path))?;
    let mut chunk = vec![0; CHUNK];
    loop {
        progress(&entry.file, done, entry.size);
        let count = response.read(&mut chunk).map_err(|error| remote.broken(&entry.file, &error))?;
        done += count as u64;
        if done > entry.size {
            file.set_len(0).map_err(HubError::at(path))?;
            return Err(remote.failure(&entry.file, format!("it is longer than the {} bytes announced", entry.size)));
        }
        match count {
            0 if done == entry.size => return Ok(()),
            0 => return Err(remote.failure(&entry.file, format!("it ended after {done} of {} bytes", entry.size))),
            _ => file.write_all(&chunk[..count]).map_err(HubError::at(path))?,
        }
    }
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(CHUNK, File::open(path)?), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}
