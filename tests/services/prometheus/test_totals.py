"""The fleet dashboard's totals, as promtool evaluates them over made-up scrapes of the store's counters."""

import json
import subprocess

from harness import ROOT, ServiceTest

PANELS = json.loads((ROOT / "dashboards/grafana/laggard-fleet.json").read_text())["panels"]
QUERIES = {panel["title"]: panel["targets"][0]["expr"] for panel in PANELS}
LOST, WON_BACK = QUERIES["GPU-hours lost in this range"], QUERIES["GPU-hours won back in this range"]


def seconds(gpu_hours):
    return " ".join(word if word == "_" else str(int(word) * 3600) for word in gpu_hours.split())


class Totals(ServiceTest):
    def assert_total(self, expected, scrapes, up="1 1 1 1 1 1 1", chosen=".*"):
        """`scrapes` gives each (cluster, instance) its GPU-hours at minutes 0, 10 ... 60, or `_` for no sample.

        The dashboard's range is from minute 22 to minute 62, so it begins with the third sample's value.
        """
        series = {'up{job="any"}': up}
        for (cluster, instance), gpu_hours in scrapes.items():
            labels = f'cluster="{cluster}",instance="{instance}"'
            series[f"laggard_won_back_gpu_seconds_total{{{labels}}}"] = seconds(gpu_hours)
            series[f'laggard_lost_gpu_seconds_total{{{labels},cause="straggler"}}'] = seconds(gpu_hours)
            series[f'laggard_lost_gpu_seconds_total{{{labels},cause="hung"}}'] = " ".join(
                word if word == "_" else "0" for word in gpu_hours.split()
            )
        results = {LOST: {'{cause="straggler"}': expected, '{cause="hung"}': 0}, WON_BACK: {"{}": expected}}
        test = {
            "interval": "10m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": expr.replace("$__range", "2400s").replace("$cluster", chosen),
                    "eval_time": "62m",
                    "exp_samples": [
                        {"labels": labels, "value": value} for labels, value in samples.items() if expected is not None
                    ],
                }
                for expr, samples in results.items()
            ],
        }
        path = self.dir / "totals.json"
        path.write_text(json.dumps({"tests": [test]}))
        done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_only_what_falls_in_the_range_counts(self):
        self.assert_total(7, {("c", "a"): "90 95 100 101 101 105 107"})

    def test_replicas_count_once_though_one_lags(self):
        self.assert_total(7, {("c", "a"): "90 95 100 101 101 105 107", ("c", "b"): "90 90 95 100 101 101 105"})

    def test_clusters_add_up_and_can_be_chosen(self):
        scrapes = {("c", "a"): "90 95 100 101 101 105 107", ("d", "a"): "0 1 1 1 2 3 4"}
        self.assert_total(10, scrapes)
        self.assert_total(3, scrapes, chosen="d")

    def test_a_restart_loses_nothing(self):
        self.assert_total(7, {("c", "a"): "90 95 100 101 _ 105 107"})

    def test_a_change_of_instance_loses_nothing(self):
        self.assert_total(7, {("c", "a"): "90 95 100 101 _ _ _", ("c", "b"): "_ _ _ _ _ 105 107"})

    def test_the_analyzer_may_be_down_at_either_end_of_the_range(self):
        self.assert_total(7, {("c", "a"): "90 100 _ _ _ _ _", ("c", "b"): "_ _ _ 102 107 _ _"})

    def test_a_series_that_began_in_the_range_counts_from_0_whatever_was_first_scraped(self):
        self.assert_total(7, {("c", "a"): "_ _ _ _ 0 5 7"})
        self.assert_total(7, {("c", "a"): "_ _ _ _ 2 5 7"})

    def test_a_range_older_than_prometheus_counts_from_its_first_sample(self):
        self.assert_total(7, {("c", "a"): "_ _ _ _ 100 105 107"}, up="_ _ _ _ 1 1 1")

    def test_a_store_that_was_replaced_before_the_range_is_forgotten(self):
        self.assert_total(7, {("c", "a"): "100 _ _ _ _ _ _", ("c", "b"): "_ 0 1 2 3 4 8"})

    def test_no_samples_in_the_range_is_no_data_and_not_0(self):
        self.assert_total(None, {("c", "a"): "90 95 100 _ _ _ _"})
