"""A one-layer model whose next token depends only on its last, so that the tests know what it says.

Its template ends each prompt with a cue, by the words of the last message.
"""

import json
import struct
from array import array
from itertools import pairwise

from harness import TINY_LLAMA

END = "<|im_end|>"
WIDTH, ROWS = 64, 352
CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"days": 2.0, "city": "{}"}}}}\n</tool_call>'
SAYINGS = {
    "weather": ["I will look.\n", CALL.format("Oslo"), "\n\n", CALL.format("Lima"), END],
    "ponder": ["<think>", "Hm, ", "well.", "</think>", "Yes, ", "indeed.", END],
    "ramble": ["on and ", "on and "],
    "": ["It is ", "café ", "weather. ST", "OP here.", END],
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    f"{{% set cues = {list(SAYINGS)} | select('in', messages[-1].content) %}}@{{{{ cues | first }}}}@"
    "{% endif %}"
)


def dictate(folder):
    tokenizer = json.loads((TINY_LLAMA / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]

    def number(text):
        if not any(token["content"] == text for token in added):
            added.append(added[0] | {"id": 297 + len(added), "content": text, "special": False})
        return next(token["id"] for token in added if token["content"] == text)

    embedding, head = array("f", [1] + [0] * (WIDTH - 1)) * ROWS, array("f", [0]) * (ROWS * WIDTH)
    steps = [step for cue, saying in SAYINGS.items() for step in pairwise([f"@{cue}@", *saying])]
    head[number(END) * WIDTH] = 4
    for state, (token, following) in enumerate(steps, 1):
        embedding[number(token) * WIDTH], embedding[number(token) * WIDTH + state] = 0, 1
        head[number(following) * WIDTH + state] = 4
    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}"] = array("f", [1]) * WIDTH
    for matrix in [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{matrix}_proj"] = array("f", [0]) * WIDTH**2
    header, body = {}, b""
    for name, values in tensors.items():
        shape = [len(values) // WIDTH, WIDTH] if len(values) > WIDTH else [WIDTH]
        offsets = [len(body), len(body := body + values.tobytes())]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    config = {"model_type": "llama", "vocab_size": ROWS, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 2048}

    folder.mkdir()
    written = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(written)) + written + body)
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False, "eos_token_id": 2}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_bytes((TINY_LLAMA / "tokenizer_config.json").read_bytes())
    (folder / "chat_template.jinja").write_text(TEMPLATE)
