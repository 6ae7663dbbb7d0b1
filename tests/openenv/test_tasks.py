"""Only tasks that were never trained on are called held-out."""

import json

EVALUATE = "eval.every=2 eval.tasks=12"


def comparison(folder):
    return json.loads((folder.path / "out/comparison.json").read_text())


def test_a_servers_test_split_is_the_held_out_one(folder, url):
    folder.bridge(url("listed"))
    folder.train(EVALUATE)
    prompts = {
        name: {line["prompt"][-1]["content"].split(".")[0] for line in folder.lines(f"out/episodes/{name}.jsonl")}
        for name in ("train-000001", "eval-000002")
    }
    assert prompts["eval-000002"] == {f"Task {index} of test" for index in range(7)}
    assert prompts["train-000001"] and all(prompt.endswith("of train") for prompt in prompts["train-000001"])
    assert (comparison(folder)["tasks"], comparison(folder)["held_out"]) == (7, True)


def test_four_scenarios_of_one_task_each_are_audited_trained_and_evaluated(folder, url):
    scenarios = ", ".join(f'{{ name = "{name}", reset.name = "{name}" }}' for name in "abcd")
    folder.bridge(url("named"), options=f"scenarios = [{scenarios}]")
    said = folder.start("env-server check").exits_with(0)
    assert said.count("is one task") == 1
    only = "env.options.train_tasks=1 env.options.eval_tasks=0 eval.every=0"
    assert "mean rewards" in folder.start("env-server check", only).exits_with(0)
    assert "Task 97" in folder.start("learner --dry-run", only).exits_with(0)
    folder.train(f"{EVALUATE} train.groups_per_step=8 train.group_size=2")
    table = comparison(folder)
    assert (table["tasks"], table["copies"], table["held_out"]) == (4, 8, False)
