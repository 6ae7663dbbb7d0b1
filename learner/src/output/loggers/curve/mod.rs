//! `reward_curve.png`: the mean reward of each step and evaluation.

mod drawing;
mod series;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use serde::Deserialize;

use self::series::Series;
use super::{Logger, NOT_OURS, head, tail::Tail};
use crate::output::{directory::LOGS, remove, write_atomically};

pub(in crate::output) const FILE: &str = "reward_curve.png";
const REDRAW_EVERY: Duration = Duration::from_secs(30);
/// A PNG's signature and first chunk.
const HEADER_BYTES: usize = 33;
/// The type and data of the chunk that follows those, by which the file is known to be a learner's.
const STAMP: &[u8] = b"tEXtSoftware\0Troupe";

#[derive(Deserialize)]
struct Line {
    step: u64,
    reward_mean: Option<f64>,
}

pub(super) struct Curve {
    path: PathBuf,
    /// Training, and evaluations.
    logs: [(Tail, Series); 2],
    /// Whether there is something that the file does not show.
    behind: bool,
    drawn: Option<Instant>,
}

impl Logger for Curve {
    const FILE: &str = FILE;

    fn open(folder: &Path) -> anyhow::Result<Self> {
        let ([metrics, eval, _], path) = (LOGS, folder.join(FILE));
        let start = head(&path, HEADER_BYTES + 4 + STAMP.len())?;
        ensure!(start.is_empty() || start.ends_with(STAMP), NOT_OURS);
        // It may show steps that were rolled back.
        remove(&path)?;
        let follow = |log| Tail::open(&folder.join(log)).map(|tail| (tail, Series::default()));
        Ok(Self { path, logs: [follow(metrics)?, follow(eval)?], behind: false, drawn: None })
    }

    fn advance(&mut self) -> anyhow::Result<bool> {
        for (tail, series) in &mut self.logs {
            if let Some(Line { step, reward_mean }) = tail.read()? {
                series.push(step, reward_mean);
                self.behind = true;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn flush(&mut self, last: bool) -> anyhow::Result<()> {
        if !self.behind || !last && self.drawn.is_some_and(|drawn| drawn.elapsed() < REDRAW_EVERY) {
            return Ok(());
        }
        let ([(_, training), (_, held_out)], draft) = (&self.logs, self.path.with_extension("partial.png"));
        let drawn = drawing::draw(&draft, training, held_out).and_then(|()| Ok(fs::read(&draft)?));
        remove(&draft)?;
        write_atomically(&self.path, &stamped(&drawn?)?)?;
        (self.behind, self.drawn) = (false, Some(Instant::now()));
        Ok(())
    }
}

fn stamped(png: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (header, rest) = png.split_at_checked(HEADER_BYTES).context("the drawing was cut short")?;
    let mut checksum = flate2::Crc::new();
    checksum.update(STAMP);
    Ok([header, &(STAMP.len() as u32 - 4).to_be_bytes(), STAMP, &checksum.sum().to_be_bytes(), rest].concat())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use troupe_episode::seed;

    use super::*;
    use crate::output::json_lines;

    /// Set CURVES to a folder to keep the pictures.
    #[test]
    fn any_rewards_can_be_drawn() {
        let noisy = |steps: usize| -> Vec<_> {
            let rising =
                |(step, noise): (usize, f32)| (step as f64 / steps as f64).sqrt() + 0.4 * f64::from(noise) - 0.5;
            seed::uniforms(0).take(steps).enumerate().map(rising).map(Some).collect()
        };
        let mut gaps = noisy(120);
        (30..45).chain(46..50).for_each(|step| gaps[step] = None);
        let mut pictures = std::collections::HashSet::new();
        for (name, rewards) in [
            ("one", vec![Some(0.0)]),
            ("none", vec![None; 3]),
            ("short", noisy(12)),
            ("gaps", gaps),
            ("long", noisy(10_000)),
            ("huge", vec![Some(f64::MAX), Some(f64::MIN)]),
            ("close", vec![Some(1e9), Some(1e9 + 1e-6)]),
            ("tiny", vec![Some(0.0), Some(1e-300), Some(0.0), Some(0.0)]),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let lines = || rewards.iter().zip(1..).map(|(reward, step)| json!({"step": step, "reward_mean": reward}));
            fs::write(folder.path().join("metrics.jsonl"), json_lines(lines()).unwrap()).unwrap();
            let evaluations = lines().skip(2).step_by(rewards.len() / 8 + 1);
            fs::write(folder.path().join("eval.jsonl"), json_lines(evaluations).unwrap()).unwrap();
            let mut curve = Curve::open(folder.path()).unwrap();
            while curve.advance().unwrap() {}
            curve.flush(true).unwrap();
            let picture = fs::read(folder.path().join(FILE)).unwrap();
            if let Some(kept) = std::env::var_os("CURVES") {
                fs::write(Path::new(&kept).join(format!("{name}.png")), &picture).unwrap();
            }
            assert!(picture.starts_with(b"\x89PNG") && pictures.insert(picture), "{name}");
        }
    }
}
