//! Lets the worker find libtorch with no variable set: beside it in a wheel, or else where it was built.
//! LD_LIBRARY_PATH comes first.

fn main() {
    let libraries =
        std::env::var("DEP_PREFIXLAB_ENGINE_LIBRARIES").expect("the engine's build script says where libtorch is");
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,$ORIGIN/../../torch/lib:{libraries}");
}
