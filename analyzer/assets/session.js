// Requests to the analyzer, and who makes them. The token goes in a header, never in a cookie, so
// no other site can borrow it.

/** Gets `path`, or posts `body` to it. A `token` that is accepted for that is kept for this tab. */
async function request(path, { body, token = sessionStorage.getItem("token"), timeoutMs = 20000 } = {}) {
  const reply = await fetch(`api/v1/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (body && ![401, 403].includes(reply.status)) sessionStorage.setItem("token", token);
  if (reply.ok) return reply;
  const problem = await reply.json().catch(() => null);
  throw Object.assign(new Error(problem?.error ?? `The analyzer answered ${reply.status}`), { status: reply.status });
}

/** An order's reply may have no body. */
const api = async (path, options) => (await request(path, options)).json().catch((error) => (options?.body ? null : Promise.reject(error)));

/** What `/api/v1/me` last said. */
let me = {};

const tokenInput = () => h("input", { name: "token", type: "password", required: true, autocomplete: "off", pattern: "[ -~]+" });

function whoAmI() {
  if (me.role === "operator") return me.name ? `Signed in as ${me.name}` : "Signed in as an operator";
  return { reader: "Signed in as a reader", agent: "Your token is an agent's", unknown: "Your token is wrong, or has been replaced" }[me.role];
}

function operatorTokenField() {
  const input = tokenInput();
  const isOperator = me.role === "operator";
  if (isOperator) input.value = sessionStorage.getItem("token");
  const needed = `This needs an operator's token, ${me.operator_token_hint}.`;
  return h("label", "Operator token", input, h("small", whoAmI() && `${whoAmI()}. `, !isOperator && needed));
}

function signOut() {
  sessionStorage.removeItem("token");
  refresh();
}

const sessionView = () => whoAmI() && [
  h(`span.badge.${["operator", "reader"].includes(me.role) ? "plain" : "bad"}`, whoAmI()),
  h("button.quiet", { id: "sign-out", click: signOut }, "Sign out"),
];

function signInView(why) {
  function submit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", new FormData(event.target).get("token").trim());
    refresh();
  }
  return h("form.card.stack.empty", { submit },
    h("h1", "Sign in"),
    h("div.stack", h("label.stack", "Token", tokenInput())),
    h("p.dim", `${sentence(why)} It is kept until this tab closes.`),
    h("button.main", "Sign in"));
}
