"""The checks' results and the raw samples, written as they come."""

import collections
import csv
import json
import traceback


class Report:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.machine = {}
        self.checks = []
        self.tables = collections.defaultdict(list)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        if error:
            self.judge("script", False, traceback.format_exception_only(kind, error)[-1].strip())
        self.save()
        print(", ".join(f"{count} {status}" for status, count in self.counts().items()))

    def judge(self, name, passed, detail, **figures):
        self.add(name, "passed" if passed else "failed", detail, figures)

    def not_run(self, name, why, **figures):
        self.add(name, "not_run", why, figures)

    def add(self, name, status, detail, figures):
        self.checks.append({"name": name, "status": status, "detail": detail, **figures})
        print(f"{status:8}{name}: {detail}", flush=True)
        self.save()

    def row(self, table, **cells):
        self.tables[table].append(cells)

    def counts(self):
        statuses = [check["status"] for check in self.checks]
        return {status: statuses.count(status) for status in ["passed", "failed", "not_run"]}

    def exit_code(self):
        counts = self.counts()
        return 1 if counts["failed"] else 2 if counts["not_run"] else 0

    def save(self):
        document = {"machine": self.machine, "counts": self.counts(), "checks": self.checks}
        (self.folder / "report.json").write_text(json.dumps(document, indent=2) + "\n")
        for name, rows in self.tables.items():
            with open(self.folder / f"{name}.csv", "w", newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]))
                writer.writeheader()
                writer.writerows(rows)
