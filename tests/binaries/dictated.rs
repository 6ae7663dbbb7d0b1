//! A one-layer model whose next token depends only on its last one, so that a test can dictate its replies.

use std::fs;

use serde_json::{Map, Value, json};

use crate::support::Folder;

pub const END: &str = "<|im_end|>";
const WIDTH: usize = 64;
const ROWS: usize = 320;

/// Replaces the folder's model. `follows` gives each token's equally likely successors, and the first entry is for
/// every token that has no other. The tokens named there are added to the tokenizer. `cue` ends each prompt.
pub fn dictate(folder: &Folder, follows: &[(&str, &[&str])], cue: &str) {
    let mut tokenizer = folder.json("model/tokenizer.json");
    let mut id = |text: &str| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        let known = added.iter().find(|token| token["content"] == text).map(|token| token["id"].as_u64().unwrap());
        known.map_or_else(
            || {
                let mut token = added[0].clone();
                (token["id"], token["content"], token["special"]) =
                    (json!(297 + added.len()), json!(text), json!(false));
                added.push(token);
                296 + added.len()
            },
            |id| id as usize,
        )
    };
    let (mut states, mut head) = ([0; ROWS], vec![0.0; ROWS * WIDTH]);
    for (state, (token, successors)) in follows.iter().enumerate() {
        (state > 0).then(|| states[id(token)] = state);
        successors.iter().for_each(|next| head[id(next) * WIDTH + state] = 4.0);
    }
    let embedding = states.iter().flat_map(|&state| (0..WIDTH).map(move |column| f32::from(column == state))).collect();
    let mut tensors = vec![
        ("model.embed_tokens".to_owned(), vec![ROWS, WIDTH], embedding),
        ("lm_head".to_owned(), vec![ROWS, WIDTH], head),
    ];
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        tensors.push((format!("model.{norm}"), vec![WIDTH], vec![1.0; WIDTH]));
    }
    for matrix in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        tensors.push((format!("model.layers.0.{matrix}_proj"), vec![WIDTH; 2], vec![0.0; WIDTH * WIDTH]));
    }
    let (mut header, mut body) = (Map::new(), Vec::new());
    for (name, shape, values) in tensors {
        let start = body.len();
        body.extend(values.into_iter().flat_map(f32::to_le_bytes));
        header.insert(name + ".weight", json!({"dtype": "F32", "shape": shape, "data_offsets": [start, body.len()]}));
    }
    let header = Value::from(header).to_string();
    fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    folder.write("model/model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &body].concat());
    let config = json!({
        "model_type": "llama", "vocab_size": ROWS, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 2048, "tie_word_embeddings": false,
    });
    folder.write("model/config.json", config.to_string());
    folder.write("model/tokenizer.json", tokenizer.to_string());
    folder.write("model/chat_template.jinja", template(cue));
}

pub fn template(cue: &str) -> String {
    let turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";
    format!("{turns}{{% if add_generation_prompt %}}<|im_start|>assistant\n{cue}{{% endif %}}")
}

/// Trains one step into `out`, and gives the first turn of each episode.
pub async fn first_turns(folder: &Folder, out: &str, args: &str) -> Vec<Value> {
    let step = "--set train.steps=1 --set eval.every=0 --set train.uniform_groups=train";
    folder.train(&format!("--out {out} {step} {args}")).await;
    let turn = |episode: &Value| episode["turns"][0].clone();
    folder.lines(&format!("{out}/episodes/train-000001.jsonl")).iter().map(turn).collect()
}
