//! Compiles the C++ bridge against the libtorch that `LIBTORCH` names.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=src/kernels/bridge.cpp");
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let libtorch =
        PathBuf::from(std::env::var_os("LIBTORCH").expect("LIBTORCH must name libtorch; `make build` installs it"));
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(1)
        .flag("-fopenmp")
        .flag("-isystem")
        .flag(libtorch.join("include"))
        .file("src/kernels/bridge.cpp")
        .compile("bridge");
    println!("cargo::rustc-link-lib=dylib:+verbatim=libgomp.so.1");

    let libraries = libtorch.join("lib");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", libraries.display());
    // The worker's build script reads this as DEP_PREFIXLAB_ENGINE_LIBRARIES.
    println!("cargo::metadata=libraries={}", libraries.display());
}
