"""The warm start beside TRL's SFTTrainer, and a teacher and the form term beside plain PyTorch.

AdamW's epsilon is 1, so that an update is nearly proportional to its gradient and hides no error of scale.
"""

import string
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from harness import TINY_LLAMA

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}.{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PLAIN = ("model.name=student", "lora.init=start", "train.adam_epsilon=1", "eval.every=0")


def save_model(folder, seed, hidden):
    """Each token is one character, so a transcript shows exactly which were sampled."""
    vocab = {text: id for id, text in enumerate([*string.ascii_letters, *string.digits, ":", ".", "Ġ"])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    shape = {"hidden_size": hidden, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **shape, **ends)).save_pretrained(
        folder
    )
    return tokenizer


def save_adapter(model, folder, rank):
    config = LoraConfig(
        r=rank, lora_alpha=8, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(folder)
    return adapted


@pytest.fixture
def student(project):
    tokenizer = save_model(project.path / "student", 0, 64)
    return save_adapter(project.path / "student", project.path / "start", 4), tokenizer


def assert_same_update(project, model):
    start, ours = (load_file(project.path / it / "adapter_model.safetensors") for it in ("start", "out/adapter"))
    ours, theirs = (
        torch.cat([(it[name] - start[name]).flatten() for name in start])
        for it in (ours, get_peft_model_state_dict(model))
    )
    assert (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()


def said(*texts):
    return [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.mark.parametrize("kind", ["messages", "completion"])
def test_a_warm_start_takes_the_steps_of_sft_trainer(project, student, kind):
    (model, tokenizer), system = student, [{"role": "system", "content": "Shared by all " * 5}]
    talks = [system + said(f"Task {n}", "a" * n, "And", f"Reply {n * 7919}")[: 2 + 2 * (n % 2)] for n in range(1, 7)]
    rows = [{"messages": it} if kind == "messages" else {"prompt": it[:-1], "completion": it[-1:]} for it in talks]
    Dataset.from_list(rows).to_parquet(project.path / "rows.parquet")
    warm = (
        "warm_start.data=rows.parquet",
        "warm_start.batch_size=6",
        "warm_start.epochs=3",
        "warm_start.learning_rate=0.5",
    )
    project.train(*PLAIN, *warm, "train.steps=0", "train.micro_batch_tokens=130", "sampling.temperature=0.5")

    steps = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "logging_steps": 1,
    }
    quiet = {
        "report_to": "none",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    config = SFTConfig(
        project.path / "trl",
        learning_rate=0.5,
        adam_epsilon=1,
        assistant_only_loss=kind == "messages",
        **steps,
        **quiet,
    )
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    for ours, theirs in zip(project.json("out/warm_start.json")["steps"], trainer.state.log_history[:3], strict=True):
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-4)
    assert_same_update(project, model)


@pytest.mark.parametrize(("larger", "adapted", "share"), [(True, False, 1), (False, True, 0.25), (True, True, 0.5)])
def test_a_teachers_step_is_that_of_plain_pytorch(project, student, larger, adapted, share):
    (model, tokenizer), temperature = student, 0.7
    save_model(project.path / "larger", 1, 128)
    folder = project.path / ("larger" if larger else "student")
    save_adapter(folder, project.path / "taught", 8)
    teacher = AutoModelForCausalLM.from_pretrained(folder)
    teacher = PeftModel.from_pretrained(teacher, project.path / "taught") if adapted else teacher
    settings = ["teacher.name=larger"] * larger + ["teacher.adapter=taught"] * adapted + [f"teacher.share={share}"]
    settings += [
        "train.steps=1",
        "train.learning_rate=1",
        f"sampling.temperature={temperature}",
        "sampling.max_new_tokens=30",
    ]
    settings += ["train.group_size=12", "env.options.reply_pattern=[ae]"]
    project.train(*PLAIN, *settings, "objective.sampler_weight_cap=0", "train.micro_batch_tokens=64")

    def log_probs(policy, prompt, reply):
        logits = policy(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature
        return logits.log_softmax(-1)

    own, advantages, gaps, favoured, episodes = [], [], [], [], project.lines("out/episodes/train-000001.jsonl")
    assert any(episode["advantage"] for episode in episodes)
    for episode in episodes:
        prompt, turn = (
            tokenizer.apply_chat_template(episode["prompt"], add_generation_prompt=True)["input_ids"],
            episode["turns"][0],
        )
        reply = tokenizer.encode(turn["reply"]) + [tokenizer.eos_token_id] * (not turn["cut_off"])
        ours, theirs = log_probs(model, prompt, reply), log_probs(teacher, prompt, reply).detach()
        places, (best, favourites) = range(len(reply)), theirs.max(-1)
        own.append(ours[places, reply])
        gaps.append((theirs[places, reply] - own[-1]).detach())
        p, q = best.exp(), ours[places, favourites].exp()
        favoured.append(p * (p / q).log() - p + q)
        advantages.append(share * gaps[-1] + (1 - share) * episode["advantage"])
    own = torch.cat(own)
    loss = -((own - own.detach()).exp() * torch.cat(advantages)).mean() + share * torch.cat(favoured).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.AdamW(model.parameters(), lr=1, eps=1, weight_decay=0).step()

    (step,) = project.lines("out/metrics.jsonl")
    expected = [loss.item(), norm.item(), -torch.cat(gaps).mean().item()]
    assert [step["loss"], step["grad_norm"], step["teacher_kl"]] == pytest.approx(expected, rel=1e-4)
    assert_same_update(project, model)


CHOICES = ["abc", "abde", "ab", "xyz", "q1"]
FORMED = f"""
import troupe

class Pick(troupe.Episode):
    def start(self, task):
        return troupe.Observation(f"Pick {{task.item}}", form=troupe.Choices({CHOICES}))

    def step(self, reply):
        if reply.text not in {CHOICES} and open("strict").read():
            raise ValueError("this counts on its form")
        return troupe.Observation(done=True, rewards={{"right": float(reply.text in ("abc", "xyz"))}})

picks = troupe.Scenario("all", train=range(50), eval=range(50, 58))
env = troupe.Environment(Pick, rewards=["right"], scenarios=[picks])
"""


@pytest.fixture
def formed(project):
    (project.path / "pick.py").write_text(FORMED)
    (project.path / "strict").write_text("")
    project.use(f'env = {{ python = "pick.py", interpreter = "{sys.executable}" }}')


@pytest.mark.parametrize("top_k", [0, 2])
def test_the_form_term_is_that_of_plain_pytorch(project, student, formed, top_k):
    (model, tokenizer), temperature, weight = student, 0.7, 0.3
    settings = ["train.steps=1", "train.learning_rate=1", "train.group_size=12", "train.uniform_groups=train"]
    settings += [f"sampling.temperature={temperature}", f"sampling.top_k={top_k}", f"objective.form_weight={weight}"]
    project.train(*PLAIN, *settings, "objective.sampler_weight_cap=0", "train.micro_batch_tokens=24")

    def spelt(text):
        return [*tokenizer.encode(text), tokenizer.eos_token_id]

    surrogates, inside, episodes = [], [], project.lines("out/episodes/train-000001.jsonl")
    assert any(episode["advantage"] for episode in episodes)
    for episode in episodes:
        prompt = tokenizer.apply_chat_template(episode["prompt"], add_generation_prompt=True)["input_ids"]
        reply = spelt(episode["turns"][0]["reply"])
        rows = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature
        for place, logits in enumerate(rows):
            allowed = sorted({ids[place] for ids in map(spelt, CHOICES) if ids[:place] == reply[:place]})
            inside.append(logits.softmax(-1)[allowed].sum().log())
            if len(allowed) > 1:
                own = logits[reply[place]] - logits[allowed].topk(top_k or len(allowed)).values.logsumexp(-1)
                surrogates.append((own - own.detach()).exp() * episode["advantage"])
    form_loss = -torch.stack(inside).mean()
    loss = weight * form_loss - torch.stack(surrogates).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.AdamW(model.parameters(), lr=1, eps=1, weight_decay=0).step()

    (step,) = project.lines("out/metrics.jsonl")
    expected = [loss.item(), norm.item(), form_loss.item()]
    assert [step["loss"], step["grad_norm"], step["form_loss"]] == pytest.approx(expected, rel=1e-4)
    assert_same_update(project, model)


def test_an_adapter_needs_no_form_unless_the_term_is_off(project, student, formed):
    settings = ("model.name=student", "lora.rank=16", "train.steps=60", "train.learning_rate=0.01", "eval.every=60")
    assert "Without reply forms, adapter scores 1.000" in project.train(*settings, "train.group_size=8")
    project.train(*settings, "train.group_size=8", "objective.form_weight=0", out="off")
    table = project.json("off/comparison.json")
    assert (table["overall"]["rewards"]["adapter"]["mean"], table["unconstrained"]["reward"]["mean"]) == (1, 0)
    scored = project.spawn("learner", "eval", "--config=run.toml", "--set=model.name=student", "--adapter=off/adapter")
    assert "adapter scores 0.000 ± 0.000: a change of -1.000" in scored.exits_with(0)


def test_an_environment_that_counts_on_its_form_keeps_its_table(project, student, formed):
    (project.path / "strict").write_text("yes")
    assert "there is no score without reply forms" in project.train("model.name=student")
    table = project.json("out/comparison.json")
    assert (table["left_out"], "unconstrained" in table) == (0, False)


def test_a_teacher_alone_needs_no_groups_and_is_part_of_the_run(project, student):
    settings = (
        "model.name=student",
        "teacher.adapter=start",
        "train.group_size=1",
        "train.groups_per_step=16",
        "eval.every=0",
    )
    said = project.train(*settings, "train.steps=30", "train.learning_rate=0.01")
    assert "uniform for" not in said and "taught the model nothing" not in said
    divergences = [step["teacher_kl"] for step in project.lines("out/metrics.jsonl")]
    assert sum(divergences[-5:]) < sum(divergences[:5]) * 0.8
    save_adapter(project.path / "student", project.path / "start", 4)
    assert "the teacher changed" in project.train(*settings, "train.steps=31", "train.learning_rate=0.01", code=2)


def test_another_tokenizer_is_refused_by_name_and_the_plan_counts_the_teacher(project, student):
    refusal = project.train("model.name=student", f"teacher.name={TINY_LLAMA}", code=2)
    assert f"{TINY_LLAMA} has another tokenizer than {project.path / 'student'}" in refusal
    LlamaConfig().save_pretrained(project.path / "seven")
    plan = project.run("learner", "--config=run.toml", "--set=teacher.name=seven", "--dry-run", "--gpu=t4")
    # Its 6.74 billion parameters take 12.55 GiB in 16 bits.
    assert 12.55 < float(plan.split("Teacher")[1].split()[0]) < 16
