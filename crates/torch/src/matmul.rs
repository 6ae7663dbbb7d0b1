//! Products with the frozen weights, which are nearly all of the learner's arithmetic.
//!
//! libtorch sends a float32 product to MKL, which leaves AVX-512 unused on AMD processors. It sends a 1×1
//! convolution, which is the same product, to oneDNN, which does not.

use tch::{Device, Kind, Tensor};

/// `input · weightᵀ`.
pub(crate) fn linear(input: &Tensor, weight: &Tensor) -> Tensor {
    if prefers_convolution(input) {
        rows(&image(input).mkldnn_convolution(&kernel(weight), None::<Tensor>, [0, 0], [1, 1], [1, 1], 1))
    } else {
        input.mm(&weight.tr())
    }
}

/// `input · weight`.
pub(crate) fn linear_transposed(input: &Tensor, weight: &Tensor) -> Tensor {
    if prefers_convolution(input) {
        rows(&image(input).conv_transpose2d(&kernel(weight), None::<Tensor>, [1, 1], [0, 0], [0, 0], 1, [1, 1]))
    } else {
        input.mm(weight)
    }
}

fn prefers_convolution(input: &Tensor) -> bool {
    #[cfg(target_arch = "x86_64")]
    let wide = is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    let wide = false;
    // oneDNN repacks the weights on every call, which a few rows do not repay.
    wide && (input.device(), input.kind()) == (Device::Cpu, Kind::Float)
        && input.size()[0] >= 64
        && tch::utils::has_mkldnn()
        // Each new shape maps memory for its code, and a heap that has grown to the limit leaves none.
        && !crate::memory::ran_out()
}

/// Rows as a channels-last image, one pixel wide. Nothing is copied.
fn image(rows: &Tensor) -> Tensor {
    rows.unsqueeze(1).unsqueeze(0).permute([0, 3, 1, 2])
}

fn rows(image: &Tensor) -> Tensor {
    image.permute([0, 2, 3, 1]).flatten(0, 2)
}

fn kernel(weight: &Tensor) -> Tensor {
    weight.unsqueeze(2).unsqueeze(3)
}
