//! How far a warm start has come. Checkpoints hold it, and `warm_start.json` shows it.
#![allow(missing_docs)]

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{files::write_atomically, layout::WARM_START};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WarmStart {
    pub conversations: usize,
    /// In one pass over them.
    pub trained_tokens: usize,
    /// How many steps it is to have.
    pub planned: u64,
    pub seconds: f64,
    pub steps: Vec<WarmStep>,
}

/// A figure that was not finite is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarmStep {
    pub loss: Option<f32>,
    pub grad_norm: Option<f32>,
    pub packed_tokens: usize,
}

impl WarmStart {
    pub fn is_done(&self) -> bool {
        self.steps.len() as u64 >= self.planned
    }

    /// Replaces the file in the run directory `folder`.
    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        let mut stored = serde_json::to_value(self)?;
        stored["format"] = FORMAT.into();
        write_atomically(&folder.join(WARM_START), &serde_json::to_vec(&stored)?)
    }
}
