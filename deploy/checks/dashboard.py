"""Asks a real Prometheus, which scrapes a real server, every query of deploy/grafana.json and of the chart's scaler.

Each must give a number. The gauges that the Inference Extension's picker reads are among them.
"""

import json
import math
import re
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode

from servers import DEPLOY, Program, Replica, fetch, free_port

GRAFANA = {"$__rate_interval": "1m", "$__range": "1h", "$job": "penstock", "$instance": ".+", "$model": ".*"}
PICKER = [
    "vllm:num_requests_waiting",
    "vllm:num_requests_running",
    "vllm:kv_cache_usage_perc",
    'vllm:cache_config_info{block_size=~"[1-9][0-9]*", num_gpu_blocks=~"[1-9][0-9]*"}',
]
POD = {"namespace": "test", "pod": "test-penstock-5d8f7c9b6-x2k4q"}
ROUNDS = 30


def queries() -> list[str]:
    dashboard = json.loads((DEPLOY / "grafana.json").read_text())
    found = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"]:
        if labels := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            found.append(f"count by ({labels[2]}) ({labels[1]})")
    for name, value in GRAFANA.items():
        found = [query.replace(name, value) for query in found]
    scaler = "--set=autoscaling.enabled=true,autoscaling.keda.prometheusAddress=unused"
    chart = subprocess.check_output(
        ["helm", "template", "test", DEPLOY / "helm/penstock", "-n=test", scaler], text=True
    )
    scaling = re.findall(r"query: '(.*)'", chart)
    assert scaling, chart
    return found + scaling + PICKER


def has_number(port: int, query: str) -> bool:
    try:
        series = json.loads(fetch(port, "/api/v1/query?" + urlencode({"query": query})))["data"]["result"]
    except HTTPError as error:
        raise SystemExit(f"failed: Prometheus refuses {query}: {error.read().decode()}") from error
    return any(math.isfinite(float(one["value"][1])) for one in series)


def exercise(port: int) -> None:
    """A request that hits the prefix cache and accepts drafts, and one that is refused."""
    prompt = "translate English to English: " + "one two three four five " * 4
    fetch(port, "/generate", {"inputs": prompt, "parameters": {"max_new_tokens": 24, "ignore_eos": True}})
    with suppress(HTTPError):
        fetch(port, "/generate", {"inputs": "word " * 2000})


def main() -> None:
    port, asked = free_port(), queries()
    with tempfile.TemporaryDirectory() as folder, Replica(free_port(), "--speculate 3") as replica:
        job = {"job_name": "penstock", "static_configs": [{"targets": [f"127.0.0.1:{replica.port}"], "labels": POD}]}
        config = Path(folder, "prometheus.yml")
        config.write_text(json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}", f"--web.listen-address=127.0.0.1:{port}"]
        with Program(["prometheus", *flags]) as prometheus:
            replica.wait_until_ready()
            prometheus.wait_until("Prometheus is ready", lambda: fetch(port, "/-/ready"))
            prometheus.wait_until("it scrapes", lambda: has_number(port, "up == 1"))
            empty = asked
            for round_ in range(ROUNDS):
                exercise(replica.port)
                prometheus.wait_until("it scrapes again", partial(has_number, port, f"tgi_request_success > {round_}"))
                if not (empty := [query for query in empty if not has_number(port, query)]):
                    print(f"dashboard: all {len(asked)} queries give numbers")
                    return
            raise SystemExit("\n".join(["failed: these queries give nothing:", *empty]))


if __name__ == "__main__":
    main()
