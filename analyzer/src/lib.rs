//! The routes and the commands of cases, for `laggard` and for programs that embed them.

pub mod cases {
    pub use laggard_cases_front::{api, cli};
}
