//! A step is staged on the host, and then touches only the device.
//!
//! Everything that differs from one step to the next goes through a [`Stage`]. Under a back end that replays graphs it
//! lands in buffers that last, so a step with the shapes of an earlier one is that step's kernels on new numbers.

use crate::bridge::{gpu, graph::Graph};
use std::{collections::HashMap, rc::Rc};
use tch::{Device, Kind, Tensor, kind::Element};

/// A shape's first step launches its kernels one by one, and its second is captured.
pub const RUNS_BEFORE_REPLAY: usize = 2;
/// A graph holds some of the GPU's memory, so past this many shapes all are forgotten.
const MOST_SHAPES: usize = 96;

/// The graphs of one kind of step, and the buffers that they read.
pub struct Graphs {
    device: Device,
    replays: bool,
    /// One for each tensor that a step stages, in order.
    buffers: Vec<Tensor>,
    /// A shape that has come only once has no graph yet.
    by_shape: HashMap<Vec<usize>, Option<Rc<Graph>>>,
}

impl Graphs {
    pub fn new(device: Device, replays: bool) -> Graphs {
        Graphs { device, replays, buffers: Vec::new(), by_shape: HashMap::new() }
    }

    /// Starts a step. One that is not `worth_a_graph` launches its kernels one by one.
    pub fn stage(&mut self, worth_a_graph: bool) -> Stage<'_> {
        let (device, is_replayed) = (self.device, worth_a_graph && self.replays);
        Stage { graphs: is_replayed.then_some(self), ..Stage::once(device) }
    }

    /// Room for `like` in buffer `index`, which grows by doubling so that it seldom moves.
    fn room(&mut self, index: usize, like: &Tensor) -> Tensor {
        let bytes = like.numel() * like.kind().elt_size_in_bytes();
        if self.buffers.get(index).is_none_or(|buffer| buffer.numel() < bytes) {
            let buffer = Tensor::empty([bytes.next_power_of_two().max(1 << 16) as i64], (Kind::Uint8, self.device));
            match self.buffers.get_mut(index) {
                Some(smaller) => *smaller = buffer,
                None => self.buffers.push(buffer),
            }
        }
        self.buffers[index].narrow(0, 0, bytes as i64).view_dtype(like.kind()).view(&*like.size()).detach()
    }
}

pub struct Stage<'a> {
    device: Device,
    graphs: Option<&'a mut Graphs>,
    tensors: usize,
    /// All that a graph of this step would have built in: addresses, sizes and constants.
    shape: Vec<usize>,
}

impl Stage<'_> {
    /// For a pass that is not repeated.
    pub fn once(device: Device) -> Stage<'static> {
        Stage { device, graphs: None, tensors: 0, shape: Vec::new() }
    }

    /// Copies numbers to the device, without waiting for its queue.
    pub fn put<T: Element>(&mut self, values: &[T], shape: &[usize]) -> Tensor {
        self.hold(Tensor::from_slice(values).view(&*shape.iter().map(|&size| size as i64).collect::<Vec<_>>()))
    }

    /// Puts a tensor that was made for this step on the device, where a graph will find it.
    pub fn hold(&mut self, tensor: Tensor) -> Tensor {
        let Some(graphs) = &mut self.graphs else { return tensor.to_device_(self.device, tensor.kind(), true, false) };
        let held = graphs.room(self.tensors, &tensor);
        gpu::copy_without_waiting(&held, &tensor);
        self.tensors += 1;
        self.shape.extend([held.data_ptr() as usize, held.kind() as usize, held.dim()]);
        self.shape.extend(held.size().into_iter().map(|size| size as usize));
        held
    }

    /// Declares a host number that the step's kernels depend on.
    pub fn constant(&mut self, value: usize) -> usize {
        self.shape.push(value);
        value
    }

    /// Runs the step, which may be done several times.
    ///
    /// `body` may be replaced by a replay of an earlier one. So it must read nothing but what was staged and what is the
    /// same for as long as the [`Graphs`] live, and it must leave its results in such tensors.
    pub fn run(&mut self, body: impl FnOnce()) {
        let Some(graphs) = &mut self.graphs else { return body() };
        match graphs.by_shape.get(&self.shape) {
            Some(Some(graph)) => graph.replay(),
            Some(None) => {
                let graph = Graph::capture(body);
                graph.replay();
                graphs.by_shape.insert(self.shape.clone(), Some(graph));
            }
            None => {
                if graphs.by_shape.len() == MOST_SHAPES {
                    gpu::synchronize(graphs.device);
                    graphs.by_shape.clear();
                }
                // The first run also loads the kernels and makes cuBLAS's plans, which a capture must not hold.
                body();
                graphs.by_shape.insert(self.shape.clone(), None);
            }
        }
        gpu::keep_pace(self.device);
    }
}
