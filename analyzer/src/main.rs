//! `laggard`: the analyzer, and the commands that talk to it.

use std::process::ExitCode;

/// Reports are many small allocations, and glibc's allocator doubles what ingest costs.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    laggard::main()
}
