//! The learner's activations, and the views of a matrix that multiply them.

use std::ops::{AddAssign, Deref, DerefMut, Range};

use crate::{LANES, storage::Storage};

/// The most tokens in a [`Strip`]: as many as a tile of the widest kernel, and as the bits of a mask.
pub const STRIP_TOKENS: usize = 64;

/// A float32 matrix whose rows are padded to whole vectors. As activations, it has a row for each feature and a column
/// for each of a few tokens. A product then reads the weights one number at a time, wherever they lie, so nothing is
/// ever packed; and a norm or a softmax never sums across a vector. The padding may hold anything.
#[derive(Debug, Default)]
pub struct Strip {
    storage: Storage,
    rows: usize,
    columns: usize,
}

impl Strip {
    /// It holds any numbers, for a caller that writes them all.
    pub fn unwritten(rows: usize, columns: usize) -> Self {
        Self { storage: Storage::new(rows * columns.div_ceil(LANES)), rows, columns }
    }

    /// Its padding is zero too.
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let mut strip = Self::unwritten(rows, columns);
        strip.fill(0.0);
        strip
    }

    /// Zeros in `rows` rows, for the same tokens.
    pub fn blank(&self, rows: usize) -> Self {
        Self::zeros(rows, self.columns)
    }

    /// The same, [unwritten](Self::unwritten).
    pub fn room(&self, rows: usize) -> Self {
        Self::unwritten(rows, self.columns)
    }

    /// A copy of `source`.
    pub fn of(source: View) -> Self {
        let mut strip = Self::zeros(source.rows, source.columns);
        strip.add(0, source);
        strip
    }

    /// How many rows it has.
    pub fn height(&self) -> usize {
        self.rows
    }

    /// The distance between rows.
    pub fn width(&self) -> usize {
        self.columns.next_multiple_of(LANES)
    }

    /// Some rows, with their padding.
    pub fn rows(&self, rows: Range<usize>) -> &[f32] {
        &self[rows.start * self.width()..rows.end * self.width()]
    }

    /// The same, to be written.
    pub fn rows_mut(&mut self, rows: Range<usize>) -> &mut [f32] {
        let width = self.width();
        &mut self[rows.start * width..rows.end * width]
    }

    /// All of it but the padding.
    pub fn view(&self) -> View<'_> {
        View { values: self, rows: self.rows, columns: self.columns, steps: [self.width(), 1] }
    }

    /// Adds `source` to the rows from `first` on.
    pub fn add(&mut self, first: usize, source: View) {
        let width = self.width();
        source.add_to(self.rows_mut(first..first + source.rows), width);
    }

    /// Adds a number to each row.
    pub fn add_bias(&mut self, bias: &[f32]) {
        let width = self.width();
        self.chunks_mut(width).zip(bias).for_each(|(row, bias)| row.iter_mut().for_each(|value| *value += bias));
    }

    /// Multiplies every element.
    pub fn scale(&mut self, factor: f32) {
        self.iter_mut().for_each(|value| *value *= factor);
    }
}

impl AddAssign<&Self> for Strip {
    fn add_assign(&mut self, other: &Self) {
        assert_eq!((self.rows, self.columns), (other.rows, other.columns));
        self.iter_mut().zip(other.iter()).for_each(|(sum, value)| *sum += value);
    }
}

impl Deref for Strip {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        self.storage.floats()
    }
}

impl DerefMut for Strip {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        self.storage.floats_mut()
    }
}

/// A matrix in someone else's memory, which can be cut or transposed without moving it.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// It holds every element; the kernels rely on that.
    pub(crate) values: &'a [f32],
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// To the next row, and to the next column.
    pub(crate) steps: [usize; 2],
}

impl<'a> View<'a> {
    /// `values` as rows of `columns` each.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, rows: values.len() / columns, columns, steps: [columns, 1] }
    }

    /// How many rows it has.
    pub fn height(self) -> usize {
        self.rows
    }

    /// Its transpose.
    #[must_use]
    pub fn t(self) -> Self {
        Self { rows: self.columns, columns: self.rows, steps: [self.steps[1], self.steps[0]], ..self }
    }

    /// Some of its rows.
    #[must_use]
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.rows);
        Self { values: &self.values[rows.start * self.steps[0]..], rows: rows.len(), ..self }
    }

    /// Some of its columns.
    #[must_use]
    pub fn columns(self, columns: Range<usize>) -> Self {
        self.t().rows(columns).t()
    }

    /// Adds it to `out`, whose rows are `stride` apart.
    pub fn add_to(self, out: &mut [f32], stride: usize) {
        // A few columns at a time, so that a transpose uses each cache line while it has it.
        let band = if self.steps[1] == 1 { self.columns.max(1) } else { LANES };
        for left in (0..self.columns).step_by(band) {
            for row in 0..self.rows {
                let out = &mut out[row * stride + left..][..band.min(self.columns - left)];
                let source = &self.values[row * self.steps[0] + left * self.steps[1]..];
                if self.steps[1] == 1 {
                    out.iter_mut().zip(source).for_each(|(out, value)| *out += value);
                } else {
                    out.iter_mut().enumerate().for_each(|(index, out)| *out += source[index * self.steps[1]]);
                }
            }
        }
    }
}
