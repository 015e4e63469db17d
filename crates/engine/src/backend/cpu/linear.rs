//! Products through oneDNN, with each weight laid out once for each direction.

use crate::backend::{Backend, Reference};
use crate::bridge::{self, is_differentiated, with_backward};
use crate::layers::Linear;
use prefixlab_devices::cpu_has_fast_bf16;
use tch::{Kind, Tensor};

/// oneDNN refuses bf16 on older CPUs, so there the weight stays plain.
pub fn lay_out(weight: Tensor, bias: Option<Tensor>) -> Linear {
    let is_refused = weight.kind() == Kind::BFloat16 && !cpu_has_fast_bf16();
    Linear::new(if is_refused { weight } else { bridge::pack_weight(&weight.contiguous()) }, bias)
}

pub fn transpose(layer: &Linear) -> Option<&Tensor> {
    let laid_out = || bridge::pack_weight(&layer.weight.to_dense(None, false).tr().contiguous());
    layer.weight.is_mkldnn().then(|| layer.transpose.get_or_init(laid_out))
}

pub fn apply(layer: &Linear, x: &Tensor) -> Tensor {
    if !layer.weight.is_mkldnn() {
        return Reference.linear(layer, x);
    }
    let y = bridge::linear(x, &layer.weight, layer.bias.as_ref());
    let Some(transpose) = is_differentiated(x).then(|| transpose(layer)).flatten().map(Tensor::shallow_clone) else {
        return y;
    };
    with_backward(y, [x], move |gradient| {
        [bridge::linear(&gradient.to_kind(transpose.kind()), &transpose, None).to_kind(gradient.kind())]
    })
}
