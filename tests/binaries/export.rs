//! A merged model is the one that was trained.

use serde_json::json;

use crate::{
    models::{SHORT, with_family},
    support::{Folder, assert_says},
};

/// What the export said, and the share that it kept in each precision that it tried.
async fn export(folder: &Folder, args: &str) -> (String, Vec<f64>) {
    let said = folder.start("learner", &format!("export {args}")).exits_with(0).await;
    let kept = said.split(" keeps ").skip(1).map(|rest| rest.split_once('%').unwrap().0.parse().unwrap()).collect();
    (said, kept)
}

#[tokio::test]
async fn the_default_precision_is_the_smallest_that_keeps_the_training() {
    let folder = with_family("llama3");
    for (rate, precision, tried) in [("3e-2", "bfloat16", 1), ("1e-6", "float32", 3)] {
        folder.train(&format!("{SHORT} --out {rate} --set train.learning_rate={rate}")).await;
        let (said, kept) = export(&folder, &format!("{rate} --merged {precision}")).await;
        assert!(kept.len() == tried && (95.0..105.0).contains(&kept[tried - 1]), "{said}");
        assert_says(&folder.read(&format!("{precision}/config.json")), &format!("dtype\": \"{precision}\""));
        for text in [said, folder.read(&format!("{precision}/README.md"))] {
            assert_eq!(text.contains("--enable-lora"), precision == "float32", "{text}");
        }
    }
    let (said, kept) = export(&folder, "1e-6 --merged lossy --precision bfloat16").await;
    assert!(kept[0] < 50.0 && said.contains("--chat-template 1e-6/adapter/chat_template.jinja"), "{said}");
}

#[tokio::test]
async fn it_stops_on_every_token_that_training_stopped_on() {
    let folder = Folder::with_dataset();
    folder.write("model/generation_config.json", json!({"eos_token_id": 0, "top_k": 7}).to_string());
    folder.train(&format!("{SHORT} --out run")).await;
    std::fs::remove_dir_all(folder.path("run/episodes")).unwrap();
    export(&folder, "run --merged merged").await;
    for place in ["run/adapter", "merged"] {
        assert_eq!(
            folder.json(&format!("{place}/generation_config.json")),
            json!({"eos_token_id": [0, 2], "top_k": 7})
        );
    }
    assert_says(&folder.read("run/adapter/README.md"), "--chat-template $ADAPTER/chat_template.jinja");
}
