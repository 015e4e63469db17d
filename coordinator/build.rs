fn main() {
    // `sqlx::migrate!` embeds these, and cannot tell cargo so itself.
    println!("cargo::rerun-if-changed=../migrations");
}
