//! Who may push, read and act.

use super::join_keys::JoinKeys;
use super::pod_tokens::{PodTokens, may_be_a_pods};
use super::problem::Problem;
use super::tokens::{self, Holder, Role, Tokens};
use crate::cases::api::OperatorName;
use crate::config::{self, Config};
use anyhow::{Result, ensure};
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use utoipa::ToSchema;

/// The file in the data folder that the first start creates.
pub const OPERATOR_TOKEN_FILE: &str = "operator.token";
const MAX_ORDER_BYTES: usize = 16 << 10;

pub struct Gate {
    config: config::Access,
    /// Where the analyzer keeps an operator's token of its own making.
    token_folder: Option<PathBuf>,
    on_loopback: bool,
    patience: Duration,
    tokens: watch::Sender<Tokens>,
    join_keys: watch::Sender<Arc<JoinKeys>>,
    pods: Option<Arc<PodTokens>>,
}

impl Gate {
    /// A gate for the token files that are configured.
    pub fn check(config: &Config) -> Result<Gate> {
        let (access, server) = (config.access.clone(), &config.server);
        let on_loopback = server.listen.ip().to_canonical().is_loopback();
        let has_tokens = access.agents_have_tokens() && access.reader_tokens_file.is_some();
        ensure!(
            on_loopback || has_tokens || access.allow_anonymous,
            "other machines can reach {}, and anyone who can push reports can get a host accused. \
             Set access.reader_tokens_file and either access.join_key_file or access.agent_tokens_file, or pass --allow-anonymous",
            server.listen
        );
        if !on_loopback && server.tls_cert_file.is_none() {
            tracing::warn!("tokens cross the network in clear text: set server.tls_cert_file");
        }
        let tokens = watch::Sender::new(Tokens::new()?);
        let gate = Gate {
            pods: access.kubernetes.as_ref().map(PodTokens::new).transpose()?,
            join_keys: watch::Sender::default(),
            config: access,
            token_folder: None,
            on_loopback,
            patience: server.patience(),
            tokens,
        };
        gate.reload()?;
        Ok(gate)
    }

    /// The same, with an operator's token in the data folder if no other is configured.
    pub fn new(config: &Config) -> Result<Gate> {
        let mut gate = Gate::check(config)?;
        if gate.config.operator_tokens_file.is_none() {
            gate.token_folder = Some(config.server.data_dir.clone());
            gate.reload()?;
        }
        Ok(gate)
    }

    pub fn reload(&self) -> Result<()> {
        let mut tokens = Tokens::new()?;
        for role in [Role::Agent, Role::Reader, Role::Operator] {
            if let Some(path) = self.file(role) {
                tokens.read(role, path)?;
            }
        }
        if let Some(folder) = &self.token_folder {
            let path = folder.join(OPERATOR_TOKEN_FILE);
            let made =
                if path.exists() { Ok(()) } else { tokens::create(folder, OPERATOR_TOKEN_FILE) };
            // A broken disk must not stop detection.
            if let Err(error) = made.and_then(|()| tokens.read(Role::Operator, &path)) {
                tracing::error!("nobody can act, for lack of {}: {error:#}", path.display());
            }
        }
        self.join_keys.send_replace(Arc::new(JoinKeys::read(&self.config)?));
        self.tokens.send_replace(tokens);
        Ok(())
    }

    pub fn join_keys(&self) -> Arc<JoinKeys> {
        self.join_keys.borrow().clone()
    }

    fn holder(&self, token: &str) -> Option<Arc<Holder>> {
        let listed = self.tokens.borrow().holder(token);
        listed.or_else(|| self.join_keys.borrow().holder(token).map(Arc::new))
    }

    /// Lets a request act as an agent, also by its pod's token.
    pub async fn admit_agent(&self, headers: &HeaderMap) -> Result<Option<Arc<Holder>>, Problem> {
        let token = bearer(headers);
        let holder = match (token.and_then(|token| self.holder(token)), &self.pods, token) {
            (None, Some(pods), Some(token)) if may_be_a_pods(token) => {
                Some(pods.holder(token).await?)
            }
            (holder, ..) => holder,
        };
        self.admit_holder(Role::Agent, headers, holder)
    }

    fn file(&self, role: Role) -> Option<&Path> {
        match role {
            Role::Agent => self.config.agent_tokens_file.as_deref(),
            Role::Reader => self.config.reader_tokens_file.as_deref(),
            Role::Operator => self.config.operator_tokens_file.as_deref(),
        }
    }

    /// Where an operator's token is to be had, as the end of a sentence.
    fn operator_hint(&self) -> &'static str {
        match &self.token_folder {
            None => "from the file that the setting access.operator_tokens_file names",
            Some(folder) if folder.join(OPERATOR_TOKEN_FILE).is_file() => {
                "such as operator.token in the analyzer's data folder"
            }
            Some(_) => "and the analyzer has none on disk: see its log",
        }
    }

    /// Lets a request act in `role`, and gives its token's holder if it has one.
    pub fn admit(&self, role: Role, headers: &HeaderMap) -> Result<Option<Arc<Holder>>, Problem> {
        self.admit_holder(role, headers, bearer(headers).and_then(|token| self.holder(token)))
    }

    fn admit_holder(
        &self,
        role: Role,
        headers: &HeaderMap,
        holder: Option<Arc<Holder>>,
    ) -> Result<Option<Arc<Holder>>, Problem> {
        let refuse = |why: &str| Err(Problem::new(StatusCode::FORBIDDEN, why));
        if is_from_another_origin(headers) && !matches!(role, Role::Reader) {
            return refuse("a page from another origin may change nothing");
        }
        let (fits, needed) = match role {
            Role::Agent => (
                matches!(holder.as_deref(), Some(Holder::AnyAgent | Holder::AgentOf { .. })),
                "this needs an agent's token".into(),
            ),
            Role::Reader => (
                matches!(holder.as_deref(), Some(Holder::Reader | Holder::Operator { .. })),
                "this needs a reader's or an operator's token".into(),
            ),
            Role::Operator => (
                matches!(holder.as_deref(), Some(Holder::Operator { .. })),
                format!("this needs an operator's token, {}", self.operator_hint()),
            ),
        };
        let needed: String = match holder.as_deref() {
            None if bearer(headers).is_none() => needed,
            None => format!("the token is wrong, or has been replaced; {needed}"),
            Some(Holder::Reader) => format!("the token is a reader's; {needed}"),
            Some(Holder::Operator { .. }) => format!("the token is an operator's; {needed}"),
            Some(_) => format!("the token is an agent's; {needed}"),
        };
        let open_to_all = match role {
            Role::Agent => !self.config.agents_have_tokens(),
            Role::Reader => self.config.reader_tokens_file.is_none(),
            Role::Operator => false,
        };
        match holder {
            _ if fits => Ok(holder),
            _ if open_to_all && self.is_own_name(headers) => Ok(None),
            _ if open_to_all => {
                refuse("the Host header is not an address, localhost or in access.server_names")
            }
            Some(_) => refuse(&needed),
            None => Err(Problem::new(StatusCode::UNAUTHORIZED, needed)),
        }
    }

    pub async fn read_body(&self, body: Body, most_bytes: usize) -> Result<Bytes, Problem> {
        let unusable = format!("the body is cut short, or has over {most_bytes} bytes");
        tokio::time::timeout(self.patience, axum::body::to_bytes(body, most_bytes))
            .await
            .map_err(|_| {
                Problem::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
            })?
            .map_err(|_| Problem::new(StatusCode::BAD_REQUEST, unusable))
    }

    /// A web site can point its own name at this server (DNS rebinding), but cannot hide that name.
    fn is_own_name(&self, headers: &HeaderMap) -> bool {
        let names = &self.config.server_names;
        let Some(given) = text(headers, header::HOST) else { return true };
        let known = |authority: Authority| {
            let host = authority.host();
            host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || host.eq_ignore_ascii_case("localhost")
                || names.iter().any(|name| name.eq_ignore_ascii_case(host))
        };
        !self.on_loopback && names.is_empty() || given.parse().is_ok_and(known)
    }
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Whom a request's token stands for.
#[derive(Serialize, ToSchema)]
pub struct Me {
    /// `operator`, `reader`, `agent`, `unknown` for a wrong or replaced token, or `null` for none.
    role: Option<&'static str>,
    /// An operator's, if the token file gives one.
    name: Option<String>,
    /// Where an operator's token is to be had.
    operator_token_hint: &'static str,
}

/// Whom the token stands for.
#[utoipa::path(get, path = "/api/v1/me", tag = "access",
    responses((status = 200, description = "Its holder", body = Me)))]
pub async fn me(State(gate): State<Arc<Gate>>, headers: HeaderMap) -> Json<Me> {
    let holder = bearer(&headers).map(|token| gate.holder(token));
    let (role, name) = match holder.as_ref().map(Option::as_deref) {
        None => (None, None),
        Some(None) => (Some("unknown"), None),
        Some(Some(Holder::Operator { name })) => (Some("operator"), name.clone()),
        Some(Some(Holder::Reader)) => (Some("reader"), None),
        Some(Some(_)) => (Some("agent"), None),
    };
    Json(Me { role, name, operator_token_hint: gate.operator_hint() })
}

/// The browser's own word comes first, since a proxy may have rewritten `Host`.
fn is_from_another_origin(headers: &HeaderMap) -> bool {
    match (text(headers, HeaderName::from_static("sec-fetch-site")), text(headers, header::ORIGIN))
    {
        (Some(site), _) => site != "same-origin",
        (None, Some(origin)) => {
            origin.split_once("://").map(|it| it.1) != text(headers, header::HOST)
        }
        (None, None) => false,
    }
}

/// Asks for a reader to look, and an operator for anything else.
pub async fn guard(
    State(gate): State<Arc<Gate>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let role = if request.method().is_safe() { Role::Reader } else { Role::Operator };
    let holder = gate.admit(role, request.headers())?;
    if let Some(Holder::Operator { name: Some(name) }) = holder.as_deref() {
        request.extensions_mut().insert(OperatorName(name.clone()));
    }
    let request = match (role, holder.as_deref()) {
        (Role::Operator, Some(Holder::Operator { name })) => {
            signed(request, name.as_deref(), &gate).await?
        }
        _ => request,
    };
    let mut response = next.run(request).await;
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

/// Reads an order, and puts the name from the token file in place of any that it claims.
async fn signed(request: Request, name: Option<&str>, gate: &Gate) -> Result<Request, Problem> {
    let (mut head, body) = request.into_parts();
    let bad = |why| Problem::new(StatusCode::BAD_REQUEST, why);
    let bytes = gate.read_body(body, MAX_ORDER_BYTES).await?;
    let mut order: Map<String, Value> =
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
            .map_err(|error| bad(format!("the body is not a JSON object: {error}")))?;
    order.extend(name.map(|name| ("by".into(), name.into())));
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(Request::from_parts(head, Value::Object(order).to_string().into()))
}
