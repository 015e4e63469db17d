//! Compiles the C++ bridge, and the library for CUDA graphs, against the libtorch that `LIBTORCH` names.

use std::path::{Path, PathBuf};

fn main() {
    for source in ["src/bridge/guarded.h", "src/bridge/bridge.cpp", "src/bridge/graph.cpp"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let libtorch = folder("LIBTORCH");
    let mut compiler = cc::Build::new();
    compiler.cpp(true).std("c++17").opt_level(1).flag("-isystem").flag(libtorch.join("include"));
    build_graph_library(&compiler, &folder("CUDA_HEADERS"));
    compiler.flag("-fopenmp").file("src/bridge/bridge.cpp").compile("bridge");
    println!("cargo::rustc-link-lib=dylib:+verbatim=libgomp.so.1");

    let libraries = libtorch.join("lib");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", libraries.display());
    // The worker's build script reads this as DEP_PREFIXLAB_ENGINE_LIBRARIES.
    println!("cargo::metadata=libraries={}", libraries.display());
}

/// It is linked against nothing: libtorch is loaded before it is.
fn build_graph_library(compiler: &cc::Build, cuda_headers: &Path) {
    let mut command = compiler.get_compiler().to_command();
    command.arg("-isystem").arg(cuda_headers).args(["-shared", "-s", "src/bridge/graph.cpp", "-o"]);
    let status = command.arg(folder("OUT_DIR").join("libgraph.so")).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "graph.cpp does not compile; `make build` installs its headers"
    );
}

fn folder(variable: &str) -> PathBuf {
    println!("cargo::rerun-if-env-changed={variable}");
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} must name a folder; build with `make build`"))
        .into()
}
