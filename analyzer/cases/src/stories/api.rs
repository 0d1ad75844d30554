//! The routes, over HTTP.

use super::*;
use crate::api;
use serde_json::{Value, json};

/// Serves on loopback until the test ends, and gives the URL.
pub async fn serve(router: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

async fn ask(url: &str, path: &str, body: Option<String>) -> (u16, Value) {
    let url: reqwest::Url = format!("{url}{path}").parse().unwrap();
    let client = crate::http::client(&url, std::time::Duration::from_secs(60)).build().unwrap();
    let request = body.map_or(client.get(url.clone()), |body| client.post(url).body(body));
    let reply = crate::http::send("the API", request).await.unwrap();
    (reply.status.as_u16(), serde_json::from_slice(&reply.body).unwrap_or_default())
}

#[tokio::test]
async fn every_documented_route_is_in_the_one_router_that_its_method_calls_for() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(20).await;
    let reading = serve(api::reading(story.cases.clone())).await;
    let actions = serve(api::actions(story.cases.clone())).await;
    for (path, item) in api::openapi().paths.paths {
        let (path, body) =
            (path.replace("{id}", "1"), item.post.map(|_| json!({"host": "x"}).to_string()));
        let (right, wrong) =
            if body.is_some() { (&actions, &reading) } else { (&reading, &actions) };
        assert_eq!(ask(wrong, &path, body.clone()).await.0, 404, "{path}");
        let (status, answer) = ask(right, &path, body).await;
        assert!(matches!(status, 200 | 409) && answer.is_object(), "{path}: {status} {answer}");
    }
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_cause() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(20).await;
    let url =
        serve(api::reading(story.cases.clone()).merge(api::actions(story.cases.clone()))).await;
    for (path, body, status, cause) in [
        ("cases/9", None, 404, "there is no case 9"),
        ("cases/x", None, 400, "`x`"),
        ("cases?hots=n1", None, 400, "hots"),
        ("cases/1/approve", Some(String::new()), 409, "no test has confirmed it"),
        ("cases/1/dismiss", Some("[".into()), 400, "EOF"),
        ("cases/1/dismiss", Some(json!({"by": "x".repeat(300)}).to_string()), 400, "255 bytes"),
        ("holds", Some("{}".into()), 400, "missing field `host`"),
        ("holds/release", Some(json!({"host": "n1"}).to_string()), 409, "n1 is not held"),
    ] {
        let answer = ask(&url, &format!("/api/v1/{path}"), body).await;
        assert_eq!(answer.0, status, "{path}");
        assert_says(&answer.1["error"], cause);
    }
    assert_eq!(story.case().await.state, State::Suspected);
}
