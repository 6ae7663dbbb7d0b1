//! Several replicas, here all on one device.

use std::{
    sync::Mutex,
    thread::{self, ThreadId},
};

use tch::Tensor;
use troupe_episode::Episode;
use troupe_grpo::Grpo;
use troupe_settings::Settings;
use troupe_torch::{Adapter, Transformer, to_vec};
use troupe_trainer::{Datum, DeviceFailure, Loss, Teacher, Tokens};

use crate::support::*;

fn replicated(model: &Model, count: usize, change: impl FnOnce(&mut Settings)) -> Grpo {
    let mut grpo = model.trainer(&model.adapter(1), change);
    (1..count).for_each(|_| grpo.trainer.add_replica(Transformer::load(&model.checkpoint, device()).unwrap()));
    grpo
}

/// A group of four for each length of prompt. The last token of a reply is never read, so each adds `reply` tokens.
fn groups(prompts: &[usize], reply: usize) -> Vec<Vec<Episode>> {
    let group = |(group, &length): (usize, &usize)| {
        let prompt = [vec![group as u32], tokens(group as u64, length - 1)].concat();
        let one = |index: u32| episode(&prompt, &[vec![index], tokens(index.into(), reply)].concat(), index.into());
        (0..4).map(one).collect()
    };
    prompts.iter().enumerate().map(group).collect()
}

#[test]
fn one_two_and_three_replicas_take_the_same_step_with_a_reference_a_teacher_and_two_passes() {
    let (model, mut groups) = (Model::new(), groups(&[30, 70, 20, 50, 40], 12));
    let sampler = replicated(&model, 1, |_| ());
    groups.iter_mut().flatten().for_each(|episode| *episode = on_policy(&sampler, episode.clone()));
    let outcome = |count| {
        let mut grpo = replicated(&model, count, |s| {
            (s.objective.beta, s.objective.passes, s.train.micro_batch_tokens) = (0.1, 2, Some(128));
            (s.teacher.adapter, s.teacher.share) = (Some("given below".into()), 0.3);
            s.train.learning_rate = 1e-3;
        });
        let adapter = |seed| Adapter::new(model.layout.clone(), &model.adapter(seed), device());
        grpo.trainer.set_teachers((0..count).map(|_| Some(Teacher { model: None, adapter: Some(adapter(2)) })));
        let mut state = grpo.trainer.state();
        state.reference = Some(model.adapter(3));
        grpo.trainer.restore(&state).unwrap();

        assert_eq!(grpo.prepare(&slices(&groups)).packed.shares().len(), count);
        let first = try_gradient(&grpo, &groups).unwrap();
        assert_eq!(gradient(&grpo, &groups), to_vec(&first.values), "the sum has one order");
        let report = grpo.step(1, &slices(&groups)).unwrap();
        assert!(report.busy.len() == count && report.busy.iter().all(|time| !time.is_zero()));
        let figures = [report.loss, report.grad_norm, report.reference_kl, report.teacher_kl.unwrap()];
        let [_, mean, _] = grpo.trainer.state().vectors;
        [to_vec(&first.values), first.pass.log_probs, figures.map(|it| it as f32).into(), mean]
    };
    let expected = outcome(1);
    for count in [2, 3] {
        outcome(count).iter().zip(&expected).for_each(|(found, one)| assert_close("replicas", found, one, 1e-4));
    }
}

#[test]
fn shares_are_even_in_work_and_a_prompt_runs_twice_only_if_that_shortens_the_step() {
    let model = Model::new();
    let shares = |count, prompts: &[usize], reply| {
        let grpo = replicated(&model, count, |s| s.train.micro_batch_tokens = Some(10_000));
        grpo.prepare(&slices(&groups(prompts, reply))).packed.shares().concat()
    };
    assert_eq!(shares(2, &[100; 4], 10), [280, 280]);
    assert_eq!(shares(2, &[380, 100, 100, 100], 10), [420, 420]);
    assert_eq!(shares(3, &[100; 4], 10).iter().sum::<usize>(), 560, "no prompt runs twice");
    assert_eq!(shares(3, &[400], 10), [440]);
    assert_eq!(shares(2, &[20], 100), [220, 220]);
    assert_eq!(shares(8, &[20], 100), [120; 4]);
    assert_eq!(shares(3, &[], 10), [0; 0]);
}

#[test]
fn dropout_gives_the_same_gradient_while_other_replicas_draw_their_own_masks() {
    let (model, groups) = (Model::new(), groups(&[30; 3], 12));
    let with = |dropout| gradient(&replicated(&model, 3, |s| s.lora.dropout = dropout), &groups);
    let first = with(0.3);
    assert!(relative_error(&first, &with(0.0)) > 0.05);
    (0..5).for_each(|_| assert_eq!(with(0.3), first));
}

/// A cross-entropy that panics as tch does, with that message, on a micro-batch that `fails`. That is asked whether this
/// is the first replica, and how many tokens it trains. Those that pass are noted.
struct Faulty<F> {
    message: &'static str,
    fails: F,
    first: ThreadId,
    seen: Mutex<Vec<(bool, usize)>>,
}

impl<F: Fn(bool, usize) -> bool + Sync> Loss for Faulty<F> {
    fn of_tokens(&self, tokens: &Tokens) -> Tensor {
        let (is_first, count) = (thread::current().id() == self.first, tokens.data.len());
        assert!(!(self.fails)(is_first, count), "{}", self.message.to_owned());
        self.seen.lock().unwrap().push((is_first, count));
        -tokens.policy
    }
}

fn faulty<F: Fn(bool, usize) -> bool>(message: &'static str, fails: F) -> Faulty<F> {
    Faulty { message, fails, first: thread::current().id(), seen: Mutex::default() }
}

fn data(groups: &[Vec<Episode>]) -> impl Iterator<Item = Datum<'_>> {
    groups.iter().flatten().map(|episode| Datum::even(&episode.sequences, 0.1, 0.0))
}

#[test]
fn running_out_of_memory_on_one_replica_splits_its_micro_batch_alone() {
    let (model, groups) = (Model::new(), groups(&[30; 2], 9));
    let trainer = replicated(&model, 2, |_| ()).trainer;
    let packed = trainer.pack(data(&groups));
    let whole = trainer.gradient(&packed, &faulty("", |_, _| false), None).unwrap();
    let short = faulty("CUDA out of memory", |is_first, tokens| !is_first && tokens > 20);
    let split = trainer.gradient(&packed, &short, None).unwrap();
    let mut seen = short.seen.into_inner().unwrap();
    seen.sort_unstable();
    assert_eq!(seen, [(false, 20), (false, 20), (true, 40)]);
    assert_close("gradient", &to_vec(&split.values), &to_vec(&whole.values), 2e-5);
    assert_close("order", &split.pass.log_probs, &whole.pass.log_probs, 2e-5);
}

#[test]
fn a_replica_that_fails_in_the_second_pass_is_named_and_the_step_is_undone() {
    let (model, groups) = (Model::new(), groups(&[30; 2], 9));
    for replica in [0, 1] {
        let mut trainer = replicated(&model, 2, |_| ()).trainer;
        let (packed, before, calls) = (trainer.pack(data(&groups)), trainer.state(), Mutex::new(0..));
        let fails = |is_first, _| is_first == (replica == 0) && calls.lock().unwrap().next() == Some(1);
        let error = trainer.step(&packed, &faulty("CUDA error: it fell off the bus", fails), 0.1, 2).unwrap_err();
        assert_eq!(error.downcast_ref::<DeviceFailure>().unwrap().replica, replica);
        assert!(error.to_string().contains("fell off the bus") && trainer.state() == before, "{error}");
    }
}
