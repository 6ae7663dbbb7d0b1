//! A thought is never the answer, is closed when its budget is spent, and comes before the reply's form.

use troupe_proto::{Observation, ReplyForm};

use crate::{
    dictated::{END, dictate, first_turns},
    scripted::{Answer, Scripted},
    support::Folder,
};

/// It pays for the answer `LEFT`.
async fn folder(form: Option<ReplyForm>) -> Folder {
    let opening = Observation { form, ..Observation::default() };
    let server = Scripted::serve_with(opening, |call| Answer::Done((call.reply.text == "LEFT").into())).await;
    Folder::with_environment(&server.url)
}

#[tokio::test]
async fn an_endless_thought_is_closed_whoever_opened_it_and_only_its_answer_is_scored() {
    for (cue, form) in
        [("<think>", None), ("[go]", None), ("<think>", Some(["LEFT", "HMM"])), ("[go]", Some(["LEFT", "HMM"]))]
    {
        let folder = folder(form.map(ReplyForm::choices)).await;
        let think: &[&str] = &["HMM"];
        dictate(
            &folder,
            &[
                ("", &["LEFT"]),
                ("[go]", &["<think>"]),
                ("<think>", think),
                ("HMM", think),
                ("LEFT", &[END]),
                ("</think>", &["LEFT"]),
            ],
            cue,
        );
        for (out, budget, thought) in [("default", "", 30), ("short", "--set sampling.thinking_budget=5", 5)] {
            for turn in first_turns(&folder, out, &format!("--set sampling.max_new_tokens=40 {budget}")).await {
                let words = turn["reply"].as_str().unwrap().matches("HMM").count() + usize::from(cue == "[go]");
                assert_eq!((words, &turn["answer"], &turn["reward"]), (thought, &"LEFT".into(), &1.0.into()), "{turn}");
            }
            assert!(folder.column(&format!("{out}/metrics.jsonl"), "sampler_kl")[0] < 1e-3);
        }
    }
}

#[tokio::test]
async fn a_thought_that_is_never_closed_has_no_answer_and_cannot_end_a_reply_that_has_a_form() {
    for (form, answer) in [(None, ""), (Some(ReplyForm::choices(["LEFT", "RIGHT"])), "LEFT")] {
        let folder = folder(form).await;
        dictate(
            &folder,
            &[("", &["LEFT"]), ("<think>", &["LEFT"]), ("LEFT", &[END]), ("</think>", &["LEFT"])],
            "<think>",
        );
        for turn in first_turns(&folder, "out", "--set sampling.max_new_tokens=40").await {
            assert_eq!(turn["answer"], answer, "{turn}");
        }
    }
}
