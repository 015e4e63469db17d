//! The kernels of a step, recorded once and then launched in one call.

use super::{Failure, check};
use anyhow::Result;
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};
use std::cell::RefCell;
use std::ffi::c_void;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::LazyLock;

/// `graph.cpp`. The worker carries it, so that it stays one file that can be copied to a GPU's machine.
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libgraph.so"));

type Handle = *mut c_void;
type Method = unsafe extern "C" fn(Handle) -> Failure;

struct Calls {
    begin: unsafe extern "C" fn(Handle, *mut Handle) -> Failure,
    end: Method,
    replay: Method,
    free: Method,
}

static CALLS: LazyLock<Result<Calls>> = LazyLock::new(|| {
    let mut file = std::fs::File::from(memfd_create("libgraph.so", MemfdFlags::CLOEXEC)?);
    file.write_all(LIBRARY)?;
    // SAFETY: the library is ours and has no initialisers, the signatures are those of `graph.cpp`, and it stays loaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new(format!("/proc/self/fd/{}", file.into_raw_fd()))?));
        Ok(Calls {
            begin: *library.get(b"pl_graph_begin")?,
            end: *library.get(b"pl_graph_end")?,
            replay: *library.get(b"pl_graph_replay")?,
            free: *library.get(b"pl_graph_free")?,
        })
    }
});

/// Like tch's own methods, this panics on what libtorch cannot do.
fn calls() -> &'static Calls {
    CALLS.as_ref().unwrap_or_else(|error| panic!("this libtorch has no CUDA graphs: {error}"))
}

thread_local! {
    /// All graphs share their scratch memory with this one, which keeps that pool alive. A pool that died with one
    /// shard's graphs would stay reserved, and the next shard's capture could neither use it nor free it.
    static FIRST: RefCell<Option<Rc<Graph>>> = const { RefCell::new(None) };
}

pub struct Graph(Handle);

impl Graph {
    /// Records the kernels of `body`, and runs none. What `body` allocates is scratch, which any other graph may overwrite.
    pub fn capture(body: impl FnOnce()) -> Rc<Graph> {
        let (mut handle, sibling) =
            (null_mut(), FIRST.with_borrow(|first| first.as_ref().map_or(null_mut(), |it| it.0)));
        // SAFETY: the sibling is a live graph or null, and the other pointer is to a live local.
        check(unsafe { (calls().begin)(sibling, &mut handle) });
        let recorded = catch_unwind(AssertUnwindSafe(body));
        // SAFETY: the graph is live. A stream that was left capturing would refuse all later work.
        check(unsafe { (calls().end)(handle) });
        let graph = Rc::new(Graph(handle));
        recorded.unwrap_or_else(|panic| resume_unwind(panic));
        FIRST.set(FIRST.take().or_else(|| Some(graph.clone())));
        graph
    }

    /// Lets the pool of scratch memory end with the graphs that are now in use.
    pub fn release_pool() {
        FIRST.take();
    }

    pub fn replay(&self) {
        // SAFETY: the graph is live.
        check(unsafe { (calls().replay)(self.0) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is live, and is not used again.
        unsafe { (calls().free)(self.0) };
    }
}
