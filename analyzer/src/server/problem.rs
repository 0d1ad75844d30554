//! A refusal, as the API gives it.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

/// Why a request failed.
#[derive(Debug, Serialize, ToSchema)]
pub struct Problem {
    #[serde(skip)]
    pub status: StatusCode,
    pub error: String,
}

impl Problem {
    pub fn new(status: StatusCode, error: impl ToString) -> Problem {
        Problem { status, error: error.to_string() }
    }
}

impl From<tokio::task::JoinError> for Problem {
    fn from(_: tokio::task::JoinError) -> Problem {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "the analyzer hit a bug: see its log")
    }
}

impl From<axum::extract::rejection::QueryRejection> for Problem {
    fn from(bad: axum::extract::rejection::QueryRejection) -> Problem {
        Problem::new(bad.status(), bad.body_text())
    }
}

impl From<laggard_cases_core::Error> for Problem {
    fn from(error: laggard_cases_core::Error) -> Problem {
        Problem { error: error.to_string(), status: error.into_response().status() }
    }
}

impl From<serde_json::Error> for Problem {
    fn from(error: serde_json::Error) -> Problem {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
