//! Moving numbers to and from libtorch, and taking gradients.

use prefixlab_core::precision::Precision;
use prefixlab_models::tensor_file::Array;
use tch::{Device, Kind, Tensor, kind::Element};

pub fn kind(precision: Precision) -> Kind {
    match precision {
        Precision::F32 => Kind::Float,
        Precision::Bf16 => Kind::BFloat16,
    }
}

/// Copies to the device without waiting for its queue.
pub fn upload<T: Element>(values: &[T], device: Device) -> Tensor {
    Tensor::from_slice(values).to_device_(device, T::KIND, true, false)
}

pub fn download<T: Element + Copy>(tensor: &Tensor) -> Vec<T> {
    let flat = tensor.detach().to_device(Device::Cpu).to_kind(T::KIND).contiguous();
    let mut values = vec![T::ZERO; flat.numel()];
    flat.copy_data(&mut values, flat.numel());
    values
}

/// The rows of `tensor` at `indices`. Unlike `index_select`, its gradient on a GPU is summed in a fixed order.
pub fn pick(tensor: &Tensor, indices: &Tensor) -> Tensor {
    tensor.index(&[Some(indices)])
}

pub fn to_array(tensor: &Tensor) -> Array {
    Array { shape: tensor.size().iter().map(|&size| size as usize).collect(), values: download(tensor) }
}

pub fn from_array(array: &Array, device: Device) -> Tensor {
    upload(&array.values, device).view(&*array.shape.iter().map(|&size| size as i64).collect::<Vec<_>>())
}

/// The gradients of a scalar at `inputs`.
pub fn gradients(of: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    Tensor::run_backward(&[of], inputs, false, false)
}

pub fn gradient(of: &Tensor, input: &Tensor) -> Tensor {
    gradients(of, &[input]).swap_remove(0)
}

/// Drawn on the host, so that a seed gives the same on every device.
pub fn gaussian_like(other: &Tensor, random: &mut prefixlab_core::random::Stream) -> Tensor {
    let values: Vec<f32> =
        (0..other.numel()).map(|_| rand::RngExt::sample(random, rand_distr::StandardNormal)).collect();
    upload(&values, other.device()).view_as(other)
}
