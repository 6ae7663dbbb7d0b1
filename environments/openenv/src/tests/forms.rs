//! What the model is shown, and how its replies become actions.

use serde_json::Value;
use troupe_env_testing::script;
use troupe_environment::Rng;
use troupe_proto::{Baseline, Message, ReplyForm};

use super::*;

fn with_fields(fields: Value) -> Arc<Mock> {
    let mock = Mock::start(1);
    let required: Vec<_> = fields.as_object().unwrap().keys().collect();
    mock.state().schema = Some(json!({ "properties": fields, "required": required }));
    mock
}

fn with_tools() -> Arc<Mock> {
    let mock = with_fields(json!({ "tool_name": { "type": "string" }, "arguments": { "type": "object" } }));
    let parameters = json!({ "properties": { "n": { "type": "integer" } }, "required": ["n"] });
    mock.state().tools = Some(json!([{ "name": "add", "description": "Adds.", "input_schema": parameters }]));
    mock
}

#[tokio::test]
async fn one_string_field_takes_the_reply_whole() {
    let mock = Mock::start(1);
    let played = say(&*bridge(&mock, ""), &task(3), [" {two}\nlines "]).await;
    assert_eq!((played.opening.messages, played.opening.form), (vec![Message::new("user", "Task 3.\nlevel: 2")], None));
    assert_eq!(mock.state().actions, [json!({ "say": " {two}\nlines " })]);

    let mock = with_fields(json!({ "say": { "type": "string", "enum": ["up", "down"] } }));
    let played = say(&*bridge(&mock, ""), &task(3), ["up\n"]).await;
    assert_eq!(played.latest().form, Some(ReplyForm::choices(["up", "down"])));
    assert_eq!(mock.state().actions, [json!({ "say": "up" })]);

    for (pattern, form) in [("^[^a]+$", Some(ReplyForm::regex("[^a]+"))), ("^a$|^b$", None), ("a", None)] {
        let mock = with_fields(json!({ "say": { "type": "string", "pattern": pattern } }));
        assert_eq!(bridge(&mock, "").start(&task(0)).await.unwrap().1.form, form);
    }
}

#[tokio::test]
async fn several_fields_are_asked_for_as_json_and_every_form_can_be_chosen() {
    let mock = with_fields(json!({ "say": { "type": "string" }, "n": { "type": "integer" } }));
    let (opening, action) = (say(&*bridge(&mock, ""), &task(0), ["end"]).await.opening, json!({ "say": "a", "n": 1 }));
    let (_, schema) = opening.messages[0].content.split_once("schema: ").unwrap();
    assert!(schema.contains("\"n\":{\"type\":\"integer\"}") && opening.form == Some(ReplyForm::json_schema(schema)));

    let tag = "reply = 'tag'\ntag = 'do'";
    for (options, reply, sent) in [
        ("".into(), Reply::text(format!("Here:\n```json\n{action}\n```")), &action),
        (tag.into(), Reply::text(format!("<do>x</do> no, <do>{action}</do>")), &action),
        (format!("{tag}\naction_field = 'say'"), Reply::text("so <do> a </do>"), &json!({ "say": "a" })),
        ("reply = 'text'\naction_field = 'say'".into(), Reply::text("a"), &json!({ "say": "a" })),
        ("reply = 'tools'".into(), Reply::call("act", &action), &action),
    ] {
        let env = bridge(&mock, &options);
        mock.state().actions.clear();
        script(&*env, &task(0), [reply]).await;
        assert_eq!(mock.state().actions, std::slice::from_ref(sent), "{options}");

        let (mut rng, task) = (Rng::new(1), task(0));
        let random =
            play(&*env, &task, |so_far, it| it.baseline(Baseline::Random, &mut rng).filter(|_| so_far.turns.len() < 5));
        assert!(random.await.unwrap().turns.iter().all(|(_, answer)| !answer.malformed), "{options}");
    }
    assert!(failure(&*bridge(&mock, "reply = 'text'"), &[]).await.contains("set env.options.action_field"));
    assert!(failure(&*bridge(&mock, "action_field = 'sey'"), &[]).await.contains("no field `sey`"));
}

#[tokio::test]
async fn mcp_tools_are_offered_and_listing_them_costs_no_step() {
    let mock = with_tools();
    let mut two_calls = Reply::call("add", json!({ "n": 1 }));
    two_calls.tool_calls.push(two_calls.tool_calls[0].clone());
    let played = script(&*bridge(&mock, ""), &task(0), [two_calls]).await;
    assert_eq!((&*played.opening.tools[0].name, &played.opening.form), ("add", &Some(ReplyForm::tool_call())));
    assert_eq!(played.latest().messages, [Message::new("tool", "step 1"), Message::new("tool", "step 2")]);
    assert_eq!(mock.state().actions[1], json!({ "type": "call_tool", "tool_name": "add", "arguments": { "n": 1 } }));
}

#[tokio::test]
async fn a_tool_error_is_malformed_only_if_the_call_was() {
    let env = bridge(&with_tools(), "");
    let failing = |kind, text| Reply::call("add", json!({ "error": { "error_type": kind, "message": text } }));
    for (reply, malformed, said) in [
        (failing("execution_error", "no"), false, "Error: no"),
        (failing("invalid_args", "Error calling tool 'add': invalid sum"), false, "invalid sum"),
        (failing("execution_error", "1 validation error for call[add]\ntimeout\n  not an integer"), true, "integer"),
        (failing("invalid_args", "no"), true, "Error: no"),
        (Reply::call("sub", "{}"), true, "The tools are add."),
        (Reply::text("hello"), true, "at least 1 tool call"),
    ] {
        let played = script(&*env, &task(0), [reply]).await;
        assert!(played.latest().malformed == malformed && last_text(&played).contains(said), "{played:?}");
        assert_eq!(played.metrics["errors"], f64::from(!malformed));
    }
    for (kind, text) in
        [("execution_error", "connection refused"), ("invalid_args", "invalid API key"), ("timeout", "x")]
    {
        let (mut episode, _) = env.start(&task(0)).await.unwrap();
        assert!(episode.step(failing(kind, text)).await.unwrap_err().to_string().contains(text));
    }
    // Once the tool has worked for other arguments, a time-out that repeats is the model's.
    let played = script(&*env, &task(0), [Reply::call("add", "{}"), failing("timeout", "x")]).await;
    assert_eq!((last_text(&played), played.metrics["errors"]), ("Error: x", 1.0));
}

#[tokio::test]
async fn a_plain_answer_can_end_an_episode_once_a_tool_has_been_called() {
    let env = bridge(&with_tools(), "end_on_answer = true");
    let played = script(&*env, &task(0), [Reply::call("add", "{}"), Reply::text("It is 2.")]).await;
    assert_eq!((&played.opening.form, &played.turns[0].1.form), (&Some(ReplyForm::tool_call()), &None));
    assert!(played.latest().done && !played.latest().malformed && played.rewards.is_empty());
    assert_eq!(say(&*env, &task(0), ["It is 2."]).await.total(), -3.0);
}

#[tokio::test]
async fn legal_actions_constrain_the_model_and_the_random_policy_where_they_fit() {
    let mock = with_fields(json!({ "action_id": { "type": "integer" } }));
    mock.state().legal = Some(json!([41]));
    for (options, is_held) in [("", true), ("legal_actions = ''", false)] {
        let (mut episode, opening) = bridge(&mock, options).start(&task(0)).await.unwrap();
        let random = episode.baseline(Baseline::Random, &mut Rng::new(0)).unwrap();
        assert_eq!((format!("{:?}", opening.form).contains("[41]"), random.text.contains("41")), (is_held, is_held));
        // The next observation lists none.
        assert!(!format!("{:?}", episode.step(random).await.unwrap().form).contains("[41]"));
    }
    assert!(failure(&*bridge(&mock, "legal_actions = 'level'"), &[]).await.contains("no list `level`"));

    let mock = Mock::start(1);
    mock.state().legal = Some(json!(["up"]));
    for (options, form) in [("", None), ("legal_actions = 'legal_actions'", Some(ReplyForm::choices(["up"])))] {
        assert_eq!(bridge(&mock, options).start(&task(0)).await.unwrap().1.form, form);
    }
}

#[tokio::test]
async fn a_template_replaces_the_default_text_and_a_misspelt_field_is_named() {
    let mock = Mock::start(1);
    let template = "template = '{% if turn %}{{ text.upper() }} for {{ reward }}{% else %}<{{ prompt }}>{% endif %}'";
    let played = say(&*bridge(&mock, template), &task(4), ["0.5"]).await;
    assert_eq!((&*played.opening.messages[0].content, last_text(&played)), ("<Task 4.>", "STEP 1 for 0.5"));
    let error = failure(&*bridge(&mock, "template = '{{ promt }}'"), &[]).await;
    assert!(error.contains("env.options.template") && error.contains("level, prompt"), "{error}");
}
