"""The Kubernetes section of docs/tutorial.md, as it is written."""

from cluster import HERE, IMAGE, Release

from harness import lines
from tutorial.page import clone, follow, only, read

# The images are on the node already. There is no route to the Hub, and no room for the preset's requests.
PRELUDE = """
kubectl() { command kubectl --namespace "$HELM_NAMESPACE" "$@"; }
export -f kubectl
helm() {
    [ "$1" != install ] || set -- "$@" --values "$SMALL" --set "$IMAGE,model.claim=inputs,model.path=tiny"
    command helm "$@"
}
mkdir tutorial && cd tutorial
"""


def test_the_tutorials_release_trains_and_is_fetched_and_removed(namespace, inputs, tmp_path):
    steps, checkout = read(), clone(tmp_path / "troupe")
    submit = only(steps, "helm install")
    follow(
        [step for step in steps if step.name] + steps[steps.index(submit) :],
        checkout,
        PRELUDE,
        HELM_NAMESPACE=namespace.name,
        REGISTRY=IMAGE["registry"],
        IMAGE=f"image.tag={IMAGE['tag']},image.pullPolicy={IMAGE['pullPolicy']}",
        SMALL=str(HERE / "small.yaml"),
    )
    run = checkout / "tutorial/runs/cluster"
    assert (run / "adapter/adapter_model.safetensors").exists() and (run / "report.html").exists()
    assert {name for step in lines(run / "metrics.jsonl") for name in step["rewards"]} == {"progress"}
    assert "Lift of adapter over base" in only(steps, "kubectl logs").output
    assert Release(namespace, "cave").all("deployments,pvc,configmaps") == []
