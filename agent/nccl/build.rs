fn main() {
    // NCCL closes the library with its last communicator, but the ring and its thread live on.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
