//! On the stored run of format 1, which is never made again.

use std::fs;

use troupe_episode::Split;

use super::*;
use crate::layout::{CHECKPOINTS, COMPARISON, SETTINGS};

fn stored() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/run-format-1")
}

/// How the stored run differs from today's, on a model of this `limit`, and the context that it goes on with.
fn compare(limit: u32, label: &str, change: impl FnOnce(&mut Settings)) -> (Option<String>, Option<u32>) {
    let mut settings: Settings = toml::from_str(&fs::read_to_string(stored().join(SETTINGS)).unwrap()).unwrap();
    change(&mut settings);
    let ours = Identity::new(&settings, &format!("{label}:0"), false).on_model([], limit, Default::default());
    let theirs = ours.stored_in(&stored()).unwrap();
    assert!(theirs.is_opaque() && !ours.has_fingerprint_of(&theirs));
    (ours.difference(&theirs), theirs.context())
}

#[test]
fn an_identity_has_the_defaults_of_newer_settings_and_may_take_a_shorter_context() {
    let (same, context) = compare(1 << 20, "new", |_| ());
    let context = context.unwrap();
    assert_eq!(same, None);
    let (dropout, _) = compare(1 << 20, "new", |settings| settings.lora.dropout = 0.5);
    assert_eq!(dropout.unwrap(), "lora.dropout was 0.0 and is now 0.5");
    let with = |limit, given| compare(limit, "new", |settings| settings.sampling.max_context = given);
    assert_eq!(with(1 << 20, Some(context - 1)), (None, Some(context - 1)));
    assert!(with(1 << 20, Some(context + 1)).0.unwrap().starts_with(CONTEXT));
    assert_eq!(with(context, None), (None, None), "the model's limit was no choice of the run's");
}

#[test]
fn a_run_that_began_without_a_form_term_goes_on_without_one() {
    let with = |weight| compare(1 << 20, "new", |settings| settings.objective.form_weight = weight).0;
    assert_eq!((with(None), with(Some(0.0))), (None, None));
    assert_eq!(with(Some(0.5)).unwrap(), r#"objective.form_weight was "off" and is now 0.5"#);

    let (mut new, mut settings, mut again) = Default::default();
    let fresh = Identity::new(&new, "", false);
    let begun = fresh.clone().after(None, &mut new);
    assert!(new.objective.form_weight.unwrap() > 0.0);
    assert_eq!((fresh.difference(&begun), Identity::new(&new, "", false).difference(&begun)), (None, None));
    let resumed = fresh.clone().after(fresh.stored_in(&stored()).as_ref(), &mut settings);
    assert_eq!(fresh.after(Some(&resumed), &mut again), resumed);
    assert_eq!([settings, again].map(|settings| settings.objective.form_weight()), [0.0; 2]);
}

#[test]
fn a_checkpoint_gets_the_best_version_that_is_still_there() {
    let mut saved = newest_checkpoint::<Map<String, Value>>(&stored().join(CHECKPOINTS)).unwrap().unwrap();
    let best = Some(Best { step: 2, reward_mean: 0.25 });
    assert_eq!((saved.progress.best, saved.progress.evaluations.len()), (best, 1));

    let mut pruned = saved.progress.evaluations[0].clone();
    (pruned.step, pruned.outcomes.reward_mean, saved.progress.best) = (1, Some(0.9), None);
    saved.progress.evaluations.insert(0, pruned);
    let folder = tempfile::tempdir().unwrap();
    checkpoint::write(folder.path(), &saved, 1).unwrap();
    assert_eq!(newest_checkpoint::<Map<String, Value>>(folder.path()).unwrap().unwrap().progress.best, best);
}

#[test]
fn a_ledger_gets_its_looks_and_results_from_the_transcripts() {
    let (mut reader, mut evaluated) = (LedgerReader::new(&stored()), Vec::new());
    while let Some(line) = reader.read().unwrap() {
        assert!(line.look.is_some(), "{line:?}");
        if line.split() == Split::Eval && line.step == 2 {
            evaluated.extend(line.episodes.unwrap().reward.into_iter().flatten());
        }
    }
    assert_eq!((evaluated.len(), evaluated.iter().sum::<f64>()), (4, 1.0));
}

#[test]
fn a_comparison_gets_verdicts_unless_it_is_of_an_earlier_step() {
    let upgrade = |mean, failed, first| {
        let stored = serde_json::from_slice(&fs::read(stored().join(COMPARISON)).unwrap()).unwrap();
        comparison(stored, &Evaluated { means: vec![("adapter", Some(mean))], failed, first }, |lift, lost| {
            json!([lift["mean"], lost])
        })
    };
    assert_eq!(upgrade(0.3, 0, "base"), None);
    let upgraded = upgrade(0.25, 2, "start").unwrap();
    assert_eq!(upgraded["verdicts"], json!({"start": [-0.25, 2], "random": [-0.75, 2]}));
    assert_eq!(upgraded["policies"], json!(["start", "adapter", "random"]));
}

#[test]
fn settings_lose_their_secrets() {
    let kept = settings("[env.options]\napi_key = 'hush'\ntrain = 'rows.csv'").unwrap().to_string();
    assert!(kept.contains("rows.csv") && !kept.contains("hush"), "{kept}");
}
