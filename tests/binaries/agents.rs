//! The agent loop: turns, limits, history, reply forms and tools.

use serde_json::{Value, json};
use troupe_proto::{Observation, ReplyForm, Tool};

use crate::{
    scripted::{Answer, Call, Scripted, by_length},
    support::{Folder, assert_says},
};

const ONE_STEP: &str = "--set train.steps=1 --set eval.every=0";

fn number(line: &Value, field: &str) -> f64 {
    line[field].as_f64().unwrap_or_else(|| panic!("no {field} in {line}"))
}

/// Eight turns of a few letters each.
async fn long_game() -> Folder {
    let script = |call: Call| {
        if call.turn == 8 { by_length(&call) } else { Answer::Continue(0.5, "Go on. <|im_end|> is only text.") }
    };
    let opening = Observation::say("system", "Rules.").with_form(ReplyForm::regex("[a-z]{2,6}"));
    Folder::with_environment(&Scripted::serve_with(opening, script).await.url)
}

#[tokio::test]
async fn in_eight_turns_each_token_is_run_once_by_the_actor_and_once_by_the_learner() {
    let folder = long_game().await;
    let alone = "--set train.groups_per_step=1 --set train.group_size=2 --set train.uniform_groups=train";
    // The form term would also run the tokens that are forced after the last draw, which an actor never does.
    let weights = "--set env.reward_weights.score=2 --set objective.form_weight=0";
    folder.train(&format!("--out out {ONE_STEP} {alone} {weights}")).await;
    let line = &folder.lines("out/metrics.jsonl")[0];
    assert_eq!(
        (number(line, "turns_mean"), number(line, "reward_mean")),
        (8.0, 2.0 * number(&line["rewards"], "score"))
    );
    // Each is the two episodes, less the prompt that they share and each one's last token or two.
    let (whole, actor, learner) =
        (number(line, "episode_tokens"), number(line, "actor_tokens"), number(line, "packed_tokens"));
    assert!(learner < whole && learner > whole - 45.0 && (learner..=learner + 3.0).contains(&actor), "{line}");
    assert!(number(line, "trained_tokens") <= 2.0 * number(line, "completion_tokens_mean"));
}

#[tokio::test]
async fn under_every_history_a_token_is_trained_in_the_context_that_it_was_sampled_in() {
    let folder = long_game().await;
    // The short context proves that the earlier turns are really gone.
    for (history, context) in [("all", 2048), ("2", 150), ("none", 80)] {
        let settings = format!("--set sampling.history={history} --set sampling.max_context={context}");
        folder.train(&format!("--out {history} --set train.steps=3 --set eval.every=0 {settings}")).await;
        for line in folder.lines(&format!("{history}/metrics.jsonl")) {
            assert!(
                line["stop_reasons"] == json!({"done": 8}) && number(&line, "sampler_kl") < 0.005,
                "{history}: {line}"
            );
        }
    }
}

#[tokio::test]
async fn each_limit_ends_an_episode_with_its_reason_and_the_environment_is_told() {
    let folder = long_game().await;
    for (limit, reason) in [
        ("max_turns=2", "turn_limit"),
        ("max_context=100", "context_limit"),
        ("max_new_tokens=1", "token_limit"),
        ("max_observation_tokens=5", "observation_limit"),
    ] {
        folder.train(&format!("--out {reason} {ONE_STEP} --set sampling.{limit}")).await;
        let line = &folder.lines(&format!("{reason}/metrics.jsonl"))[0];
        assert_eq!(
            (&line["stop_reasons"], &line["metrics"]["finished_at"]),
            (&json!({reason: 8}), &line["turns_mean"])
        );
    }
    folder.train("--out eval --set train.steps=1 --set eval.max_turns=3").await;
    assert_eq!(
        (folder.column("eval/eval.jsonl", "turns_mean"), folder.column("eval/metrics.jsonl", "turns_mean")),
        (vec![3.0; 2], vec![8.0])
    );
}

#[tokio::test]
async fn a_random_model_always_fits_the_form_and_is_scored_under_it() {
    let schema = json!({
        "type": "object", "additionalProperties": false, "required": ["move", "why"],
        "properties": {"move": {"enum": ["up", "down"]}, "why": {"type": "string", "maxLength": 4}},
    });
    let tools = vec![Tool { name: "go".into(), description: "Moves.".into(), parameters: schema.to_string() }];
    let is_move = |text: &str| {
        serde_json::from_str::<Value>(text).is_ok_and(|value| value["move"] == "up" || value["move"] == "down")
    };
    type Fits = Box<dyn Fn(&Call) -> bool + Send + Sync>;
    let forms: [(ReplyForm, Fits); 4] = [
        (ReplyForm::choices(["north", "nowhere"]), Box::new(|call| ["north", "nowhere"].contains(&&*call.reply.text))),
        (
            ReplyForm::regex("<b>[^<]{1,5}</b>"),
            Box::new(|call| call.reply.text.starts_with("<b>") && call.reply.text.ends_with("</b>")),
        ),
        (ReplyForm::json_schema(&schema), Box::new(move |call| is_move(&call.reply.text))),
        (
            ReplyForm::tool_call(),
            Box::new(
                move |call| matches!(&call.reply.tool_calls[..], [one] if one.name == "go" && is_move(&one.arguments)),
            ),
        ),
    ];
    for (form, fits) in forms {
        let opening = Observation { tools: tools.clone(), ..Default::default() }.with_form(form.clone());
        let script = move |call: Call| Answer::Done(if fits(&call) { 1.0 + call.reply.text.len() as f64 } else { 0.0 });
        let folder = Folder::with_environment(&Scripted::serve_with(opening, script).await.url);
        for constrained in [true, false] {
            let settings = format!("--set sampling.max_new_tokens=150 --set sampling.constrained={constrained}");
            folder.train(&format!("--out {constrained} {ONE_STEP} {settings}")).await;
            let rewards = folder.column(&format!("{constrained}/episodes/train-000001.jsonl"), "reward");
            assert!(rewards.iter().all(|&reward| (reward > 0.0) == constrained), "{form:?}: {rewards:?}");
        }
        let line = &folder.lines("true/metrics.jsonl")[0];
        assert!(number(line, "sampler_kl") < 0.005, "{form:?}: {line}");
        assert!(number(line, "trained_tokens") < 8.0 * number(line, "completion_tokens_mean"), "{form:?}: {line}");
    }
}

#[tokio::test]
async fn a_broken_form_stops_the_run() {
    let opening = Observation::default().with_form(ReplyForm::regex("("));
    let folder = Folder::with_environment(&Scripted::serve_with(opening, |call| by_length(&call)).await.url);
    assert_says(&folder.learner(&format!("--out out {ONE_STEP}")).exits_with(2).await, "reply form: ");
}

#[tokio::test]
async fn malformed_replies_are_scored_and_counted() {
    let folder = Folder::new("[env]\nname = 'compiler-opt'\n");
    for (constrained, ratio) in [(true, 1.0), (false, 0.0)] {
        folder.train(&format!("--out {constrained} {ONE_STEP} --set sampling.max_turns=2 --set sampling.max_new_tokens=30 --set sampling.constrained={constrained}")).await;
        assert_eq!(folder.column(&format!("{constrained}/metrics.jsonl"), "parse_ok_ratio"), [ratio]);
    }
    assert!(folder.column("false/metrics.jsonl", "reward_mean")[0] < 0.0);
}

#[tokio::test]
async fn a_template_of_the_users_own_gets_its_arguments() {
    let folder = Folder::with_dataset();
    folder.write("own.jinja", "{{ padding * 'x ' }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}");
    let tokens = async |padding: usize| {
        folder.train(&format!("--out {padding} {ONE_STEP} --set model.chat_template=own.jinja --set model.template_args.padding={padding}")).await;
        let line = &folder.lines(&format!("{padding}/metrics.jsonl"))[0];
        number(line, "episode_tokens") / 8.0 - number(line, "completion_tokens_mean")
    };
    assert_eq!(tokens(50).await - tokens(0).await, 100.0);
    assert_says(
        &folder.learner("--set model.chat_template=absent.jinja").exits_with(2).await,
        "model.chat_template: cannot read",
    );
}
