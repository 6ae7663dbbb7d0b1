//! Streams one file to disk, resuming where an earlier attempt stopped, and checks it.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use crate::{
    HubError, Progress, names,
    remote::{Entry, Remote},
};

const CHUNK: usize = 256 * 1024;

/// Completes the file at `path`. On success it holds the entry's contents, and is on the disk.
pub(crate) fn download(remote: &Remote, entry: &Entry, path: &Path, progress: &mut Progress) -> Result<(), HubError> {
    let file = File::options().create(true).append(true).open(path).map_err(HubError::at(path))?;
    let length = || file.metadata().map(|metadata| metadata.len()).map_err(HubError::at(path));
    let mut furthest = length()?;
    // An attempt that gets further than any before is no failure, so a long download outlasts any number of drops.
    let mut is_whole = || match receive(remote, entry, (&file, path), length()?, progress) {
        Err(error @ HubError::Transfer { .. }) if length()? > furthest => {
            tracing::warn!("{error}; going on from there");
            furthest = length()?;
            Ok(false)
        }
        received => received.map(|()| true),
    };
    while !remote.retry(&mut is_whole)? {}
    file.sync_all().map_err(HubError::at(path))
}

/// Appends the rest to the `kept` bytes of `file`, and empties it if the result is wrong.
fn receive(
    remote: &Remote,
    entry: &Entry,
    (mut file, path): (&File, &Path),
    kept: u64,
    progress: &mut Progress,
) -> Result<(), HubError> {
    let mut response = remote.get(entry, kept)?;
    // A server may ignore the range and send everything.
    let mut done = if response.status() == StatusCode::PARTIAL_CONTENT { kept } else { 0 };
    file.set_len(done).map_err(HubError::at(path))?;
    let size = entry.size.or_else(|| response.content_length()?.checked_add(done));
    let mut chunk = vec![0; CHUNK];
    let flaw = loop {
        progress(&entry.file, done, size.unwrap_or(done));
        let count = response.read(&mut chunk).map_err(|error| remote.broken(&entry.file, &error))?;
        done += count as u64;
        match size {
            Some(size) if done > size => break format!("it is longer than the {size} bytes announced"),
            _ if count > 0 => file.write_all(&chunk[..count]).map_err(HubError::at(path))?,
            Some(size) if done < size => {
                return Err(remote.failure(&entry.file, format!("it ended after {done} of {size} bytes")));
            }
            _ if names::is_sha256(&entry.etag) && sha256(path).map_err(HubError::at(path))? != entry.etag => {
                break "its SHA-256 is not the one that the Hub announced".into();
            }
            _ => return Ok(()),
        }
    };
    file.set_len(0).map_err(HubError::at(path))?;
    Err(remote.failure(&entry.file, flaw))
}

pub fn sha256(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(CHUNK, File::open(path)?), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}
