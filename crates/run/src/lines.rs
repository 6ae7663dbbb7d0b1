//! JSON Lines, which may be missing, damaged or still being written.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind},
    path::PathBuf,
};

use serde::{Serialize, de::DeserializeOwned};

/// `records`, a line each.
pub fn json_lines(records: impl IntoIterator<Item = impl Serialize>) -> serde_json::Result<String> {
    records.into_iter().map(|record| Ok(serde_json::to_string(&record)? + "\n")).collect()
}

/// Reads a file of records as it grows. One that is not there yet is empty.
pub struct Follower {
    path: PathBuf,
    reader: Option<BufReader<File>>,
    /// The last record's line, or what there is so far of the next.
    line: Vec<u8>,
    /// Where that begins.
    offset: u64,
    is_taken: bool,
    /// Whole lines that were not records.
    damaged: u64,
}

impl Follower {
    /// At the start of the file.
    pub fn new(path: PathBuf) -> Self {
        Self { path, reader: None, line: Vec::new(), offset: 0, is_taken: false, damaged: 0 }
    }

    /// The next record, if all of it is there. A damaged line is passed over, since a log that was cut short may have one.
    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("cannot read {}: {error}", self.path.display()));
        let reader = match &mut self.reader {
            Some(reader) => reader,
            unopened => match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                file => unopened.insert(BufReader::with_capacity(64 << 10, file.map_err(named)?)),
            },
        };
        loop {
            if self.is_taken {
                self.offset += self.line.len() as u64;
                self.line.clear();
            }
            reader.read_until(b'\n', &mut self.line).map_err(named)?;
            let record = serde_json::from_slice(&self.line).ok();
            self.is_taken = record.is_some() || self.line.ends_with(b"\n");
            if record.is_some() || !self.is_taken {
                return Ok(record);
            }
            self.damaged += u64::from(!self.line.trim_ascii().is_empty());
        }
    }

    /// The line of the record that was just read, after its offset in the file.
    pub fn line(&self) -> (u64, &[u8]) {
        (self.offset, &self.line)
    }

    /// How many lines have been left out, with one that the file ends within.
    pub fn unread(&self) -> u64 {
        self.damaged + u64::from(!self.is_taken && !self.line.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_record_is_read_once_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let mut follower = Follower::new(folder.path().join("log"));
        let mut read = || (follower.read::<[u8; 1]>().unwrap(), follower.line().0, follower.unread());
        assert_eq!(read(), (None, 0, 0));
        let mut log = File::create(folder.path().join("log")).unwrap();
        log.write_all(b"[1]\n[2").unwrap();
        assert_eq!([read(), read()], [(Some([1]), 0, 0), (None, 4, 1)]);
        log.write_all(b"3]\n{torn\n\n[4]").unwrap();
        assert_eq!([read(), read(), read()], [(Some([23]), 4, 0), (Some([4]), 16, 1), (None, 19, 1)]);
    }
}
