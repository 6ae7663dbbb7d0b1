//! Floating-point tensors in safetensors files, read one at a time.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use half::{bf16, f16};
use safetensors::{Dtype, tensor::Metadata};

use crate::ModelError;

/// How a tensor's numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

impl Precision {
    pub(crate) fn of(dtype: Dtype) -> Option<Self> {
        [Self::F32, Self::F16, Self::Bf16].into_iter().find(|precision| precision.dtype() == dtype)
    }

    pub(crate) fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::F16 => Dtype::F16,
            Self::Bf16 => Dtype::BF16,
        }
    }

    /// Bytes a number.
    pub fn size(self) -> usize {
        self.dtype().bitsize() / 8
    }

    /// Converts little-endian `bytes` into `out`.
    pub fn widen(self, bytes: &[u8], out: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, bytes)| *out = convert(*bytes));
        }
        match self {
            Self::F32 => each(bytes, out, f32::from_le_bytes),
            Self::F16 => each(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::Bf16 => each(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        }
    }
}

/// A tensor's numbers as they were stored, row-major.
#[derive(Debug)]
pub struct TensorData {
    /// The type of each number.
    pub precision: Precision,
    /// The numbers, little-endian.
    pub bytes: Vec<u8>,
}

impl TensorData {
    /// The numbers in float32.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.bytes.len() / self.precision.size()];
        self.precision.widen(&self.bytes, &mut values);
        values
    }
}

/// An open safetensors file. It is read rather than mapped, so a tensor's memory is freed once it is converted.
#[derive(Debug)]
pub struct TensorFile {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    pub(crate) header: Metadata,
    pub(crate) data_start: usize,
}

impl TensorFile {
    /// Opens `path` and checks that it is whole.
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let open = || -> io::Result<Self> {
            let file = File::open(path)?;
            let size = file.metadata()?.len();
            let damaged = || io::Error::other("the file is cut short, or is not in the safetensors format");
            let mut length = [0; 8];
            file.read_exact_at(&mut length, 0).map_err(|_| damaged())?;
            let length = u64::from_le_bytes(length);
            if length > size.min(100 << 20) {
                return Err(damaged());
            }
            let mut header = vec![0; length as usize];
            file.read_exact_at(&mut header, 8).map_err(|_| damaged())?;
            let header: Metadata = serde_json::from_slice(&header).map_err(|_| damaged())?;
            let data_start = 8 + length as usize;
            if data_start.checked_add(header.data_len()) != Some(size as usize) {
                return Err(damaged());
            }
            Ok(Self { path: path.to_owned(), file, header, data_start })
        };
        open().map_err(|error| ModelError::new(path, error))
    }

    /// Whether the file holds a tensor called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    /// Reads the tensor `name`, which must have `shape`.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<TensorData, ModelError> {
        let (precision, range) = self.locate_floats(name, shape)?;
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, range.start as u64).map_err(|error| ModelError::new(&self.path, error))?;
        Ok(TensorData { precision, bytes })
    }

    pub(crate) fn locate_floats(&self, name: &str, shape: &[usize]) -> Result<(Precision, ByteRange), ModelError> {
        let (dtype, range) = self.locate(name, shape)?;
        let problem = || format!("{name} holds {dtype} numbers, not float32, float16 or bfloat16");
        Ok((Precision::of(dtype).ok_or_else(|| ModelError::new(&self.path, problem()))?, range))
    }

    pub(crate) fn locate(&self, name: &str, shape: &[usize]) -> Result<(Dtype, ByteRange), ModelError> {
        match self.header.info(name) {
            None => Err(ModelError::new(&self.path, format!("there is no tensor {name}"))),
            Some(info) if info.shape != shape => Err(ModelError::new(
                &self.path,
                format!("{name} has shape {:?}, but should have {shape:?}", info.shape),
            )),
            Some(info) => {
                Ok((info.dtype, self.data_start + info.data_offsets.0..self.data_start + info.data_offsets.1))
            }
        }
    }
}

pub(crate) type ByteRange = std::ops::Range<usize>;
