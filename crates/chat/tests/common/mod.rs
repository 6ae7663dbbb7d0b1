//! Small tokenizers, and a template for them.

use serde_json::{Value, json};
use tokenizers::{Tokenizer, pre_tokenizers::byte_level::ByteLevel};

/// Every tokenizer here starts with these, in this order.
pub const SPECIAL: [&str; 5] = ["<unk>", "<bos>", "<eos>", "<turn>", "<end>"];
pub const EOS: u32 = 2;
pub const END: u32 = 4;

pub const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}\
                            {% if add_generation_prompt %}<turn>assistant\n{% endif %}";

/// Byte-level BPE, as in GPT-2, Llama 3 and Qwen.
pub fn byte_level() -> Value {
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().collect();
    alphabet.sort_unstable();
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let mut tokenizer = bpe(alphabet, &[("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo"), ("Ċ", "Ċ"), ("<", "e")]);
    tokenizer["pre_tokenizer"] = stage.clone();
    tokenizer["decoder"] = stage;
    tokenizer
}

pub fn bpe(alphabet: impl IntoIterator<Item = char>, merges: &[(&str, &str)]) -> Value {
    let words = SPECIAL.map(String::from).into_iter().chain(alphabet.into_iter().map(String::from));
    let words = words.chain(merges.iter().map(|(left, right)| format!("{left}{right}")));
    let vocab: serde_json::Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    let added: Vec<_> = SPECIAL
        .into_iter()
        .zip(0..)
        .map(|(content, id)| {
            json!({"id": id, "content": content, "special": true, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        })
        .collect();
    json!({"added_tokens": added, "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocab, "merges": merges}})
}

/// What the tokenizer itself makes of `text`, which is what Transformers does with a rendered template.
pub fn encode(tokenizer: &Value, text: &str) -> Vec<u32> {
    Tokenizer::from_bytes(tokenizer.to_string()).unwrap().encode(text, false).unwrap().get_ids().to_vec()
}
