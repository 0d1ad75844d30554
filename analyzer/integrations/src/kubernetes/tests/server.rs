//! A loopback API server with objects in a map, and a controller for one job.

use crate::kubernetes::objects::text;
use crate::kubernetes::suspension::{Field, Patience};
use crate::kubernetes::{Kubernetes, Settings};
use axum::extract::{Query, State};
use axum::http::{Method, StatusCode, Uri};
use axum::{Json, Router};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tempfile::TempDir;

pub const PODS: &str = "/api/v1/namespaces/ml/pods";

#[derive(Default)]
pub struct World {
    pub objects: BTreeMap<String, Value>,
    /// The object and field that stop the job, and what its pods are made from.
    pub switch: Option<(String, Field)>,
    pub template: Value,
    /// Whether the pods of a suspended job linger, and when they were due to be gone.
    pub pods_due: Option<&'static str>,
    /// How often the job's pods have been made, and the taints on all nodes the last time.
    pub starts: usize,
    pub taints_at_start: BTreeMap<String, Value>,
    /// From this request on, the server answers 500.
    pub fails_from: Option<usize>,
    /// The patch that it failed first, which it may yet apply.
    pub unanswered: Option<(String, Value)>,
    pub requests: usize,
    /// Whether it drops fields from a patch, as an old schema does.
    pub prunes: bool,
}

pub fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return target.clone_from(patch) };
    for (key, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(target)) => drop(target.remove(key)),
            (Value::Null, None) => {}
            _ => merge(&mut target[key], value),
        }
    }
}

impl World {
    pub fn put(&mut self, path: &str, mut object: Value) {
        let name = path.rsplit('/').next().unwrap();
        let metadata =
            json!({"name": name, "namespace": "ml", "uid": name, "resourceVersion": "0"});
        merge(&mut object, &json!({"metadata": metadata}));
        self.objects.insert(path.into(), object);
    }

    pub fn patch(&mut self, path: &str, patch: &Value) -> StatusCode {
        let Some(object) = self.objects.get_mut(path) else { return StatusCode::NOT_FOUND };
        let version = object["metadata"]["resourceVersion"].clone();
        if patch["metadata"].get("resourceVersion").is_some_and(|it| *it != version) {
            return StatusCode::CONFLICT;
        }
        merge(object, patch);
        object["metadata"]["resourceVersion"] = format!("{}1", text(&version)).into();
        self.reconcile();
        StatusCode::OK
    }

    pub fn is_suspended(&self) -> bool {
        let (path, field) = self.switch.as_ref().unwrap();
        field.is_suspended(&self.objects[path])
    }

    /// Stops the job's pods, or puts two on the first nodes that have no taint.
    pub fn reconcile(&mut self) {
        let is_pod = |path: &str| path.starts_with(&format!("{PODS}/rank-"));
        if self.switch.is_some() && self.is_suspended() {
            self.objects.retain(|path, _| !is_pod(path) || self.pods_due.is_some());
            for (_, pod) in self.objects.iter_mut().filter(|(path, _)| is_pod(path)) {
                pod["metadata"]["deletionTimestamp"] = self.pods_due.into();
            }
        } else if !self.objects.keys().any(|path| is_pod(path)) {
            self.starts += 1;
            let nodes = self.objects.iter().filter(|(path, _)| path.starts_with("/api/v1/nodes/"));
            self.taints_at_start = nodes
                .map(|(_, it)| (text(&it["metadata"]["name"]).into(), it["spec"]["taints"].clone()))
                .collect();
            let taints = self.taints_at_start.clone().into_iter();
            for (node, _) in taints.filter(|(_, taints)| taints[0].is_null()).take(2) {
                let mut pod = self.template.clone();
                pod["spec"]["nodeName"] = node.clone().into();
                self.put(&format!("{PODS}/rank-{node}-{}", self.starts), pod);
            }
        }
    }

    fn list(&self, path: &str, query: &HashMap<String, String>) -> Value {
        let prefix = format!("{}/", if path == "/api/v1/pods" { PODS } else { path });
        let option = |name: &str| query.get(name).map_or("", String::as_str);
        let node = option("fieldSelector").strip_prefix("spec.nodeName=");
        let node = node.and_then(|fields| fields.split(',').next());
        let selector = option("labelSelector");
        let is_selected = |object: &Value| {
            let labels = &object["metadata"]["labels"];
            node.is_none_or(|node| object["spec"]["nodeName"] == node)
                && match selector.split_once('=') {
                    Some((key, value)) => labels[key] == value,
                    None => selector.is_empty() || labels[selector].is_string(),
                }
        };
        let found =
            self.objects.iter().filter(|(path, it)| path.starts_with(&prefix) && is_selected(it));
        json!({"items": found.map(|(_, object)| object).collect::<Vec<_>>(), "metadata": {}})
    }
}

async fn answer(
    State(world): State<Arc<Mutex<World>>>,
    Query(query): Query<HashMap<String, String>>,
    method: Method,
    uri: Uri,
    body: String,
) -> (StatusCode, Json<Value>) {
    let (world, path) = (&mut *world.lock().unwrap(), uri.path());
    let patch: Value = serde_json::from_str(&body).unwrap_or_default();
    world.requests += 1;
    if world.fails_from.is_some_and(|first| world.requests >= first) {
        if method == Method::PATCH && world.fails_from == Some(world.requests) {
            world.unanswered = Some((path.into(), patch));
        }
        return (StatusCode::INTERNAL_SERVER_ERROR, Json(json!({})));
    }
    if query.contains_key("limit") {
        return (StatusCode::OK, Json(world.list(path, &query)));
    }
    let is_dry_run = query.contains_key("dryRun");
    let path = path.trim_end_matches("/status");
    // Conditions are merged by type, which only the real server is tested with.
    let is_write = method == Method::PATCH && !is_dry_run && patch.get("status").is_none();
    let status = if is_write { world.patch(path, &patch) } else { StatusCode::OK };
    let Some(mut object) = world.objects.get(path).cloned() else {
        return (StatusCode::NOT_FOUND, Json(json!({})));
    };
    if is_dry_run && !world.prunes {
        merge(&mut object, &patch);
    }
    (status, Json(object))
}

pub struct Server {
    world: Arc<Mutex<World>>,
    pub scheduler: Kubernetes,
    _credentials: TempDir,
}

impl Server {
    pub async fn start(world: World) -> Self {
        let world = Arc::new(Mutex::new(world));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = Router::new().fallback(answer).with_state(world.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        let credentials = TempDir::new().unwrap();
        std::fs::write(credentials.path().join("token"), "token").unwrap();
        let credentials_dir = credentials.path().into();
        let mut scheduler =
            Kubernetes::new(&Settings { url, credentials_dir, ..Settings::default() }).unwrap();
        let (poll, wait) = (Duration::from_millis(1), Duration::from_millis(20));
        scheduler.patience = Patience { poll, stop: wait, start: wait };
        Server { world, scheduler, _credentials: credentials }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }
}
