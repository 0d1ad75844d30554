//! Cases, the migration test, schedulers and filing.
