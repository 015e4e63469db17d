//! The two stand-ins for a GPU, which `make stand-ins` builds from `tests/gpu`.

use crate::{Project, binary};
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

pub fn stand_in(name: &str) -> PathBuf {
    binary(&format!("stand-ins/{name}"))
}

fn folder_of(library: &str) -> String {
    stand_in(library).parent().unwrap().display().to_string()
}

impl Project {
    /// Gives the project one GPU made of the CPU. Its numbers are real.
    pub fn with_computing_gpu(mut self) -> Project {
        let libraries = folder_of("computing/libtorch_cuda.so");
        self.variables.extend([("LD_LIBRARY_PATH", libraries), ("CUDA_VISIBLE_DEVICES", "0".into())]);
        self
    }

    /// Gives it one GPU that only counts, under the real libtorch. `in_mig` makes that a MIG slice.
    pub fn with_counting_gpu(mut self, in_mig: bool) -> Project {
        let peer = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/peer/lib");
        let python = fs::read_dir(peer).expect("run these tests with `make check-gpu`").next().unwrap().unwrap().path();
        let torch = python.join("site-packages/torch/lib").display().to_string();
        let libraries = if in_mig { format!("{}:{torch}", folder_of("mig/libnvidia-ml.so.1")) } else { torch };
        self.variables.extend([
            ("LD_PRELOAD", stand_in("counting/libcuda.so.1").display().to_string()),
            ("LD_LIBRARY_PATH", libraries),
            ("CUDA_VISIBLE_DEVICES", "0".into()),
            ("NULL_CUDA_LOG", self.path("counts").display().to_string()),
            // Downloads are zeros, but a collection must find correct rows.
            ("NULL_CUDA_DOUBLE", "100".into()),
        ]);
        self
    }

    /// Takes what the counting runtime has logged.
    pub fn take_counts(&self) -> String {
        let files = fs::read_dir(self.path("")).unwrap().map(|entry| entry.unwrap().path());
        let logs = files.filter(|path| path.file_stem().is_some_and(|stem| stem == "counts"));
        logs.map(|log| (fs::read_to_string(&log).unwrap(), fs::remove_file(log).unwrap()).0).collect()
    }
}

/// What the host asked of the GPU between two of its waits.
#[derive(Debug)]
pub struct Stretch(HashMap<String, f64>);

impl Stretch {
    pub fn all(log: &str) -> Vec<Stretch> {
        let counts = |line: &str| {
            let pairs = line.split(' ').filter_map(|pair| pair.split_once('='));
            Stretch(pairs.map(|(name, count)| (name.into(), count.parse().unwrap())).collect())
        };
        log.lines().filter(|line| line.starts_with("wait ")).map(counts).collect()
    }

    pub fn count(&self, name: &str) -> usize {
        self.0[name] as usize
    }

    /// Kernels, products, and copies and fills on the device.
    pub fn launches(&self) -> usize {
        self.count("kernels") + self.count("gemms") + self.count("sets")
    }

    /// Those, and the uploads and the graphs.
    pub fn calls(&self) -> usize {
        self.launches() + self.count("uploads") + self.count("graphs")
    }
}
