#!/usr/bin/env python3
"""Writes the Grafana dashboards in grafana/. With --check, fails if they are out of date."""

import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
CLUSTER = 'cluster=~"$cluster"'
JOB = f'{CLUSTER}, job_id=~"$job_id"'
HOST = f'{CLUSTER}, host=~"$host"'
ORANGE, BLUE = "#E8590C", "#3C95D9"
LINKS = {
    "job_id": "/d/laggard-job?var-job_id=${__value.text:percentencode}",
    "host": "/d/laggard-host?var-host=${__value.text:percentencode}",
}


def panel(kind: str, title: str, size: tuple[int, int], unit: str, queries: dict[str, str], **target: Any) -> Json:
    """`queries` gives each legend its expression."""
    return {
        "type": kind,
        "title": title,
        "datasource": SOURCE,
        "gridPos": {"w": size[0], "h": size[1]},
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
        "options": {},
        "targets": [
            {"refId": name, "datasource": SOURCE, "expr": expr, "legendFormat": legend, **target}
            for name, (legend, expr) in zip("ABCD", queries.items(), strict=False)
        ],
    }


def stat(title: str, expr: str, unit: str = "short", bad_from: float | None = None, width: int = 4) -> Json:
    made = panel("stat", title, (width, 4), unit, {title: expr}, instant=True)
    steps = [{"value": None, "color": BLUE}, *([] if bad_from is None else [{"value": bad_from, "color": ORANGE}])]
    made["fieldConfig"]["defaults"]["thresholds"] = {"mode": "absolute", "steps": steps}
    return made


def graph(title: str, unit: str, queries: dict[str, str], width: int = 12) -> Json:
    return panel("timeseries", title, (width, 8), unit, queries)


def table(title: str, expr: str, value: str | None, unit: str = "short", width: int = 12) -> Json:
    """One row for each series. `value` names the column of its number, which is hidden without a name."""
    made = panel("table", title, (width, 8), unit, {"": expr}, instant=True, format="table")
    columns = {"excludeByName": {"Time": True, "Value": value is None}, "renameByName": {"Value": value or ""}}
    made["transformations"] = [{"id": "organize", "options": columns}]
    made["options"] = {"sortBy": [{"displayName": value, "desc": True}] if value else []}
    made["fieldConfig"]["defaults"]["noValue"] = "None"
    keep = "&${datasource:queryparam}&${cluster:queryparam}&${__url_time_range}"
    made["fieldConfig"]["overrides"] = [
        {
            "matcher": {"id": "byName", "options": label},
            "properties": [{"id": "links", "value": [{"title": "Open", "url": url + keep}]}],
        }
        for label, url in LINKS.items()
    ] + [
        # Ids are names, however like numbers they look.
        {
            "matcher": {"id": "byRegexp", "options": "job_id|instance_id"},
            "properties": [{"id": "unit", "value": "string"}],
        }
    ]
    return made


def variable(label: str, series: str, **more: Any) -> Json:
    query = f"label_values({series}, {label})"
    # Grafana escapes a value for a regular expression only where several may be chosen.
    fixed = {"datasource": SOURCE, "refresh": 2, "sort": 1, "multi": True}
    return {"type": "query", "name": label, "query": query, **fixed, **more}


def dashboard(name: str, variables: list[Json], panels: list[Json]) -> Json:
    x = y = row_height = 0
    for number, each in enumerate(panels, 1):
        place = each["gridPos"]
        if x + place["w"] > 24:
            x, y, row_height = 0, y + row_height, 0
        place.update(x=x, y=y)
        each["id"] = number
        x, row_height = x + place["w"], max(row_height, place["h"])
    source = {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"}
    cluster = variable("cluster", "laggard_host_up", includeAll=True, allValue=".*")
    return {
        "uid": f"laggard-{name}",
        "title": f"Laggard / {name.capitalize()}",
        "tags": ["laggard"],
        "schemaVersion": 39,
        "refresh": "30s",
        "graphTooltip": 1,
        "time": {"from": "now-3h", "to": "now"},
        "templating": {"list": [source, cluster, *variables]},
        "panels": panels,
    }


def once(series: str, labels: str = "cluster, job_id") -> str:
    """Replicas of the analyzer export the same series, which must not be added up."""
    return f"max by ({labels}) ({series})"


def gpu_hours(counter: str, labels: str) -> str:
    """What a counter of the store's GPU-seconds has gained over the dashboard's range, for each of `labels`.

    These counters never restart, so the gain is a difference. `increase` would extrapolate, and would lose what
    was counted between the last sample of one `instance` and the first of the next.
    """
    series = f"{counter}{{{CLUSTER}}}"
    end = once(f"max_over_time({series}[$__range])", labels)
    starts = [
        once(f"{series} offset $__range", labels),
        # The analyzer was down when the range began.
        once(f"last_over_time({series}[7d] offset $__range)", labels),
        # Prometheus was running then and had not seen the series, so it began within the range, from 0.
        f"(0 * {end} and on () (up offset $__range))",
        # The range reaches back further than Prometheus does.
        f"min by ({labels}) (min_over_time({series}[$__range]))",
    ]
    return f"({end} - ({' or '.join(starts)})) / 3600"


def totals() -> list[Json]:
    by_cause = gpu_hours("laggard_lost_gpu_seconds_total", "cluster, cause")
    lost = stat("GPU-hours lost in this range", f"sum by (cause) ({by_cause})", width=18)
    lost["targets"][0]["legendFormat"] = "{{cause}}"
    lost["options"] = {"textMode": "value_and_name"}
    won_back = gpu_hours("laggard_won_back_gpu_seconds_total", "cluster")
    return [lost, stat("GPU-hours won back in this range", f"sum({won_back})", width=6)]


def suspects(scope: str) -> Json:
    labels = "cluster, job_id, host, instance_id, cause"
    expr = once(f"laggard_suspect_job_slowdown_ratio{{{scope}}}", labels)
    return table("Suspected straggler instances", expr, "Slows the job by", "percentunit", 24)


def fleet() -> Json:
    verdicts = once(f"laggard_job_verdict{{{CLUSTER}}}", "cluster, job_id, verdict")
    lost = once(f"laggard_job_gpus_lost{{{CLUSTER}}}")
    up = once(f"laggard_host_up{{{CLUSTER}}}", "cluster, host")
    stragglers = once(f"laggard_host_straggler{{{CLUSTER}}}", "cluster, host")
    open_states = "suspected|testing|inconclusive|confirmed|reported"
    evaluation = (
        "histogram_quantile(0.99, sum by (le) (rate(laggard_evaluation_duration_seconds_bucket[$__rate_interval])))"
    )
    batches = {
        "taken": "sum(rate(laggard_ingest_batches_total[$__rate_interval]))",
        "{{reason}}": "sum by (reason) (rate(laggard_ingest_refused_batches_total[$__rate_interval]))",
    }
    panels = [
        stat("GPU-hours lost an hour", f"sum({lost})", bad_from=0.1),
        stat("Suspected instances", f"sum({stragglers})", bad_from=1),
        stat("Open cases", f'sum(max by (state) (laggard_cases{{state=~"{open_states}"}}))', bad_from=1),
        stat("Hosts", f"count({up})"),
        stat("Hosts without data", f"sum(1 - {up})", bad_from=1),
        stat("Since the last evaluation", "time() - max(laggard_last_evaluation_timestamp_seconds)", "s", 120),
        *totals(),
        suspects(CLUSTER),
        table(
            "Jobs",
            f"topk(100, {lost} * on (cluster, job_id) group_right () ({verdicts} == 1))",
            "GPU-hours lost an hour",
        ),
        graph("GPU-hours lost an hour", "short", {"{{job_id}}": f"topk(10, {lost})"}),
        graph("Jobs by verdict", "short", {"{{verdict}}": f"sum by (verdict) ({verdicts})"}, 8),
        graph("Batches from agents", "reqps", batches, 8),
        graph("Evaluation time", "s", {"99th percentile": evaluation}, 8),
    ]
    return dashboard("fleet", [], panels)


def job() -> Json:
    def of_job(name: str) -> str:
        return once(f"laggard_job_{name}{{{JOB}}}")

    def by_host(title: str, unit: str, extreme: str, name: str) -> Json:
        gpus = f"laggard_agent_gpu_{name} and on (uuid) laggard_agent_gpu_job_info{{{JOB}}}"
        pick = "bottomk" if extreme == "min" else "topk"
        return graph(
            title, unit, {"{{host}}": f"{pick}(5, {extreme} by (host) ({gpus}))", "median": f"quantile(0.5, {gpus})"}, 8
        )

    verdict = once(f"laggard_job_verdict{{{JOB}}}", "verdict")
    timeline = panel("state-timeline", "Verdict", (24, 6), "none", {"{{verdict}}": f"{verdict} == 1"})
    timeline["options"] = {"showValue": "never", "legend": {"showLegend": False}}
    timeline["fieldConfig"]["defaults"]["color"] = {"mode": "fixed", "fixedColor": BLUE}
    panels = [
        stat("Slowdown", of_job("slowdown_ratio"), "percentunit", 0.025),
        stat("GPU-hours lost an hour", of_job("gpus_lost"), bad_from=0.1),
        stat("Step time", of_job("step_time_seconds"), "s"),
        stat("Hosts", of_job("hosts")),
        stat("Hosts without data", of_job("hosts_without_data"), bad_from=1),
        stat("Attempt", of_job("attempt")),
        timeline,
        graph("Step time", "s", {"{{job_id}}": of_job("step_time_seconds")}),
        graph("Slowdown", "percentunit", {"{{job_id}}": of_job("slowdown_ratio")}),
        suspects(JOB),
        by_host("Lowest SM clocks", "hertz", "min", "sm_clock_hertz"),
        by_host("Highest temperatures", "celsius", "max", "temperature_celsius"),
        by_host("Lowest power", "watt", "min", "power_watts"),
    ]
    return dashboard("job", [variable("job_id", f"laggard_job_hosts{{{CLUSTER}}}")], panels)


def host() -> Json:
    def level(title: str, unit: str, name: str, legend: str = "GPU {{gpu}}") -> Json:
        return graph(title, unit, {legend: f"laggard_agent_{name}{{{HOST}}}"}, 8)

    def rates(title: str, unit: str, names: dict[str, str]) -> Json:
        queries = {
            legend: f"rate(laggard_agent_{name}_total{{{HOST}}}[$__rate_interval])" for legend, name in names.items()
        }
        return graph(title, unit, queries, 8)

    status = {"suspect": f"max(laggard_host_straggler{{{HOST}}})", "reporting": f"max(laggard_host_up{{{HOST}}})"}
    gpu_errors = {"GPU {{gpu}} ECC {{kind}}": "gpu_ecc_errors", "GPU {{gpu}} PCIe replays": "gpu_pcie_replays"}
    port_errors = {"{{port}} errors: {{counter}}": "port_errors", "{{port}} congestion: {{counter}}": "port_congestion"}
    panels = [
        graph("Status", "bool_yes_no", status),
        table(
            "What the agent cannot see",
            f"count by (source, signal, reason) (laggard_agent_missing{{{HOST}}})",
            "Devices",
        ),
        level("SM clock", "hertz", "gpu_sm_clock_hertz"),
        level("Power", "watt", "gpu_power_watts"),
        level("Temperature", "celsius", "gpu_temperature_celsius"),
        level("Tensor activity", "percentunit", "gpu_tensor_active_ratio"),
        rates("Time throttled", "percentunit", {"GPU {{gpu}} {{reason}}": "gpu_throttled_seconds"}),
        rates("GPU errors", "cps", gpu_errors),
        rates("Port traffic", "Bps", {"{{port}} {{direction}}": "port_bytes"}),
        level("Link rate", "Bps", "port_link_bytes_per_second", "{{port}}"),
        rates("Port errors and congestion", "cps", port_errors),
        level("PCIe lanes", "short", "gpu_pcie_lanes"),
        rates(
            "Waiting for the host", "percentunit", {"stolen": "cpu_steal_seconds", "{{resource}}": "pressure_seconds"}
        ),
        rates("Communication calls", "cps", {"{{source}}": "calls"}),
    ]
    return dashboard("host", [variable("host", f"laggard_host_up{{{CLUSTER}}}")], panels)


def main() -> None:
    for made in (fleet(), job(), host()):
        path = Path(__file__).parent / "grafana" / f"{made['uid']}.json"
        text = json.dumps(made, indent=2) + "\n"
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date: run {sys.argv[0]}")


if __name__ == "__main__":
    main()
