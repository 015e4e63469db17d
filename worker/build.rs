//! Lets the worker find the libtorch that it was built with, with no variable set. LD_LIBRARY_PATH comes first.

fn main() {
    let libraries =
        std::env::var("DEP_PREFIXLAB_ENGINE_LIBRARIES").expect("the engine's build script says where libtorch is");
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{libraries}");
}
