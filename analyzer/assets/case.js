// One case, and the buttons that act on it.

/**
 * A button that explains itself and asks before it posts to `path`.
 * `consent` is a sentence that the operator must tick.
 */
function actionButton({ id, label, kind = "", explanation, path, body, consent, enabled = true }) {
  function click() {
    const error = h("p.bad", { role: "alert" });
    async function submit(event) {
      event.preventDefault();
      const { token, reason } = Object.fromEntries(new FormData(event.target));
      event.submitter.disabled = true;
      try {
        await api(path, { ...body, reason }, token?.trim());
        dialog.close();
        refresh(true);
      } catch (failure) {
        error.textContent = visible(`${capital(failure.message)}.`);
        event.submitter.disabled = false;
      }
    }
    const dialog = h("dialog", { close: () => dialog.remove() }, h("form.stack", { submit },
      h("h2", label),
      explanation,
      consent && h("label.row", h("input", { type: "checkbox", required: true }), consent),
      h("label", "Reason, for the record", h("input", { name: "reason", maxlength: 500 })),
      tokenField("Operator token", "The first start wrote one to operator.token in the analyzer's data folder."),
      error,
      h("div.row", h("button", { type: "button", click: () => dialog.close() }, "Cancel"), h(`button.main${kind}`, label))));
    document.body.append(dialog);
    dialog.showModal();
  }
  return h(kind ? `button.main${kind}` : "button", { id, click, disabled: !enabled }, label);
}

function tokenField(label, hint) {
  const input = h("input", { name: "token", type: "password", required: true, autocomplete: "off" });
  input.value = sessionStorage.getItem("token") ?? "";
  return h("label", label, input, h("small", hint));
}

const holdButton = ({ cluster, host }, held) => actionButton({
  id: held ? "release" : "hold",
  label: held ? "Release the hold" : "Hold the host",
  explanation: h("p", held ? `Laggard may act on ${host} again.` : `Laggard will leave ${host} as it is until the hold is released.`),
  path: held ? "holds/release" : "holds",
  body: { cluster, host },
});

const pauseButton = (stopped) => actionButton({
  id: stopped ? "resume" : "pause",
  label: stopped ? "Resume automation" : "Pause automation",
  explanation: h("p", stopped ? "Tests and reports go on, and any tripped breaker is reset." : "Nothing is cordoned, moved or reported until you resume. Detection goes on."),
  path: stopped ? "automation/resume" : "automation/pause",
});

const requestText = ({ method, url, body }) =>
  `${method} ${url}\n\n${typeof body === "string" ? body : JSON.stringify(body, null, 2)}`;

function caseButtons(it, automation) {
  const confirmed = it.state === "confirmed";
  const dryRun = automation.mode === "dry-run";
  const filed = it.report && !["proposed", "dry_run", "failed"].includes(it.report.status);
  return h("div.row",
    actionButton({
      id: "test",
      label: "Test a migration",
      kind: it.state === "suspected" ? ".plain" : "",
      explanation: h("p", `This cordons ${it.host} and restarts job ${it.job.id} without its suspects. Work since the last checkpoint is lost.`),
      path: `cases/${it.id}/test`,
      enabled: Boolean(automation.scheduler) && ["suspected", "inconclusive"].includes(it.state),
    }),
    actionButton({
      id: "approve",
      label: "Approve the report",
      kind: confirmed && !filed ? ".bad" : "",
      explanation: [
        h("p", dryRun ? "The mode is dry-run: the report is recorded, and nothing is sent."
          : `A report on ${it.host} can stop the VM, erase its local SSD and start a repair of 3 to 14 days. It cannot be withdrawn.`),
        it.report?.request.url ? h("pre", requestText(it.report.request)) : null,
      ],
      consent: !confirmed && "No migration test has confirmed this case. File it all the same.",
      path: `cases/${it.id}/approve`,
      body: { unconfirmed: !confirmed },
      enabled: ["suspected", "inconclusive", "confirmed"].includes(it.state) && !filed,
    }),
    actionButton({
      id: "dismiss",
      label: it.state === "reported" ? "Declare repaired" : "Dismiss",
      explanation: h("p", "This ends the case, and lifts a cordon that Laggard placed."),
      path: `cases/${it.id}/dismiss`,
      enabled: !["cleared", "repaired", "closed", "dismissed"].includes(it.state) || it.cordoned || Boolean(it.problem),
    }),
    holdButton(it, Boolean(caseOf(automation.holds, it.cluster, it.host))));
}

function stages({ state, test, report }) {
  const ended = ["closed", "dismissed"].includes(state);
  const path = ["suspected", "testing", test?.outcome ?? "confirmed", "reported", "repaired"];
  const reached = [true, test, test?.outcome, report?.sent_s, false];
  const names = ended ? [...path.filter((_, index) => reached[index]), state] : path.slice(0, state === "cleared" ? 3 : 5);
  return h(`ol.stages.${state}`, names.map((name, index) => {
    const isPast = index < names.indexOf(state) && (ended || reached[index]);
    return h(isPast ? "li.past" : "li", { "aria-current": name === state && "step" }, titled(name));
  }));
}

function migrationCard({ test, snapshot: { steps_before: before, steps_after: after } }) {
  if (!test) return card("Migration test", null, h("p.dim", "Not tested. Only a faster job without the host counts against it."));
  const steps = [...before, ...after];
  const series = [
    { label: "with the host", tone: "bad", points: stepPoints(before) },
    { label: "without it", tone: "info", points: stepPoints(after) },
  ];
  const { speedup } = test;
  return card("Step time before and after migration",
    h("div.row", series.map(({ label, tone }) => h(`span.key.${tone}`, label))),
    figures(
      ["Before", seconds(test.before?.mean_s), "mean step"],
      ["After", seconds(test.after?.mean_s), test.replacements.length ? `on ${listed(test.replacements, 3)}` : titled(test.phase)],
      ["Faster by", percent(speedup?.estimate), speedup ? `${percent(speedup.low)} to ${percent(speedup.high)}, at 95%` : "not known"]),
    lineChart({ label: "Step time", series, start: steps[0]?.time_s, end: steps.at(-1)?.time_s, unit: "s", height: 140 }));
}

const facts = (pairs) => h("dl.facts", Object.entries(pairs).map(([name, value]) => Boolean(value) && [h("dt", name), h("dd", value)]));

/** A Compute Engine request as a command. The pattern admits nothing that a shell would read. */
function gcloudCommand({ url }) {
  const [, project, zone, name] = url.match(/\/projects\/([\w.:-]+)\/zones\/([\w-]+)\/instances\/(\w[\w.-]*)\/reportHostAsFaulty\?/) ?? [];
  return name && `gcloud compute instances report-host-as-faulty ${name} --zone=${zone} --project=${project} --async ` +
    "--disruption-schedule=IMMEDIATE --fault-reasons=behavior=PERFORMANCE,description='straggler node'";
}

function reportCard({ report, suspect }) {
  if (!report) {
    return card("Report", h("span.badge.plain", "Not written"), suspect.proposed_report && h("pre", JSON.stringify(suspect.proposed_report, null, 2)));
  }
  return card("Report", badge(report.status),
    report.error && h("p.toned-text.bad", report.error),
    report.request.url ? h("pre", requestText(report.request)) : null,
    facts({
      "Approved by": report.approved_by,
      Sent: report.sent_s ? clock.dated(report.sent_s) : "no",
      Operation: report.operation,
    }));
}

function caseView(it, { automation, now_s: now }) {
  const event = ({ time_s, by, state, text }) => h(`li.${state}`, h("small", `${clock.dated(time_s)} · ${by}`), h("p", text));
  const byHand = it.state === "confirmed" && it.report?.status === "dry_run" && gcloudCommand(it.report.request);
  const warnings = [it.problem?.reason, ...it.warnings].filter(Boolean);
  return [
    h("div.row.apart", h("div.row", h("h1", `Case ${it.id}: ${it.host}`), badge(it.state)), caseButtons(it, automation)),
    h("p.lede", it.summary),
    stages(it),
    warnings.length > 0 && h("section.card.toned.warn.stack", h("h2", "Take care"), bullets(warnings), it.problem?.manual_step && h("pre", it.problem.manual_step)),
    h("div.columns",
      h("div.stack.wide",
        card("Next step", null, prose(it.next_step || "None."), byHand && reportByHand("by-hand", "Report it by hand", byHand)),
        migrationCard(it),
        card("Evidence", h("small", "To keep it: ", h("code", `laggard cases export ${it.id}`)), bullets(it.suspect.evidence)),
        comparisonCard(it.host, it.snapshot.comparisons)),
      h("div.stack.wide",
        reportCard(it),
        card("Timeline", null, h("ol.timeline", it.timeline.map(event))),
        card("Host", null, facts({
          Job: h("a", { href: jobRoute(it.job) }, `${it.job.id} ${jobNote(it.job)}`),
          Cause: causeName(it.suspect.cause),
          Cordoned: it.cordoned ? "by Laggard" : "not by Laggard",
          Instance: it.instance?.id || it.hardware.instance_id,
          "Physical host": it.hardware.physical_host,
          "Former names": listed(it.former_names),
          "XID errors": listed(it.xids),
          "Other jobs": listed(it.other_jobs),
          GPUs: listed(it.hardware.gpu_uuids, 2),
        })))),
    it.history.length > 0 && card("Other cases of this hardware", null, casesTable(it.history, now)),
  ];
}
