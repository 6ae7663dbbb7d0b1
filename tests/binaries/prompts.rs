//! Prompts get one template, the right one, and a size that memory can bear.

use serde_json::json;
use troupe_proto::Observation;

use crate::{
    dictated::{END, dictate, first_turns, template},
    models::with_family,
    scripted::{Answer, Scripted, Stage},
    support::{Folder, assert_says},
};

const WHOLE_REPLIES: &str = "[env]\nname = 'dataset'\noptions.train = 'rows.jsonl'\n";

/// Its model says `CUED` only after `[cue]`, which its template lacks.
fn cued(folder: Folder) -> Folder {
    dictate(&folder, &[("", &["PLAIN"]), ("[cue]", &["CUED"]), ("PLAIN", &[END]), ("CUED", &[END])], "");
    folder
}

#[tokio::test]
async fn a_templated_prompt_is_refused_or_taken_as_it_is_wherever_it_is_served() {
    const PROMPT: &str = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[cue]";
    let server =
        Scripted::serve_on(Stage { prompt: |_, _| PROMPT.into(), ..Stage::default() }, |_| Answer::Done(0.0)).await;
    let hosted = Folder::with_dataset();
    hosted.write(
        "rows.jsonl",
        String::from_iter(
            (0..5).map(|n| json!({"prompt": PROMPT.replace("Hi", &n.to_string()), "answer": n}).to_string()),
        ),
    );
    for folder in [hosted, Folder::with_environment(&server.url)].map(cued) {
        assert_says(&folder.learner("--out refused").exits_with(2).await, "model.raw_prompts");
        std::fs::remove_file(folder.path("model/chat_template.jinja")).unwrap();
        assert_says(&folder.learner("--out refused").exits_with(2).await, "set model.chat_template");
        assert_eq!(first_turns(&folder, "raw", "--set model.raw_prompts=true").await[0]["reply"], "CUED");
    }
}

/// Rows whose prompts have an earlier call, and end with `begun`.
fn begun_rows(folder: &Folder, begun: &str) {
    let call = json!({"type": "function", "function": {"name": "look", "arguments": {"at": "door"}}});
    let row = |n: usize| {
        let prompt = json!([
            {"role": "user", "content": n.to_string()},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "Shut."},
            {"role": "assistant", "content": begun},
        ]);
        json!({"prompt": prompt, "answer": ["CUED", "LEFT"]}).to_string()
    };
    folder.write("rows.jsonl", String::from_iter((0..5).map(row)));
}

#[tokio::test]
async fn the_start_of_a_reply_is_continued_and_is_no_part_of_it() {
    let folder = cued(Folder::new(WHOLE_REPLIES));
    begun_rows(&folder, "It is [cue]");
    let turn = first_turns(&folder, "out", "").await.remove(0);
    assert_eq!([&turn["reply"], &turn["tokens"], &turn["reward"]], [&json!("CUED"), &json!(2), &json!(1.0)]);
    let prompt = &folder.lines("out/episodes/train-000001.jsonl")[0]["prompt"];
    assert_eq!(prompt[1]["tool_calls"][0]["function"]["arguments"], json!({"at": "door"}));
    assert_says(&folder.learner("--dry-run").exits_with(0).await, r#""name":"look""#);

    // The thought opens far from the prompt's end.
    begun_rows(&folder, &format!("<think>{}HMM", "so ".repeat(30)));
    dictate(&folder, &[("", &["LEFT"]), ("HMM", &["HMM"]), ("LEFT", &[END]), ("</think>", &["LEFT"])], "");
    let turn = first_turns(&folder, "thought", "--set sampling.max_new_tokens=40").await.remove(0);
    assert_eq!([&turn["answer"], &turn["reward"]], [&json!("LEFT"), &json!(1.0)], "{turn}");
}

#[tokio::test]
async fn the_start_of_a_reply_leaves_the_history_with_its_turn() {
    // The context has room for one of these, and not for two.
    let long: &'static str = "~".repeat(400).leak();
    let server = Scripted::serve_with(Observation::say("assistant", long), move |call| match call.turn {
        1 => Answer::Continue(0.0, "Go on."),
        2 => Answer::Continue(0.0, long),
        _ => Answer::Done(1.0),
    })
    .await;
    let folder = cued(Folder::with_environment(&server.url));
    for (out, history) in [("context_limit", ""), ("done", "--set sampling.history=1")] {
        first_turns(&folder, out, &format!("--set sampling.max_context=700 --set sampling.max_turns=3 {history}"))
            .await;
        assert_eq!(folder.lines(&format!("{out}/episodes/train-000001.jsonl"))[0]["stop_reason"], out);
    }
}

#[tokio::test]
async fn a_raw_prompt_needs_no_template_and_its_reply_ends_at_the_end_token() {
    let folder = cued(Folder::new(WHOLE_REPLIES));
    std::fs::remove_file(folder.path("model/chat_template.jinja")).unwrap();
    let row = |n: usize| json!({"question": n, "answer": "CUED"}).to_string();
    folder.write("rows.jsonl", String::from_iter((0..5).map(row)));
    let sets = "--set model.raw_prompts=true --set env.options.prompt_template=Q{question}[cue]";
    let turn = first_turns(&folder, "out", sets).await.remove(0);
    assert_eq!([&turn["cut_off"], &turn["tokens"], &turn["reward"]], [&json!(false), &json!(2), &json!(1.0)]);
}

#[tokio::test]
async fn an_adapter_brings_its_template_and_is_refused_on_other_weights() {
    let folder = cued(Folder::with_dataset());
    folder.write("cued.jinja", template("[cue]"));
    first_turns(&folder, "first", "--set model.chat_template=cued.jinja").await;
    assert_eq!(first_turns(&folder, "second", "--set lora.init=first").await[0]["reply"], "CUED");
    assert_eq!(
        first_turns(&folder, "own", "--set lora.init=first --set model.chat_template=model").await[0]["reply"],
        "PLAIN"
    );
    folder.start("learner", "eval --config run.toml --adapter second/adapter --out scores").exits_with(0).await;
    assert_says(&folder.read("scores/episodes/adapter.jsonl"), "CUED");
    assert_says(&folder.learner("--set model.name=first/adapter").exits_with(2).await, "holds an adapter, not a model");

    dictate(&folder, &[("", &["CUED"]), ("CUED", &[END])], "");
    for command in ["--config run.toml --set lora.init=first", "eval --config run.toml --adapter first/adapter"] {
        assert_says(&folder.start("learner", command).exits_with(2).await, "trained on other base weights");
    }
}

#[tokio::test]
async fn another_programs_adapter_is_refused_if_the_base_that_it_names_differs() {
    let (folder, other) = (with_family("qwen3"), Folder::with_dataset());
    first_turns(&folder, "first", "").await;
    std::fs::remove_file(folder.path("first/adapter/troupe_adapter.json")).unwrap();
    first_turns(&folder, "second", "--set lora.init=first").await;
    let mut config = folder.json("first/adapter/adapter_config.json");
    config["base_model_name_or_path"] = json!(other.path("model"));
    folder.write("first/adapter/adapter_config.json", config.to_string());
    assert_says(&folder.learner("--set lora.init=first").exits_with(2).await, "trained on other base weights");
}

#[tokio::test]
async fn a_vast_observation_meets_its_limit_in_little_memory() {
    let flood: &'static str = "a b ".repeat(30 << 18).leak();
    let folder = Folder::with_environment(&Scripted::serve(move |_| Answer::Continue(1.0, flood)).await.url);
    let folder = cued(folder);
    for (out, limit) in [("observation_limit", 100), ("context_limit", 0)] {
        let sets = format!(
            "--set sampling.max_observation_tokens={limit} --set train.group_size=2 --set train.groups_per_step=1"
        );
        let args = format!("--config run.toml --out {out} --set train.steps=1 --set eval.every=0 {sets}");
        let learner = folder.command("learner", &args);
        let mut capped = tokio::process::Command::new("/bin/sh");
        capped
            .args(["-c", "ulimit -d 3000000; exec \"$@\"", "sh"])
            .arg(learner.as_std().get_program())
            .args(learner.as_std().get_args());
        capped
            .current_dir(folder.path(""))
            .envs(learner.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
        crate::support::Process::spawn(&mut capped).exits_with(0).await;
        assert_eq!(folder.lines(&format!("{out}/episodes/train-000001.jsonl"))[0]["stop_reason"], out);
    }
}
