//! Every kernel, on every instruction set that this CPU has, against an obvious loop in float64.

use std::ops::Range;

use half::{bf16, f16};
use proptest::{collection::vec, prelude::*};
use troupe_model::int8::{self, BLOCK, Matrix, PANEL};

use super::{float_gemm::Element, *};

/// Mostly ordinary values, with zeros, outliers, and blocks that would saturate a careless kernel.
fn floats(count: usize) -> impl Strategy<Value = Vec<f32>> {
    let mixed = prop_oneof![12 => -2f32..2.0, 1 => Just(0.0), 1 => -100f32..100.0];
    // Spreading turns one value alone into a whole block at full scale.
    let spikes = (0..count).map(|i| if i % BLOCK == 0 { -1.0 } else { 0.0 }).collect::<Vec<f32>>();
    prop_oneof![4 => vec(mixed, count), 1 => vec(prop_oneof![Just(1f32), Just(-1.0)], count), 1 => Just(spikes)]
}

fn row() -> impl Strategy<Value = Vec<f32>> {
    (1..100usize).prop_flat_map(floats)
}

/// `[m, k, n]` from the ranges, with an `m × k`, a `k × n` and an `m × n` matrix.
fn product(k: impl Strategy<Value = usize>, n: impl Strategy<Value = usize>) -> impl Strategy<Value = Product> {
    (1..20usize, k, n).prop_flat_map(|(m, k, n)| (Just([m, k, n]), floats(m * k), floats(k * n), floats(m * n)))
}
type Product = ([usize; 3], Vec<f32>, Vec<f32>, Vec<f32>);

#[track_caller]
fn assert_sum(isa: Isa, found: f32, terms: impl Iterator<Item = f64>) {
    let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
    assert!((f64::from(found) - sum).abs() <= 4e-6 * size + 1e-30, "{}: {found} against {sum}", isa.name());
}

/// Rows of `width`.
fn quantized(isa: Isa, activations: &[f32], width: usize) -> Vec<QuantizedBlock> {
    let row = |row: &[f32]| {
        let mut blocks = bytemuck::zeroed_vec(QuantizedBlock::in_row(width));
        quantize(isa, &mut row.to_vec(), &mut blocks);
        blocks
    };
    activations.chunks(width).flat_map(row).collect()
}

/// One row's, with any remainder added back.
fn dequantized(row: &[QuantizedBlock]) -> Vec<f64> {
    let (left, blocks) = row.split_last().unwrap();
    let number = |index: usize| {
        let (block, column) = (index / BLOCK, index % BLOCK);
        f64::from(blocks[block].get(column)) + if block == left.of as usize { left.get(column).into() } else { 0.0 }
    };
    (0..blocks.len() * BLOCK).map(number).collect()
}

fn spread(row: &[f32]) -> Vec<f32> {
    row.as_chunks().0.iter().flat_map(|block| int8::spread(*block)).collect()
}

fn is_short(isa: Isa) -> bool {
    ["avx2", "avx512"].contains(&isa.name())
}

fn check_float_gemm<B: Element + Into<f64>>(([m, k, n], a, b, c): &Product, narrow: fn(f32) -> B) {
    let b: Vec<B> = b.iter().copied().map(narrow).collect();
    for isa in Isa::available() {
        let mut out = c.clone();
        float_gemm(isa, [*m, *k, *n], Strided(a, *k), Strided(&b, *n), Strided(&mut out, *n));
        for (index, &found) in out.iter().enumerate() {
            let terms = (0..*k).map(|i| f64::from(a[index / n * k + i]) * b[i * n + index % n].into());
            assert_sum(isa, found, terms.chain([c[index].into()]));
        }
        // The last row alone, in two parts.
        let (a, mut alone, half) = (&a[(m - 1) * k..], c[(m - 1) * n..].to_vec(), k / 2);
        float_gemm(isa, [1, half, *n], Strided(a, 0), Strided(&b, *n), Strided(&mut alone, 0));
        float_gemm(isa, [1, k - half, *n], Strided(&a[half..], 0), Strided(&b[half * n..], *n), Strided(&mut alone, 0));
        assert_eq!(alone, out[(m - 1) * n..]);
    }
}

proptest! {
    #[test]
    fn int8_gemm_matches_the_plain_loop(
        ([m, k, n], a, b, c) in product((1..5usize).prop_map(|k| k * BLOCK), (1..4usize).prop_map(|n| n * PANEL)),
        threads in 1..9usize,
        sum in prop_oneof![Just(Sum::Add), Just(Sum::Overwrite)],
    ) {
        // Small, since the tolerance grows with the terms.
        let first = |row: usize, column: usize| (row * 100 + column) as f32 / 4096.0;
        let start_from = |top: usize| {
            move |_, rows: Range<usize>, panel: usize, out: &mut [f32]| {
                for (index, out) in out.iter_mut().enumerate() {
                    *out += first(top + rows.start + index / PANEL, panel * PANEL + index % PANEL);
                }
            }
        };
        let (values, scales) = int8::quantize(&b, k).unwrap();
        let matrix = Matrix { blocks: k / BLOCK, values: &values, scales: &scales };
        let pool = Pool::new(threads).unwrap();
        for isa in Isa::available() {
            let (input, mut out) = (quantized(isa, &a, k), c.clone());
            int8_gemm(isa, &pool, &input, [(matrix, &mut out[..])], (&start_from(0), sum));
            let exact = Vec::from_iter(input.chunks(QuantizedBlock::in_row(k)).flat_map(dequantized));
            for (index, &found) in out.iter().enumerate() {
                let terms = (0..k).map(|i| exact[index / n * k + i] * f64::from(matrix.get(index % n, i)));
                let before = if sum == Sum::Add { c[index] } else { 0.0 };
                assert_sum(isa, found, terms.chain([before, first(index / n, index % n)].map(f64::from)));
            }
            let mut alone = c[(m - 1) * n..].to_vec();
            let last = &input[(m - 1) * QuantizedBlock::in_row(k)..];
            int8_gemm(isa, &pool, last, [(matrix, &mut alone[..])], (&start_from(m - 1), sum));
            prop_assert_eq!(&alone, &out[(m - 1) * n..]);
        }
    }

    #[test]
    fn block_gemm_adds_what_float_gemm_does_or_overwrites_with_it(
        ([m, k, n], a, b, c) in product(1..40usize, (1..9usize).prop_map(|n| n * LANES)),
    ) {
        let b = Vec::from_iter(b.into_iter().map(f16::from_f32));
        for isa in Isa::available() {
            for (sum, mut expected) in [(Sum::Add, c.clone()), (Sum::Overwrite, vec![0.0; c.len()])] {
                let mut found = c.clone();
                float_gemm(isa, [m, k, n], Strided(&a, k), Strided(&b, n), Strided(&mut expected, n));
                block_gemm(isa, [m, k, n], Strided(&a, k), (Strided(&b, n), &[]), (Strided(&mut found, n), sum));
                prop_assert_eq!(found, expected);
            }
        }
    }

    #[test]
    fn float_gemm_matches_the_plain_loop(product in product(1..40usize, (1..9usize).prop_map(|n| n * LANES))) {
        check_float_gemm(&product, f16::from_f32);
        check_float_gemm(&product, bf16::from_f32);
    }

    #[test]
    fn strip_gemm_matches_the_plain_loop_however_the_matrix_lies(
        ([m, k, n], a, b, c) in product(prop_oneof![8 => 1..40usize, 2 => 120..300usize, 1 => 1020..1030usize], 1..90usize),
    ) {
        let (a, b) = (View::new(&a, k), View::new(&b, n));
        let (transposed, right) = (Strip::of(a.t()), Strip::of(b));
        for isa in Isa::available() {
            for (left, sum) in [a, transposed.view().t()].into_iter().flat_map(|a| [(a, Sum::Add), (a, Sum::Overwrite)]) {
                let mut out = Strip::of(View::new(&c, n));
                strip_gemm(isa, left, &right, (&mut out, sum));
                for (row, column) in (0..m * n).map(|index| (index / n, index % n)) {
                    let before = (sum == Sum::Add).then(|| c[row * n + column].into());
                    let terms = (0..k).map(|i| f64::from(a.values[row * k + i]) * f64::from(b.values[i * n + column]));
                    assert_sum(isa, out.rows(row..row + 1)[column], terms.chain(before));
                }
            }
        }
    }

    #[test]
    fn activations_are_rounded_to_the_nearest_step(activations in floats(3 * BLOCK)) {
        let spread = spread(&activations);
        for isa in Isa::available().into_iter().filter(|&isa| !is_short(isa)) {
            for (index, rounded) in dequantized(&quantized(isa, &activations, 3 * BLOCK)).into_iter().enumerate() {
                let largest = spread[index / BLOCK * BLOCK..][..BLOCK].iter().fold(0f32, |a, b| a.max(b.abs()));
                prop_assert!((rounded - f64::from(spread[index])).abs() <= f64::from(largest) / 127.0 * 0.5001);
            }
        }
    }

    #[test]
    fn groups_are_rounded_to_the_least_step_with_which_no_weights_overflow_a_sum(activations in floats(3 * BLOCK)) {
        let spread = spread(&activations);
        for isa in Isa::available().into_iter().filter(|&isa| is_short(isa)) {
            let row = quantized(isa, &activations, 3 * BLOCK);
            for (index, group) in (0..row.len()).flat_map(|index| (0..4).map(move |group| (index, group))) {
                let (block, columns) = (row[index], (0..BLOCK).filter(|&column| int8::group_of(column) == group));
                let integers = Vec::from_iter(columns.clone().map(|it| f32::from(block.values.as_flattened()[it])));
                let length = integers.iter().map(|it| it * it).sum::<f32>().sqrt();
                let reach = integers.chunks(2).flat_map(|it| [it[0], it[1], it[0] + it[1]]).fold(0f32, |a, b| a.max(b.abs()));
                prop_assert!(length * int8::GROUP_LENGTH <= 32767.0 && reach * 255.0 <= 32767.0, "{integers:?}");
                let step = f32::from(block.steps.as_flattened()[group]);
                let but_one = (step - 1.0) / step;
                prop_assert!(length >= 160.0 * but_one || reach >= 125.0 * but_one, "{integers:?} at {step}");
                for column in columns.filter(|_| index < 3) {
                    prop_assert!((block.get(column) - spread[index * BLOCK + column]).abs() <= 0.5001 * step * block.scale);
                }
            }
        }
    }

    #[test]
    fn softmax_kernels_match_the_plain_loop(values in row()) {
        let largest = values.iter().copied().fold(f32::MIN, f32::max);
        let expected: Vec<f64> = values.iter().map(|x| f64::from((x - largest) * 0.7).exp()).collect();
        for isa in Isa::available() {
            prop_assert_eq!(max(isa, &values), largest);
            let mut out = values.clone();
            assert_sum(isa, exp_sum(isa, &mut out, largest, 0.7), expected.iter().copied());
            out.iter().zip(&expected).for_each(|(&found, &expected)| assert_sum(isa, found, [expected].into_iter()));
        }
    }

    #[test]
    fn row_kernels_match_the_plain_loop((x, y) in (1..50usize).prop_flat_map(|half| (floats(2 * half), floats(2 * half)))) {
        let (width, half) = (x.len(), x.len() / 2);
        let wide = |values: &[f32], i: usize| f64::from(values[i]);
        let root = ((0..width).map(|i| wide(&x, i).powi(2)).sum::<f64>() / width as f64 + 1e-5).sqrt();
        for isa in Isa::available() {
            let [mut normed, mut gated, mut rotated] = [(); 3].map(|()| vec![0.0; width]);
            rms_norm(isa, &x, &y, 1e-5, &mut normed);
            gate(isa, troupe_model::Activation::Silu, &x, &y, &mut gated);
            rotate(isa, &x, &y, &mut rotated);
            for i in 0..width {
                assert_sum(isa, normed[i], [wide(&x, i) / root * wide(&y, i)].into_iter());
                assert_sum(isa, gated[i], [wide(&x, i) / (1.0 + (-wide(&x, i)).exp()) * wide(&y, i)].into_iter());
                let partner = if i < half { -wide(&x, i + half) } else { wide(&x, i - half) };
                assert_sum(isa, rotated[i], [wide(&x, i) * wide(&y, i % half), partner * wide(&y, half + i % half)].into_iter());
            }
        }
    }
}

#[test]
fn int8_gemm_covers_more_rows_than_one_sweep() {
    let (m, k) = (100, 4096);
    let wave = |count: usize, pace: f32| (0..count).map(|i| (i as f32 * pace).sin()).collect::<Vec<_>>();
    let (values, scales) = int8::quantize(&wave(3 * PANEL * k, 0.37), k).unwrap();
    let (matrix, pool) = (Matrix { blocks: k / BLOCK, values: &values, scales: &scales }, Pool::new(2).unwrap());
    for isa in Isa::available() {
        let input = quantized(isa, &wave(m * k, 0.11), k);
        let (mut together, mut apart) = (vec![0.0; m * 3 * PANEL], vec![0.0; m * 3 * PANEL]);
        int8_gemm(isa, &pool, &input, [(matrix, &mut together[..])], (&|_, _, _, _| (), Sum::Add));
        for (input, out) in input.chunks(QuantizedBlock::in_row(k)).zip(apart.chunks_mut(3 * PANEL)) {
            int8_gemm(isa, &pool, input, [(matrix, out)], (&|_, _, _, _| (), Sum::Add));
        }
        assert_eq!(together, apart);
    }
}

#[test]
fn a_product_that_idle_threads_share_is_the_same_bit_for_bit() {
    let (m, k, n) = (500, 260, 50);
    let wave = |count: usize, pace: f32| (0..count).map(|i| (i as f32 * pace).sin()).collect::<Vec<_>>();
    let (a, b, pool) = (wave(m * k, 0.37), Strip::of(View::new(&wave(k * n, 0.11), n)), Pool::new(3).unwrap());
    assert!(pool.idle() > 0 && m * b.len() > 3 * float_gemm::LEAST_SHARED);
    for a in [View::new(&a, k), View::new(&a, m).t()] {
        let [mut alone, mut shared] = [(); 2].map(|()| b.blank(m));
        strip_gemm(Isa::best(), a, &b, (&mut alone, Sum::Add));
        shared_gemm(Isa::best(), &pool, a, &b, (&mut shared, Sum::Add));
        assert!(*alone == *shared);
    }
}

#[test]
fn the_largest_products_do_not_overflow() {
    // Spreading is its own inverse but for a factor, so each row reaches the kernel as it is written here.
    let signs = |row: usize| (0..BLOCK).map(move |column| if row >> (column % 4) & 1 == 0 { 1.0 } else { -1.0 });
    let few = |count: usize| (0..BLOCK).map(move |column| f32::from(column < count));
    let rows = spread(&Vec::from_iter((0..16).flat_map(signs).chain((1..=16).flat_map(few))));
    let (values, scales) = int8::quantize(&rows, BLOCK).unwrap();
    let matrix = Matrix { blocks: 1, values: &values, scales: &scales };
    for isa in Isa::available() {
        let (input, mut out) = (quantized(isa, &rows, BLOCK), vec![0.0; PANEL * PANEL]);
        int8_gemm(isa, &Pool::default(), &input, [(matrix, &mut out[..])], (&|_, _, _, _| (), Sum::Add));
        for (exact, out) in input.chunks(2).map(dequantized).zip(out.chunks(PANEL)) {
            for (row, &found) in out.iter().enumerate() {
                assert_sum(isa, found, (0..BLOCK).map(|i| exact[i] * f64::from(matrix.get(row, i))));
            }
        }
    }
}

#[test]
fn a_row_with_an_outlier_is_rounded_more_finely_by_groups_than_by_blocks() {
    let row = Vec::from_iter((0..18 * BLOCK).map(|i| if i == 100 { 40.0 } else { ((i * i) as f32).sin() }));
    let error = |isa| {
        let pairs = dequantized(&quantized(isa, &row, row.len())).into_iter().zip(spread(&row));
        pairs.map(|(rounded, exact)| (rounded - f64::from(exact)).powi(2)).sum::<f64>()
    };
    for isa in Isa::available().into_iter().filter(|&isa| is_short(isa)) {
        assert!(error(isa) < error(Isa::available()[0]), "{}", isa.name());
    }
}

#[test]
fn a_nan_is_not_quantized_away() {
    let mut activations = [1.0; BLOCK];
    activations[5] = f32::NAN;
    assert!(Isa::available().into_iter().all(|isa| quantized(isa, &activations, BLOCK)[0].scale.is_nan()));
}

#[test]
fn every_set_that_the_machine_lists_is_found() {
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let sets = [
        ("avx512_vnni", "avx512-vnni"),
        ("avx512bw", "avx512"),
        ("avx_vnni", "avx-vnni"),
        ("avx2", "avx2"),
        ("asimddp", "neon-dotprod"),
    ];
    let listed = sets.into_iter().filter(|(flag, _)| flags.split_whitespace().any(|word| word == *flag));
    // An emulator shows its host's flags, so whoever runs one says what to expect.
    let emulated = std::env::var("TEST_KERNELS").ok();
    let expected = emulated.as_deref().map_or_else(|| listed.map(|(_, name)| name).collect(), |name| vec![name]);
    let found: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
    assert!(expected.iter().all(|name| found.contains(name)), "{expected:?}, but only {found:?}");
}
