#!/usr/bin/env bash
# Runs the reference tests against values that Python computes now: test-live.sh PYTHON LEARNER MODEL
. "$(dirname "$0")/testing.sh"

python=$1 learner=$2 model=$3
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

compare() {
    "$python" tests/reference/make_reference.py --out "$scratch/$1" "${@:2}"
    REFERENCE_DIR=$scratch/$1 rust_tests --test maths reference::
}

echo "Every objective and schedule, on the tiny model"
compare tiny --model tests/fixtures/tiny-llama

echo "Every family of models, and bitsandbytes' NF4"
HF_HUB_OFFLINE=1 "$python" tests/reference/make_families.py "$scratch/families"
FAMILIES_DIR=$scratch/families rust_tests --test maths families::

echo "Exported models, loaded by transformers, and pushed to a stand-in for the Hub"
HF_HUB_OFFLINE=1 BIN=$(dirname "$learner") PYTHONPATH=tests/reference "$python" -m pytest --quiet tests/export

echo "The chat templates that ship with TRL"
"$python" tests/reference/make_templates.py "$scratch/templates.json"
TEMPLATES_FILE=$scratch/templates.json rust_tests --test templates

echo "An adapter that Troupe trains on $model, loaded by PEFT"
"$learner" --config examples/helpdesk/run.toml --out "$scratch/run" \
    --set "model.name=$model" --set train.steps=3 --set eval.every=0
compare real --model "$model" --adapter "$scratch/run/adapter" --cases dapo,corrected
