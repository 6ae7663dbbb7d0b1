"""What Prometheus finds on the three services, and what the dashboard makes of it."""

import json
import math
import re
import urllib.error

import pytest
from conftest import STEPS, Fleet
from rig import REPOSITORY, Prometheus, Rig, scrape, until

NAME = re.compile(r"troupe_\w+")
DASHBOARD = json.loads((REPOSITORY / "deploy/grafana/troupe.json").read_text())


def names(prometheus: Prometheus) -> set[str]:
    return {name for name in prometheus.ask("label/__name__/values") if NAME.fullmatch(name)}


def test_the_last_scrape_agrees_with_the_run_directory(fleet: Fleet, prometheus: Prometheus) -> None:
    def last(series: str) -> float:
        (value,) = prometheus.values(f"sum(last_over_time(troupe_learner_{series}[1h]))")
        return value

    steps, evaluations = fleet.rig.lines("out/metrics.jsonl"), fleet.rig.lines("out/eval.jsonl")
    assert (last("step"), last("steps"), last("running"), last("open_groups")) == (STEPS, STEPS, 0, 0)
    assert last('groups_total{fate="trained"}') == 2 * STEPS
    assert last("episodes_total") == sum(step["episodes"] for step in steps)
    assert last("trained_tokens_total") == sum(step["trained_tokens"] for step in steps)
    assert last("step_seconds_total") == pytest.approx(steps[-1]["wall_seconds"])
    assert last('setbacks_total{cause="loss"}') == 1
    assert last("eval_reward_mean") == evaluations[-1]["reward_mean"]
    for field in ("reward_mean", "loss", "learning_rate", "parse_ok_ratio", "staleness_max"):
        assert last(field) == steps[-1][field], field
    for name, mean in steps[-1]["rewards"].items():
        assert last(f'reward{{name="{name}"}}') == mean


def test_actors_are_wanted_within_the_limit_until_the_run_is_over(prometheus: Prometheus) -> None:
    (series,) = prometheus.ask("query", query="troupe_learner_actors_wanted[1h]")["result"]
    wanted = [float(value) for _, value in series["values"]]
    during = wanted[: wanted.index(0)]
    # Two steps are open, of two groups of three.
    assert prometheus.values("max_over_time(troupe_learner_actors_limit[1h])") == [12]
    assert during[0] == 1 and max(during) <= 12 and set(wanted[len(during) :]) == {0}


def test_each_service_has_its_own_metrics_and_the_manual_lists_them_all(prometheus: Prometheus) -> None:
    for job in ("learner", "actor", "env"):
        found = {series["__name__"] for series in prometheus.ask("series", **{"match[]": f'{{job="{job}"}}'})}
        assert {name.split("_")[1] for name in found if NAME.fullmatch(name)} == {job}
    listed, prefix = set(), ""
    for line in (REPOSITORY / "docs/reference/telemetry.md").read_text().splitlines():
        if heading := re.match(r"\| `(troupe_\w+_)…` \|", line):
            prefix = heading[1]
        elif not line.startswith("|"):
            prefix = ""
        elif prefix:
            listed |= {prefix + name for name in re.findall(r"`(\w+)`", line.split("|")[1])}
    assert listed == {re.sub(r"_(bucket|sum|count)$", "", name) for name in names(prometheus)}


def test_every_query_of_the_dashboard_draws_a_line(prometheus: Prometheus) -> None:
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    known = names(prometheus)
    assert len(targets) > 40
    for target in targets:
        query = target["expr"].replace("$__rate_interval", "30s")
        assert set(NAME.findall(query)) <= known, query
        lines = prometheus.history(query)
        assert any(math.isfinite(float(value)) for line in lines for _, value in line["values"]), query
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert all(set(line["metric"]) == legend for line in lines), query


def test_the_panels_of_the_dashboard_do_not_overlap() -> None:
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) < 24
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(places)


def test_an_embedded_run_has_all_three_sets_and_its_port_alone_can_be_open(rig: Rig) -> None:
    args = "--out out --set train.steps=1000000 --metrics-bind 127.0.0.1:0 --metrics-insecure"
    url = rig.learner(args, {"TROUPE_TOKEN": "hush"}).says("metrics are at ")
    moving = (
        "troupe_learner_step",
        "troupe_actor_connected",
        "troupe_actor_completion_tokens_total",
        "troupe_actor_reused_tokens_total",
        "troupe_actor_weight_bytes_total",
        'troupe_actor_wait_seconds_count{kind="reply"}',
        'troupe_env_episodes_total{outcome="done"}',
        'troupe_env_call_seconds_count{call="step"}',
    )
    until(lambda: all(map(scrape(url).get, moving)), "every metric to move")
    series = scrape(url)
    troubles = [name for name in series if re.search("failed|abandoned|refused|lost|setbacks", name)]
    assert len(troubles) == 7 and not any(series[name] for name in troubles), series


def test_the_port_keeps_the_rules_of_every_door(rig: Rig) -> None:
    nobody = f"--learner {rig.address()}"
    # An actor may know its learner's authority, and have no certificate of its own.
    actor = rig.start("actor", f"{nobody} --tls-ca ca.pem --metrics-bind 127.0.0.1:0", {"TROUPE_TOKEN": "hush"})
    with pytest.raises(urllib.error.HTTPError, match="401"):
        scrape(actor.says("metrics are at "))
    run = "--config run.toml"
    for program, args in (("learner", run), ("actor", nobody), ("env-server", f"{run} --bind 127.0.0.1:0")):
        said = rig.start(program, f"{args} --metrics-bind 0.0.0.0:0").exits_with(2)
        assert "--metrics-bind 0.0.0.0:0 lets other machines in" in said and "add --metrics-insecure" in said
