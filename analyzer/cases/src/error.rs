//! Why a request was not met.

/// The failure of a call on [`crate::Cases`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there is no case {0}")]
    NotFound(i64),
    /// The request makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// It cannot be met as things stand.
    #[error("{0}")]
    Conflict(String),
    /// Others have its turn. The store is sound.
    #[error("{0}")]
    Busy(String),
    #[error("the store cannot be used: {0}")]
    Store(String),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Error::Store(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Error::Store(format!("a record is damaged: {error}"))
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Error {
    fn into_response(self) -> axum::response::Response {
        use axum::http::StatusCode;
        let status = match self {
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::Busy(_) | Error::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, axum::Json(serde_json::json!({"error": self.to_string()}))).into_response()
    }
}
