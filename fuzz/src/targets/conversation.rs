//! A row of a warm start's conversations.

use troupe_warm::Conversation;

pub fn seeds() -> Vec<Vec<u8>> {
    [
        r#"{"prompt": "Two and two?", "completion": 4, "system": "Be brief."}"#,
        r#"{"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi", "weight": 0}]}"#,
        r#"{"tools": [{"name": "f"}], "messages": [{"role": "user", "content": [{"type": "text", "text": "Go"}]},
            {"role": "assistant", "thinking": "Hm", "tool_calls": [{"name": "f", "arguments": "{\"x\": 1}"}]},
            {"role": "tool", "name": "f", "content": "1"}, {"role": "assistant", "content": "One"}]}"#,
    ]
    .map(Into::into)
    .into()
}

/// What is read is stored without loss, or a resumed warm start would learn something else.
pub fn row(input: &[u8]) -> anyhow::Result<()> {
    let conversation = Conversation::read(str::from_utf8(input)?).map_err(anyhow::Error::msg)?;
    let stored = conversation.to_row();
    assert_eq!(Conversation::read(&stored.to_string()).map(|it| it.to_row()), Ok(stored));
    Ok(())
}
