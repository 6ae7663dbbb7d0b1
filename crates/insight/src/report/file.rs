//! The report as one file: the page, the runs' summaries, an index of each run's groups, and then the episodes.
//!
//! A browser draws the page as soon as it has the summaries, and inflates a chunk of episodes only to show one of them.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Seek, Write},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::Context;
use base64::{engine::general_purpose::STANDARD, write::EncoderWriter};
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use troupe_input::InputError;
use troupe_run::files::PARTIAL;

use super::{
    groups,
    page::{self, Source},
    run::Run,
};
use crate::ranking::Ranking;

/// A chunk ends with the group that takes it past this many bytes.
const CHUNK: usize = 512 << 10;

/// Replaces `out`, or leaves it as it was. Once it is `out_of_time`, the older episodes are left out.
pub(super) fn write(
    runs: &mut [Run],
    ranking: Option<&Ranking>,
    out: &Path,
    out_of_time: &dyn Fn() -> bool,
) -> anyhow::Result<()> {
    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let failure = || format!("cannot write {}", out.display());
    // Beside the page, since the system's temporary folder may be memory.
    let spool = || {
        let file = tempfile::tempfile_in(folder).map(BufWriter::new);
        file.map_err(|error| InputError(format!("{}: {error}", failure())))
    };
    let (mut indices, mut chunks) = (spool()?, Chunks { spool: spool()?, open: Vec::new(), count: 0 });
    let mut summaries = Vec::new();
    for (number, run) in runs.iter_mut().enumerate() {
        run.follow(&|| false)?;
        block(&mut indices, &format!("index-{number}"), |index| add_episodes(run, index, &mut chunks, out_of_time))
            .with_context(|| format!("cannot put the episodes of {} in {}", run.path.display(), out.display()))?;
        summaries.push(run.summary());
    }

    // Always the same name, so that what a kill leaves is taken up by the next report.
    let mut name = out.as_os_str().to_owned();
    name.push(format!(".{PARTIAL}"));
    let mut partial = claim(name.as_ref()).with_context(failure)?;
    let assemble = || -> io::Result<()> {
        chunks.close()?;
        let mut start = page::start(Source::File).into_bytes();
        block(&mut start, "runs", |json| json.write_all(Value::from(summaries).to_string().as_bytes()))?;
        block(&mut start, "ranking", |json| Ok(serde_json::to_writer(json, &ranking)?))?;
        partial.write_all(&start)?;
        for mut spool in [indices, chunks.spool] {
            spool.rewind()?;
            io::copy(spool.get_mut(), &mut partial)?;
        }
        partial.sync_all()?;
        fs::rename(&name, out)
    };
    assemble().inspect_err(|_| drop(fs::remove_file(&name))).with_context(failure)
}

/// Opens `path` empty, once no other process is writing a report there.
fn claim(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        // Some network file systems have no locks. Whoever held this one may have renamed the file since.
        let (is_locked, inode) = (file.lock().is_ok(), file.metadata()?.ino());
        if !is_locked || fs::metadata(path).is_ok_and(|named| named.ino() == inode) {
            return file.set_len(0).map(|()| file);
        }
    }
}

fn add_episodes(
    run: &mut Run,
    index: &mut dyn Write,
    chunks: &mut Chunks,
    out_of_time: &dyn Fn() -> bool,
) -> io::Result<()> {
    for round in run.rounds()? {
        if out_of_time() {
            run.gaps.insert(format!(
                "The learner was stopping, and left out the episodes up to step {}. `learner report` adds them.",
                round.step
            ));
            break;
        }
        run.unread_episodes += groups::scan(&run.transcripts(&round), |group| {
            let start = chunks.open.len() as u64;
            let row = group.row(&round.label, Some(chunks.count), start..start + group.lines.len() as u64);
            index.write_all(row.as_bytes())?;
            chunks.add(&group.lines)
        })?;
    }
    Ok(())
}

struct Chunks {
    spool: BufWriter<File>,
    open: Vec<u8>,
    /// How many have been closed.
    count: usize,
}

impl Chunks {
    fn add(&mut self, lines: &[u8]) -> io::Result<()> {
        self.open.extend(lines);
        if self.open.len() >= CHUNK { self.close() } else { Ok(()) }
    }

    fn close(&mut self) -> io::Result<()> {
        block(&mut self.spool, &format!("chunk-{}", self.count), |chunk| chunk.write_all(&self.open))?;
        self.open.clear();
        self.count += 1;
        Ok(())
    }
}

/// An element that holds what `fill` writes, as base64 of gzip, in which nothing can end it or open a comment.
fn block(out: &mut impl Write, id: &str, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    write!(out, r#"<script type="application/gzip" id="{id}">"#)?;
    let mut packed = GzEncoder::new(EncoderWriter::new(out, &STANDARD), Compression::default());
    fill(&mut packed)?;
    writeln!(packed.finish()?.finish()?, "</script>")
}
