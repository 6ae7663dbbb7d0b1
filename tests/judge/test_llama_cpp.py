"""A real server: llama.cpp's, with SmolLM2. So small a model shows that the two understand each other, and no taste."""

import shutil
from pathlib import Path

import to_gguf
from huggingface_hub import snapshot_download

KEY = "sk-0123456789abcdefghij"


def test_llama_cpp_judges_a_run_that_began_before_it_and_overflows_its_context(folder, judge, train):
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    to_gguf.write(Path(model), folder.path / "judge.gguf")
    # Over 3,000 tokens of reference.
    (folder.path / "rows.csv").write_text("prompt,answer\n" + "".join(f"Say {n}.,{'7 ' * 1600}\n" for n in range(20)))
    judge.close()
    settings = ("train.steps=2", "train.groups_per_step=1", "train.group_size=3", "eval.every=0")
    learner = train(*settings, JUDGE_API_KEY=KEY)
    learner.says("cannot be reached")

    host, _, port = judge.address.partition(":")
    flags = ("--host", host, "--port", port, "--ctx-size", 1536, "--parallel", 1, "--threads", 1, "--api-key", KEY)
    server = folder.spawn(shutil.which("llama-server"), "--model", "judge.gguf", "--offline", *flags)
    learner.exits_with(0)
    assert "exceeds the available context size" in server.output

    for step, line in enumerate(folder.lines("out/metrics.jsonl"), 1):
        taken = line["scoring"]
        assert line["groups_failed"] == 0 and taken["judge_calls"] > 1 and line["metrics"]["judge/shortened"] == 1
        assert taken["judge_prompt_tokens"] > 500 and taken["judge_completion_tokens"] > 30
        for episode in folder.lines(f"out/episodes/train-{step:06}.jsonl"):
            assert 0 <= episode["rewards"]["judge"] <= 1 and episode["reasons"]["judge"]
    assert "Set JUDGE_API_KEY" in train(*settings, out="keyless").exits_with(2)
