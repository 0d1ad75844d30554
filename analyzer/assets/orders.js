// The buttons that act. Each shows all that its order will do, and sends the order with what it
// showed, so that the analyzer refuses it if anything has changed meanwhile.

/** A plan takes many calls to the scheduler, which the analyzer gives up on after 45 s. */
const PREVIEW_MS = 60000;

const requestText = ({ method, url, body }) =>
  `${method} ${url}\n\n${typeof body === "string" ? body : JSON.stringify(body, null, 2)}`;

function previewView({ refusal, effects, plan, problem, request }) {
  const part = (title, lines) => lines.length > 0 && [h("h3", title), h("ul", lines.map((line) => h("li", prose(line))))];
  return [
    refusal ? h("p.toned-text.bad", `This cannot be done: ${refusal}.`) : bullets(effects),
    plan && [
      part("How the job is moved", plan.steps),
      plan.spares.length > 0 && [h("h3", "Spare hosts"), h("p", listed(plan.spares))],
      part("What else the job loses or risks", [...plan.losses, plan.needs_consent && `Ask its owner first, because ${plan.needs_consent}.`].filter(Boolean)),
    ],
    problem && part(problem.given_up ? "Laggard cannot move the job" : "The test will wait", [capital(problem.reason), problem.manual_step].filter(Boolean)),
    request && [h("h3", "The request"), h("pre", requestText(request))],
  ];
}

/**
 * Shows what the route `preview` says, and on request posts `body` to `path`.
 * `consent` is a sentence that the operator must tick.
 */
async function openOrder({ label, kind = "", preview, path, body, consent }) {
  let seen, isSent = false;
  const [title, effects] = [h("h2", label), h("div.stack", h("p.dim", "Finding out what this will do…"))];
  const [waiting, error] = [h("p.dim", { role: "status" }), h("p.bad", { role: "alert" })];
  const cancel = h("button", { type: "button", click: () => dialog.close() }, "Cancel");
  const confirm = h(`button.main${kind}`, { disabled: true }, label);

  /** An order that has left cannot be called back, so nothing may look as if it did that. */
  function setSent(sent) {
    isSent = cancel.disabled = confirm.disabled = sent;
    dialog.setAttribute("closedby", sent ? "none" : "closerequest");
    waiting.textContent = sent ? "The order has been sent, and can no longer be cancelled." : "";
  }

  async function submit(event) {
    event.preventDefault();
    const { token, reason } = Object.fromEntries(new FormData(event.target));
    error.textContent = "";
    setSent(true);
    try {
      await api(path, { body: { ...body, ...seen, reason }, token: token.trim() });
      dialog.close();
    } catch (failure) {
      setSent(false);
      const isUnknown = !failure.status || failure.status >= 500;
      error.textContent = visible(`${sentence(failure.message)}${isUnknown ? " The order may have been carried out all the same." : ""}`);
      // Only another token is worth a second try from this dialog.
      confirm.disabled = ![401, 403].includes(failure.status);
      if (confirm.disabled) cancel.textContent = "Close";
    }
    refresh();
  }

  const dialog = h("dialog", { close: () => dialog.remove(), cancel: (event) => isSent && event.preventDefault() },
    h("form.stack", { submit },
      title,
      effects,
      consent && h("label.row", h("input", { type: "checkbox", required: true }), consent),
      h("label", "Reason, for the record", h("input", { name: "reason", maxlength: 500 })),
      operatorTokenField(),
      waiting,
      error,
      h("div.row", cancel, confirm)));
  document.body.append(dialog);
  dialog.showModal();
  try {
    const answer = await api(preview, { timeoutMs: PREVIEW_MS });
    seen = answer.seen;
    title.textContent = confirm.textContent = answer.title;
    effects.replaceChildren(...h("div", previewView(answer)).childNodes);
    confirm.disabled = Boolean(answer.refusal || answer.problem?.given_up);
  } catch (failure) {
    effects.replaceChildren(h("p.toned-text.bad", sentence(failure.message)));
    // Stopping is always safe, and must get through whatever else fails.
    confirm.disabled = !body?.another;
  }
}

const orderButton = ({ id, enabled = true, quiet, stop, ...order }) =>
  h(quiet ? "button.quiet" : order.kind ? `button.main${order.kind}` : "button",
    { id, "data-stop": stop, disabled: !enabled, click: () => openOrder(order) }, order.label);

const controlPreview = (query) => `automation/preview?${new URLSearchParams(query)}`;

const holdButton = ({ cluster, host }) => orderButton({
  id: "hold",
  label: "Hold the host",
  preview: controlPreview({ stop: true, cluster, host }),
  path: "holds",
  body: { cluster, host, another: true },
});

const releaseButton = ({ cluster, host, id }, index) => orderButton({
  id: index ? `release-${id}` : "release",
  stop: id,
  label: "Release the hold",
  preview: controlPreview({ cluster, host, id }),
  path: "holds/release",
  body: { cluster, host, id },
});

const pauseButton = () => orderButton({
  id: "pause",
  label: "Pause automation",
  preview: controlPreview({ stop: true }),
  path: "automation/pause",
  body: { another: true },
});

/** Ends one pause, or resets one breaker. */
const resumeButton = (name, label, { id }, index) => orderButton({
  id: index ? `${name}-${id}` : name,
  stop: id,
  quiet: true,
  label,
  preview: controlPreview({ id }),
  path: "automation/resume",
  body: { id },
});

const holdsCard = (holds) => holds.length > 0 && card("Holds", h("small", "A host is free once it has none"), table(holds, [
  ["Host", "name", ({ cluster, host }) => hostLink(cluster, host)],
  ["Reason", "prose", ({ reason }) => reason],
  ["By", null, ({ by }) => by],
  ["Since", "number", ({ since_s }) => clock.dated(since_s)],
  ["", "number", (hold) => releaseButton(hold, holds.indexOf(hold))],
]));

function caseButtons(it, automation) {
  const confirmed = it.state === "confirmed";
  const { status, approved_by: approver, in_doubt: inDoubt } = it.report ?? {};
  const isOnItsWay = ["sending", "accepted", "done"].includes(status);
  const isApproved = isOnItsWay || (status === "approved" && Boolean(approver));
  const button = (id, order) =>
    orderButton({ id, preview: `cases/${it.id}/preview?action=${id}&plan=true`, path: `cases/${it.id}/${id}`, ...order });
  return h("div.row",
    button("test", {
      label: "Test a migration",
      kind: it.state === "suspected" ? ".plain" : "",
      enabled: Boolean(automation.scheduler) && ["suspected", "inconclusive"].includes(it.state) && !isApproved,
    }),
    button("probe", {
      label: "Probe the host",
      enabled: !it.probing && (["suspected", "testing", "inconclusive", "confirmed"].includes(it.state) ? !isOnItsWay : it.state === "reported" && status === "done"),
    }),
    button("approve", {
      label: "Approve the report",
      kind: confirmed && !isApproved ? ".bad" : "",
      consent: !confirmed && "File it although no test has confirmed it.",
      body: { unconfirmed: !confirmed },
      enabled: ["suspected", "inconclusive", "confirmed"].includes(it.state) && !isApproved,
    }),
    button("dismiss", {
      label: it.state === "reported" ? "Declare repaired" : "Dismiss",
      enabled: !["cleared", "repaired", "closed", "dismissed"].includes(it.state) || it.cordoned || Boolean(it.problem || inDoubt),
    }),
    holdButton(it));
}
