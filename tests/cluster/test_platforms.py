"""The presets for GKE and EKS, under a model of Autopilot's rules and among nodes with each provider's labels."""

import json

import pytest
import yaml
from cluster import CHART, HERE, LOCAL, Namespace, name, until

from harness import attempt, output

pytestmark = pytest.mark.skipif(not LOCAL, reason="it would add nodes and an admission policy to the cluster")

ACCELERATOR, DRIVER = "cloud.google.com/gke-accelerator", "cloud.google.com/gke-gpu-driver-version"
INSTANCE = "node.kubernetes.io/instance-type"
TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists"}


def pods(presets, values=None, release="run"):
    """Each pod of a release, by its component."""
    flags = [f"--values={CHART / 'presets' / preset}.yaml" for preset in presets.split()]
    flags += [f"--set-file=config={HERE / 'run.toml'}", "--set=storage.className=gp3", "--values=-"]
    found = []
    for it in yaml.safe_load_all(output("helm", "template", release, CHART, *flags, stdin=json.dumps(values or {}))):
        if it["kind"] in ("Job", "Deployment"):
            found.append({"apiVersion": "v1", "kind": "Pod", **it["spec"]["template"]})
            found[-1]["metadata"]["generateName"] = f"{release}-"
            found[-1]["spec"].pop("serviceAccountName", None)
        elif name(it).endswith("-reader"):
            found.append(yaml.safe_load(it["data"]["pod"]))
    return {it["metadata"]["labels"]["app.kubernetes.io/component"]: it for it in found}


def refusal(namespace, *manifests):
    stdin = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
    flags = ("--dry-run=server", "--warnings-as-errors", "--filename=-")
    done = attempt("kubectl", "--namespace", namespace.name, "create", *flags, stdin=stdin)
    assert done.stderr or done.stdout.count("created") == len(manifests)
    return done.stderr


@pytest.fixture(scope="module")
def autopilot(namespace):
    labels = namespace.get("namespace", namespace.name)["metadata"]["labels"] | {"autopilot": ""}
    strict = Namespace(f"{namespace.name}-autopilot")
    strict.create("v1", "Namespace", {"name": strict.name, "labels": labels})
    strict.kubectl("apply", f"--filename={HERE / 'autopilot.yaml'}")
    learner = pods("t4")["learner"]
    until("the policy was in force", lambda: "ValidatingAdmissionPolicy" in refusal(strict, learner))
    return strict


@pytest.mark.parametrize(
    ("presets", "values"),
    [
        ("cpu", {}),
        ("t4", {}),
        ("a100", {}),
        ("a100x8", {}),
        ("a100 gpu-actors", {"learner": {"gpuType": "a100-80gb"}}),
        ("cpu gpu-actors", {"actor": {"gpuType": "l4"}}),
        ("", {"learner": {"nodeSelector": {"cloud.google.com/compute-class": "mine"}}}),
        ("cpu", {"python": {"target": "a.py"}, "wandb": {"enabled": True}}),
        ("t4", {"openenv": {"image": "mine"}, "learner": {"tolerations": [TOLERATION]}}),
    ],
    ids=str,
)
def test_autopilot_admits_every_pod_of_its_preset(autopilot, presets, values):
    found = pods(f"{presets} gke-autopilot", values)
    assert found.keys() == {"learner", "actor", "env-server", "dismisser", "reader"}
    assert refusal(autopilot, *found.values()) == ""


def requests(**amounts):
    return {"resources": {"requests": amounts}}


@pytest.mark.parametrize(
    ("presets", "component", "values", "words"),
    [
        ("t4", "learner", {}, "a GPU needs an accelerator"),
        ("t4", "learner", {"nodeSelector": {ACCELERATOR: "nvidia-l4"}}, "unlisted key in the node affinity"),
        ("t4", "reader", {}, "a GPU's toleration needs a GPU"),
        ("cpu", "learner", {}, "unlisted topology key"),
        ("cpu", "reader", {}, "unlisted topology key"),
        ("a100", "actor", {}, "too much ephemeral storage"),
        ("t4 gke-autopilot", "learner", {"nodeSelector": {ACCELERATOR: "t4"}}, "unknown accelerator"),
        ("cpu gke-autopilot", "actor", {"nodeSelector": {"pool": "mine"}}, "unlisted key in the node selector"),
        ("a100 gke-autopilot", "learner", requests(cpu=12), "too much CPU"),
        ("a100 gke-autopilot", "learner", requests(memory="75Gi"), "too much memory"),
        ("a100x8 gke-autopilot", "learner", requests(cpu=96), "too much CPU"),
        ("cpu gke-autopilot", "learner", requests(cpu="499m"), "too small for anti-affinity"),
    ],
    ids=str,
)
def test_each_of_autopilots_rules_refuses_a_pod(autopilot, namespace, presets, component, values, words):
    pod = pods(presets, {component: values} if values else {})[component]
    assert words in refusal(autopilot, pod)
    assert refusal(namespace, pod) == ""


# Nodes with one GPU each: first those that no pod should take, and then a T4, another, and an A100.
NODES = {
    "gke": (
        [{ACCELERATOR: "nvidia-tesla-t4", DRIVER: "default"}, {ACCELERATOR: "nvidia-l4", DRIVER: "latest"}],
        [{ACCELERATOR: f"nvidia-tesla-{card}", DRIVER: "latest"} for card in ("t4", "t4", "a100")],
    ),
    "eks": (
        [{INSTANCE: "g5.xlarge"}, {INSTANCE: "g5g.xlarge", "kubernetes.io/arch": "arm64"}],
        [{INSTANCE: instance} for instance in ("g4dn.xlarge", "g4dn.2xlarge", "p4d.24xlarge")],
    ),
}


@pytest.mark.parametrize("platform", ["gke-autopilot", "gke-standard", "eks"])
def test_a_learner_waits_for_its_gpu_and_driver_and_for_the_learner_before_it(namespace, platform):
    wrong, right = NODES[platform[:3]]
    nodes, submitted = [], []

    def add(labels):
        nodes.append(f"{platform}-{len(nodes)}")
        namespace.add_gpu_node(
            nodes[-1], {"kubernetes.io/arch": "amd64", "topology.kubernetes.io/region": "a"} | labels
        )

    def submit(card):
        pod = pods(f"{card} {platform}", release=f"{platform}-{card}")["learner"]
        pod["spec"]["volumes"] = [{"name": it["name"], "emptyDir": {}} for it in pod["spec"]["volumes"]]
        submitted.append(namespace.kubectl("create", "--filename=-", "--output=name", stdin=json.dumps(pod)).strip())
        return submitted[-1]

    def placed(pod):
        return until("it was placed", lambda: namespace.get(pod)["spec"].get("nodeName"))

    def waits(pod, reason):
        until(reason, lambda: reason in json.dumps(namespace.get(pod)["status"]))

    try:
        for labels in wrong:
            add(labels)
        t4, a100 = submit("t4"), submit("a100")
        for pod in (t4, a100):
            waits(pod, "3 node(s) didn't match Pod's node affinity/selector")
        for labels in right:
            add(labels)
        assert placed(t4) in nodes[2:4] and placed(a100) == nodes[4]

        successor = submit("t4")
        waits(successor, "1 node(s) didn't match pod anti-affinity rules")
        namespace.kubectl("delete", t4, "--force")
        assert placed(successor) in nodes[2:4]
    finally:
        namespace.kubectl("delete", "--force", "--ignore-not-found", *submitted, *(f"node/{it}" for it in nodes))
