//! The page's files, all built into the program.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! assets {
    ($($name:literal),*) => { concat!($(include_str!(concat!("../assets/", $name))),*) };
}

/// The scripts that draw a job, on the page and in a file, and then `$name`s.
macro_rules! script {
    ($($name:literal),*) => {
        concat!(
            assets!("dom.js", "tip.js", "format.js", "links.js", "parts.js"),
            assets!("charts.js", "heatmap.js", "job.js", "run.js"),
            assets!($($name),*)
        )
    };
}

const STYLE: &str = assets!("page.css");
const LIVE_SCRIPT: &str = script!(
    "session.js",
    "reads.js",
    "address.js",
    "range.js",
    "orders.js",
    "fleet.js",
    "case.js",
    "history.js",
    "host.js",
    "report.js",
    "routes.js",
    "page.js"
);
const FILE_SCRIPT: &str = script!("file.js");

/// Nothing from elsewhere, no markup made from text, and no frame through which to steal a click.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

/// These hold no data, so they need no token.
pub fn routes() -> Router {
    let files = [
        ("/", "text/html; charset=utf-8", assets!("index.html")),
        ("/assets/page.css", "text/css; charset=utf-8", STYLE),
        ("/assets/page.js", "text/javascript; charset=utf-8", LIVE_SCRIPT),
        ("/assets/icon.svg", "image/svg+xml", assets!("icon.svg")),
    ];
    files.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}

/// Whether a file that begins with these bytes is a page, rather than anyone's data.
pub fn is_page(start: &[u8]) -> bool {
    let start = start.trim_ascii_start().to_ascii_lowercase();
    start.starts_with(b"<!doctype html") || start.starts_with(b"<html")
}

/// The views of these jobs as one file that needs nothing else.
pub fn standalone(jobs: &[impl serde::Serialize]) -> serde_json::Result<String> {
    // With no `<`, a name cannot end the element that holds it. The data goes in last, so that
    // nothing in it is taken for a placeholder.
    let jobs = serde_json::to_string(jobs)?.replace('<', r"\u003c");
    let page =
        assets!("file.html").replacen("{script}", FILE_SCRIPT, 1).replacen("{style}", STYLE, 1);
    Ok(page.replacen("{jobs}", &jobs, 1))
}
