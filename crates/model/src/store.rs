//! A folder of files named by their hash: the learner serves the model from it, and actors cache into it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use tempfile::NamedTempFile;

use crate::{Checkpoint, int8};

/// A whole file in a [`Store`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredFile {
    /// BLAKE3, in hexadecimal.
    pub hash: String,
    /// In bytes.
    pub size: u64,
    /// Where it is. The file is never written again, so it is safe to map.
    pub path: PathBuf,
}

/// Safe for many processes at once, and safe to delete when none runs.
#[derive(Clone, Debug)]
pub struct Store {
    folder: PathBuf,
}

impl Store {
    /// Opens the store in `folder`, making it if need be.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let context =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot make {}: {error}", folder.display()));
        fs::create_dir_all(&folder).map_err(context)?;
        Ok(Self { folder })
    }

    /// The file with this hash, if it is here and undamaged.
    pub fn get(&self, hash: &str) -> Option<StoredFile> {
        // Parsing first keeps a peer's string from naming another path.
        let expected = blake3::Hash::from_hex(hash).ok()?;
        let path = self.folder.join(expected.to_hex().as_str());
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(File::open(&path).ok()?).ok()?;
        (hasher.finalize() == expected).then(|| StoredFile { hash: hash.to_owned(), size: hasher.count(), path })
    }

    /// Adds whatever `write` writes.
    pub fn put(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<StoredFile> {
        let mut writer =
            Hashing { file: BufWriter::new(NamedTempFile::new_in(&self.folder)?), hasher: Default::default() };
        write(&mut writer)?;
        let hash = writer.hasher.finalize().to_hex().to_string();
        let path = self.folder.join(&hash);
        // No sync: `get` checks the hash, so a file torn by a crash is simply made again.
        writer.file.into_inner()?.persist(&path)?;
        Ok(StoredFile { hash, size: writer.hasher.count(), path })
    }

    /// `checkpoint` in the int8 format, which is made once and found again by later runs.
    pub fn quantized(&self, checkpoint: &Checkpoint) -> io::Result<StoredFile> {
        let source = blake3::hash(format!("{} {}", int8::VERSION, checkpoint.identity()?).as_bytes());
        let pointer = self.folder.join(format!("{source}.int8"));
        if let Some(file) = fs::read_to_string(&pointer).ok().and_then(|hash| self.get(&hash)) {
            return Ok(file);
        }
        let file = self.put(|out| int8::write(checkpoint, out))?;
        fs::write(pointer, &file.hash)?;
        Ok(file)
    }
}

struct Hashing {
    file: BufWriter<NamedTempFile>,
    hasher: blake3::Hasher,
}

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_counts_as_absent_until_it_is_put_again() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().join("files")).unwrap();
        let file = store.put(|out| out.write_all(b"weights")).unwrap();
        assert_eq!(store.get(&file.hash), Some(file.clone()));
        fs::write(&file.path, b"weighty").unwrap();
        assert_eq!(store.get(&file.hash), None);
        store.put(|out| out.write_all(b"weights")).unwrap();
        assert_eq!(store.get(&file.hash), Some(file));
    }
}
