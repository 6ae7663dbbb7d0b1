"""What the chart renders. These need Helm, and no cluster."""

import re
import tomllib

import pytest
import yaml
from cluster import CHART, HERE, name

from harness import ROOT, attempt, output

CONFIG = f"--set-file=config={HERE / 'run.toml'}"
EVERYTHING = f"--values={HERE / 'everything.yaml'}"


def render(*flags, release="run"):
    objects = yaml.safe_load_all(output("helm", "template", release, CHART, "--namespace=team", CONFIG, *flags))
    return {(it["kind"], name(it)): it for it in objects if it}


def pods(objects):
    templates = [it["spec"]["template"] for it in objects.values() if it["kind"] in ("Job", "Deployment")]
    return {it["metadata"]["labels"]["app.kubernetes.io/component"]: it for it in templates}


def containers(objects):
    specs = [pod["spec"] for pod in pods(objects).values()]
    return {it["name"]: it for spec in specs for it in spec["containers"] + spec.get("initContainers", [])}


def job(objects):
    [found] = [it for (kind, title), it in objects.items() if kind == "Job" and "-learner-" in title]
    return found


def test_the_chart_lints_and_has_the_workspaces_version():
    output("helm", "lint", "--strict", CHART, CONFIG, EVERYTHING)
    chart, cargo = yaml.safe_load((CHART / "Chart.yaml").read_text()), tomllib.loads((ROOT / "Cargo.toml").read_text())
    assert chart["version"] == chart["appVersion"] == cargo["workspace"]["package"]["version"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("config=", "--set-file config=run.toml"),
        ("config=mine.toml", "--set-file config=mine.toml"),
        ("actors.replicas=3", "actors"),
        ("actor.replica=3", "replica"),
        ("actor.replicas=-1", "replicas"),
        ("actor.resources.requests.memory=4GB", "4GB"),
        ("learner.gpus=-1", "gpus"),
        ("actor.gpus=2", "gpus"),
        ("learner.gpus=2,learner.samplingGpus=2", "one is left to train"),
        ("learner.gpuType=T4", "gpuType"),
        ("platform=gke", "platform"),
        ("platform=gke-autopilot", "learner.gpuType"),
        ("platform=gke-autopilot,learner.gpus=0,actor.gpus=1", "actor.gpuType"),
        ("platform=eks", "storage.className"),
        ("actor.episodes=0", "episodes"),
        ("image.gpuBuild=cuda11", "gpuBuild"),
        ("runName=../other", "runName"),
        ("tls.mode=secret", "tls.existingSecret"),
        ("tls.existingSecret=mine", "tls.mode=secret"),
        ("tls.mode=cert-manager", "tls.issuerRef"),
        ("python.image=mine", "python.target"),
        ("agent.image=mine", "agent.enabled"),
        ("agent.enabled=true,envServer.enabled=false", "envServer.enabled"),
        ("python.target=a.py,openenv.image=mine", "not both"),
        ("openenv.image=mine,envServer.enabled=false", "envServer.enabled"),
        ("actor.autoscaling.enabled=true,metrics.enabled=false", "metrics.enabled"),
        ("actor.autoscaling.enabled=true,actor.autoscaling.minReplicas=17", "maxReplicas"),
    ],
)
def test_wrong_values_are_refused_by_name(values, words):
    config = [] if values.startswith("config=") else [CONFIG]
    done = attempt("helm", "template", "run", CHART, *config, f"--set={values}")
    assert done.returncode != 0 and words in done.stderr, done.stderr


def test_the_run_file_and_settings_arrive_as_they_were_written(tmp_path):
    text = "  # {{ not a template }} é\r\nseed = 1\n\n"
    (tmp_path / "run.toml").write_bytes(text.encode())
    (tmp_path / "values.yaml").write_text("settings: {a: {b: 1000000, c: [x<y], d: 'costs $$(CORES)'}, e: false}")
    objects = render(f"--set-file=config={tmp_path / 'run.toml'}", f"--values={tmp_path / 'values.yaml'}")
    assert objects["ConfigMap", "run-config"]["data"] == {"run.toml": text}
    flags = ["--set=a.b=1000000", '--set=a.c=["x<y"]', "--set=a.d=costs $$$$(CORES)", "--set=e=false"]
    assert containers(objects)["learner"]["args"][-4:] == containers(objects)["env-server"]["args"][-4:] == flags


def test_an_actor_sizes_itself_unless_it_is_told():
    def sizes(*flags):
        args = containers(render(*flags))["actor"]["args"]
        return [flag for flag in args if flag.startswith(("--episodes", "--kv-cache-mib"))]

    a100, gpu_actors = (f"--values={CHART / 'presets' / preset}.yaml" for preset in ("a100", "gpu-actors"))
    assert sizes() == sizes(a100, gpu_actors) == []
    assert sizes(a100) == ["--kv-cache-mib=4096"]
    assert sizes(gpu_actors, "--set=actor.episodes=7,actor.kvCacheMib=9") == ["--episodes=7", "--kv-cache-mib=9"]


@pytest.mark.parametrize(("flags", "tag"), [([], "1-cuda"), (["--set=image.gpuBuild=cuda12"], "1-cuda12")])
def test_only_pods_with_a_gpu_take_a_cuda_image(flags, tag):
    found = containers(render("--set-string=image.tag=1", "--set=actor.gpus=1", *flags))
    assert [found[title]["image"].split(":")[1] for title in ("learner", "actor", "env-server")] == [tag, tag, "1"]


@pytest.mark.parametrize(
    ("flag", "gpus", "expected"),
    [
        ("--set=learner.gpus=0", None, ["--local-actors=0", "--set=device=cpu"]),
        ("--set=learner.gpus=1", 1, ["--local-actors=0", "--set=device=cuda:0"]),
        (f"--values={CHART / 'presets/a100x8.yaml'}", 8, ["--local-actors=1", "--set=device=cuda:0,1,2,3,4,5,6,7"]),
        (
            "--set=learner.gpus=4,learner.samplingGpus=3",
            4,
            ["--local-actors=1", "--set=device=cuda:0", "--set=actor.device=cuda:1,2,3"],
        ),
    ],
)
def test_the_learner_is_told_of_every_gpu_that_it_asks_for(flag, gpus, expected):
    learner = containers(render(flag))["learner"]
    assert [it for it in learner["args"] if "device=" in it or "local-actors" in it] == expected
    assert learner["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus


def test_only_a_change_to_the_learner_replaces_its_job():
    usual = name(job(render()))
    assert name(job(render("--set=actor.replicas=9,envServer.replicas=3,networkPolicy.enabled=false"))) == usual
    assert name(job(render("--set=files.rows=new"))) != usual != name(job(render("--set=learner.gpus=0")))
    assert name(job(render("--set=openenv.image=a"))) != name(job(render("--set=openenv.image=b")))


def test_a_tool_that_only_renders_never_has_to_change_a_job():
    first, second = (
        {title for kind, title in render(f"--set=settings.seed={seed}") if kind == "Job"} for seed in (1, 2)
    )
    assert len(first) == len(second) == 2 and not first & second


def test_the_users_anti_affinity_joins_the_rule_of_one_learner():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    objects = render(f"--set=learner.affinity.podAntiAffinity.{required}[0].topologyKey=zone")
    terms = pods(objects)["learner"]["spec"]["affinity"]["podAntiAffinity"][required]
    assert [term["topologyKey"] for term in terms] == ["zone", "kubernetes.io/os"]


def test_on_gke_a_gpu_names_its_card_and_driver_unless_the_values_do():
    def selectors(flags):
        found = pods(render(f"--set=platform=gke-standard,learner.gpuType=a100,actor.gpus=1,{flags}"))
        return {
            title: list(it["spec"]["nodeSelector"].values())
            for title, it in found.items()
            if "nodeSelector" in it["spec"]
        }

    a100, key = ["nvidia-tesla-a100", "latest"], r"nodeSelector.cloud\.google\.com/"
    assert selectors("actor.gpus=0") == {"learner": a100}
    assert selectors("actor.gpuType=l4") == {"learner": a100, "actor": ["nvidia-l4", "latest"]}
    assert selectors("image.gpuBuild=cuda12") == {"learner": a100[:1], "actor": a100[:1]}
    assert selectors(f"learner.{key}gke-accelerator=other") == {"learner": ["other", "latest"], "actor": a100}
    assert selectors(f"actor.{key}compute-class=mine") == {"learner": a100, "actor": ["mine"]}


def test_on_eks_every_pod_keeps_off_arm_nodes():
    objects = render("--set=platform=eks,storage.existingClaim=mine")
    every = [*pods(objects).values(), yaml.safe_load(objects["ConfigMap", "run-reader"]["data"]["pod"])]
    assert [pod["spec"]["nodeSelector"] for pod in every] == [{"kubernetes.io/arch": "amd64"}] * 5


def test_the_users_node_affinity_replaces_that_of_the_gpus_type():
    terms = "learner.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms"
    learner = pods(render(f"--set=learner.gpuType=t4,{terms}[0].matchExpressions[0].key=mine"))["learner"]
    [required] = learner["spec"]["affinity"]["nodeAffinity"].values()
    assert required == {"nodeSelectorTerms": [{"matchExpressions": [{"key": "mine"}]}]}


def test_any_release_name_gives_valid_names_of_its_own():
    releases = ["a" * 44, "a" * 52 + "b", "a" * 52 + "c", "7b", "qwen2.5", "qwen2-5"]
    names = [key for release in releases for key in render(release=release)]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", title) for _, title in names)


def test_each_secret_reaches_only_those_who_need_it():
    objects = render(EVERYTHING)
    holders = {}
    for title, container in containers(objects).items():
        for variable in container.get("env", []):
            if "secretKeyRef" in variable.get("valueFrom", {}):
                holders.setdefault(variable["name"], set()).add(title)
        if any(mount["name"] == "credentials" for mount in container.get("volumeMounts", [])):
            holders.setdefault("credentials", set()).add(title)
    assert holders == {
        "credentials": {"learner", "actor", "env-server"},
        "HF_TOKEN": {"learner"},
        "AWS_ACCESS_KEY_ID": {"learner"},
        "WANDB_API_KEY": {"wandb"},
        "OPENENV_API_KEY": {"learner", "env-server"},
        "MY_KEY": {"learner", "env-server"},
    }
    assert [title for title, pod in pods(objects).items() if pod["spec"]["automountServiceAccountToken"]] == [
        "dismisser"
    ]


def test_threads_follow_the_limit_or_else_the_request():
    found = containers(render(EVERYTHING))
    for title, source, flag in [("actor", "limits", "--threads"), ("learner", "requests", "--set=threads")]:
        [cores] = [it["valueFrom"]["resourceFieldRef"] for it in found[title]["env"] if it["name"] == "CORES"]
        assert cores["resource"] == f"{source}.cpu" and f"{flag}=$(CORES)" in found[title]["args"]


def test_network_policies_allow_the_runs_traffic_and_no_other_releases():
    """The local cluster enforces none, so they are evaluated here."""
    ours, theirs = render(), render(release="other")
    policies = [it["spec"] for it in (ours | theirs).values() if it["kind"] == "NetworkPolicy"]
    labels = {title: pod["metadata"]["labels"] for title, pod in pods(ours).items()}
    labels |= {"stranger": pods(theirs)["actor"]["metadata"]["labels"], "outside": {}}

    def selects(peer, pod):
        return "podSelector" not in peer or peer["podSelector"]["matchLabels"].items() <= labels[pod].items()

    def lets(pod, direction, side, other, port):
        applying = [policy for policy in policies if selects(policy, pod)]
        return not applying or any(
            any(selects(peer, other) for peer in rule.get(side, [{}]))
            and any(it["port"] == port for it in rule.get("ports", [{"port": port}]))
            for policy in applying
            for rule in policy.get(direction, [])
        )

    def clients(server, port):
        return {
            it for it in labels if lets(it, "egress", "to", server, port) and lets(server, "ingress", "from", it, port)
        }

    assert clients("learner", 50051) == {"actor", "learner"}
    assert clients("env-server", 50052) == {"actor", "learner"}
    assert clients("outside", 443) - {"outside"} == {"learner", "env-server", "dismisser"}
    assert clients("outside", 80) - {"outside"} == {"dismisser"} and clients("dismisser", 443) == set()
    assert clients("outside", 53) == labels.keys()
    assert all("outside" in clients(server, 9090) for server in ("learner", "actor", "env-server"))


def test_operators_objects_agree_with_the_pods():
    flags = "--set=tls.mode=cert-manager,tls.issuerRef.name=authority,metrics.podMonitor.enabled=true"
    objects = render(EVERYTHING, flags)
    certificate = objects["Certificate", "run-certificate"]["spec"]
    dialled = {host for it in containers(objects).values() for host in re.findall(r"https://([^:]+)", str(it))}
    assert len(dialled) == 2 and dialled < set(certificate["dnsNames"])
    assert certificate["secretName"] in str(pods(objects)["learner"]["spec"]["volumes"])

    [scrape] = objects["PodMonitor", "run-metrics"]["spec"]["podMetricsEndpoints"]
    assert (
        scrape["tlsConfig"]["serverName"] in dialled
        and ("Secret", scrape["authorization"]["credentials"]["name"]) in objects
    )
    [metric] = objects["HorizontalPodAutoscaler", "run-actor"]["spec"]["metrics"]
    assert metric["object"]["describedObject"]["name"] == scrape["relabelings"][0]["replacement"].replace(
        "$1", "learner"
    )
    assert "replicas" not in objects["Deployment", "run-actor"]["spec"]

    queued = [job(objects), objects["Deployment", "run-actor"], objects["Deployment", "run-env-server"]]
    assert [it["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for it in queued] == ["gpus", "cpus", "cpus"]
