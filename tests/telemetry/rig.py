"""The real binaries and a real Prometheus, in a folder of their own."""

import json
import shutil
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trustme

from harness import PATIENCE, TINY_LLAMA, Folder, Process, until

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

RUN = f"""
device = "cpu"
threads = 1
model.name = "{TINY_LLAMA}"
lora.rank = 4
train = {{ steps = 3, group_size = 3, groups_per_step = 2, learning_rate = 1e-3 }}
sampling = {{ max_new_tokens = 10, max_turns = 2 }}
eval = {{ every = 100, tasks = 2 }}
env = {{ name = "compiler-opt", options = {{ scenarios = ["hinted"], max_turns = 4 }} }}
"""


def scrape(url: str) -> dict[str, float]:
    """Each series, by its name and labels as they are written."""
    with OPENER.open(url, timeout=PATIENCE) as answer:
        lines = [line.rsplit(" ", 1) for line in answer.read().decode().splitlines() if not line.startswith("#")]
    return {series: float(value) for series, value in lines}


class Rig(Folder):
    """Has a run file, and a certificate for loopback."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        (folder / "run.toml").write_text(RUN)
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(folder / "run.pem")
        certificate.private_key_pem.write_to_path(folder / "run.key")

    def start(self, program: str, args: str, variables: Mapping[str, str] | None = None) -> Process:
        return self.spawn(program, *args.split(), **(variables or {}))

    def learner(self, args: str, variables: Mapping[str, str] | None = None) -> Process:
        return self.start("learner", f"--config run.toml {args}", variables)

    def await_step(self, run: str) -> None:
        log = self.path / run / "metrics.jsonl"
        until(lambda: log.exists() and log.stat().st_size, "a step")


class Prometheus:
    """Scrapes `jobs`, each a name with its address, over TLS with the rig's certificate and `token`."""

    def __init__(self, rig: Rig, jobs: Mapping[str, str], token: str) -> None:
        access = {
            "scheme": "https",
            "authorization": {"credentials": token},
            "tls_config": {"ca_file": "ca.pem", "cert_file": "run.pem", "key_file": "run.key"},
        }
        configs = [{"job_name": job, "static_configs": [{"targets": [at]}], **access} for job, at in jobs.items()]
        settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": configs}
        (rig.path / "prometheus.yml").write_text(json.dumps(settings))
        self.address, self.began = rig.address(), time.time()
        program = shutil.which("prometheus")
        assert program, "there is no prometheus on the PATH; `make test-telemetry` installs it"
        self.process = rig.spawn(program, "--config.file=prometheus.yml", f"--web.listen-address={self.address}")

    def ask(self, path: str, **parameters: object) -> Any:
        self.process.says("ready to receive web requests")
        with OPENER.open(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as answer:
            return json.load(answer)["data"]

    def values(self, query: str) -> list[float]:
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]

    def history(self, query: str) -> list[dict[str, Any]]:
        """The series of `query` since Prometheus started, as a panel would ask for them."""
        return self.ask("query_range", query=query, start=self.began, end=time.time() + 1, step=0.25)["result"]
