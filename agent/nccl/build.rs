//! Links the plugin so that it loads under glibc 2.17, as libnccl does, wherever it is built.
//!
//! A linker binds each function to its newest version, and glibc 2.34 gave new ones to all that
//! moved into libc. The old ones are still there. So the linker is first shown two empty libraries
//! with the old names and versions, which nothing loads.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

const THREADS: &[&str] = &[
    "pthread_attr_getguardsize",
    "pthread_attr_getstack",
    "pthread_attr_setstacksize",
    "pthread_create",
    "pthread_detach",
    "pthread_getattr_np",
    "pthread_getspecific",
    "pthread_join",
    "pthread_key_create",
    "pthread_key_delete",
    "pthread_setspecific",
    "pthread_sigmask",
];
const LOADER: &[&str] = &["dlclose", "dlopen", "dlsym"];
/// Rust does without these if they are absent, but a version would make them required.
const OPTIONAL: &[&str] = &["__cxa_thread_atexit_impl", "gettid", "statx"];

type Outcome = Result<(), Box<dyn Error>>;

fn main() -> Outcome {
    println!("cargo::rerun-if-changed=stat.c");
    let target = |part| env::var(format!("CARGO_CFG_TARGET_{part}"));
    let (first, with_thread_names) = match (&*target("ENV")?, &*target("ARCH")?) {
        ("gnu", "x86_64") => ("GLIBC_2.2.5", "GLIBC_2.12"),
        ("gnu", "aarch64") => ("GLIBC_2.17", "GLIBC_2.17"),
        _ => return Ok(()),
    };
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    let versioned = |names: &[&'static str], version| {
        Vec::from_iter(names.iter().map(|&name| (name, Some(version))))
    };
    let mut threads = versioned(THREADS, first);
    threads.push(("pthread_setname_np", Some(with_thread_names)));
    threads.extend(OPTIONAL.iter().map(|&name| (name, None)));
    empty_library(&folder, "libpthread.so", "0", &threads)?;
    empty_library(&folder, "libdl.so", "2", &versioned(LOADER, first))?;
    println!("cargo::rustc-link-arg-cdylib=-L{}", folder.display());
    for object in cc::Build::new().file("stat.c").try_compile_intermediates()? {
        println!("cargo::rustc-link-arg-cdylib={}", object.display());
    }
    Ok(())
}

/// `functions` are names with their versions, of which equal ones stand together.
fn empty_library(
    folder: &Path,
    name: &str,
    major: &str,
    functions: &[(&str, Option<&str>)],
) -> Outcome {
    let [source, versions] = ["c", "map"].map(|end| folder.join(format!("{name}.{end}")));
    let definitions = functions.iter().map(|(name, _)| format!("void {name}(void) {{}}\n"));
    fs::write(&source, String::from_iter(definitions))?;
    let nodes = functions.chunk_by(|a, b| a.1 == b.1).filter_map(|same| {
        let names = String::from_iter(same.iter().map(|(name, _)| format!(" {name};")));
        Some(format!("{} {{{names} }};\n", same[0].1?))
    });
    fs::write(&versions, String::from_iter(nodes))?;
    let mut compiler = cc::Build::new().try_get_compiler()?.to_command();
    compiler.args(["-shared", "-nostdlib", "-fno-builtin", "-w", "-o"]).arg(folder.join(name));
    compiler.arg(format!("-Wl,-soname,{name}.{major},--version-script,{}", versions.display()));
    let succeeded = compiler.arg(source).status()?.success();
    succeeded.then_some(()).ok_or_else(|| format!("cannot make {name}").into())
}
